import numpy as np
import pytest

from tvm_ep.measure.accuracy import relative_error

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, 9.0], [1.0, 10.0], 0.1),
        ([NAN, INF, 1.0], [NAN, INF, 2.0], 0.5),
        ([NAN, 1.0], [1.0, 1.0], INF),
        ([-INF], [INF], INF),
        ([1.0], [[1.0]], INF),
        ([1], [1.0], INF),
        (["a"], ["b"], INF),
        ([], [], 0),
    ],
)
def test_the_error_is_relative_to_the_largest_value(got, want, error):
    assert relative_error([np.array(got)], [np.array(want)]) == pytest.approx(error)


def test_the_worst_output_counts_even_inside_sequences_and_maps():
    assert relative_error([np.ones(2), [{"cat": 0.75}]], [np.ones(2), [{"cat": 1.0}]]) == 0.25
