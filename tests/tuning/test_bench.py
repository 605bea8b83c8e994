import numpy as np
import pytest

from tvm_ep.tuning.bench import paired_speedup


def test_a_speedup_survives_a_slow_spell_and_an_interruption_in_every_round():
    machine = np.array([[1.0], [2.0], [1.0]])
    before = machine * [10, 20, 30]
    after = before / 1.25 + 500 * np.eye(3)
    assert paired_speedup(before, after) == pytest.approx(1.25)


def test_an_algorithm_with_other_calls_is_compared_by_its_sum():
    assert paired_speedup([[12.0]], [[1.0, 4.0, 1.0]]) == 2
