"""A long sum of like terms would drift, if it were taken in one go."""

import numpy as np
import pytest

from tests.numerics import check_terms
from tests.support import Weight, node_model, parse

DEPTH = 40_000


def tenths(*shape):
    return np.full(shape, 0.1, "float32")


@pytest.mark.parametrize("is_weight", [True, False])
@pytest.mark.parametrize("is_transposed", [0, 1])
def test_a_long_product_keeps_the_bound_of_its_terms(is_weight, is_transposed):
    w = tenths(20, DEPTH) if is_transposed else tenths(DEPTH, 20)
    declared, weights, given = f", float{list(w.shape)} w", {}, {"w": w}
    if is_weight:
        declared, weights, given = "", given, {}
    text = f"g (float[n, {DEPTH}] x {declared}) => (y) {{ y = Gemm<transB={is_transposed}>(x, w) }}"
    runs = ({"x": tenths(rows, DEPTH) * 7, **given} for rows in (1, 2, 5, 15))
    check_terms(parse(text, **weights), *runs)


def test_so_does_a_convolution_of_many_taps():
    model, feeds = node_model("Conv", tenths(1, 100, 12, 12), Weight(tenths(32, 100, 9, 9)))
    check_terms(model, feeds)
