import numpy as np
import pytest

from tests.support import Weight, check, node_model, random


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_times_beyond_the_longest_sequence_are_left_out(op_type, gates):
    weights = (Weight(random(2, gates * 24, width) / 5) for width in (9, 24))
    lengths = np.int32([3, 11, 1, 7, 2])
    x = random(90, 5, 9)
    model, feeds = node_model(
        op_type, x, *weights, None, lengths, hidden_size=24, direction="bidirectional", outputs=2
    )
    runs = (feeds | {"x4": np.int32(each)} for each in ([90, 1, 1, 1, 40], lengths, [1] * 5))
    check(model, *runs, threads=3)
