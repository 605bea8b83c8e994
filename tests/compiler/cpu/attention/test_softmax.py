import numpy as np
import pytest

from tests.support import check, check_node, node_model, random


def test_rows_of_any_number_and_length():
    model = node_model("Softmax", random(1, 1), symbolic=True)[0]
    shapes = (1, 1), (19, 33), (7, 700), (3, 5000), (0, 9), (4, 0)
    check(model, *({"x0": random(*shape) * 9} for shape in shapes))


@pytest.mark.parametrize("length", [2049, 2112])
def test_long_rows_with_masked_and_bad_scores(length):
    x = random(4, length) - 200
    x[0, 5:], x[1, -1], x[2, 7] = -np.inf, 300, np.nan
    check_node("Softmax", x)
