"""Each result of a product keeps a bound from its own terms, whatever the inputs look like."""

import numpy as np
import pytest

from tests.numerics import DISTRIBUTIONS, assert_within_terms, check_terms, draw
from tests.support import Weight, node_model


def test_an_error_that_is_small_only_beside_the_largest_result_is_caught():
    exact = np.array([1e6, 1e-3])
    with pytest.raises(AssertionError, match=r"At \(1,\)"):
        assert_within_terms(np.float32([1e6, 2e-3]), exact, exact)


def test_a_sum_of_whole_terms_must_be_exact():
    exact = np.array([1e6])
    assert_within_terms(np.float32([1e6 + 1]), exact, exact)
    with pytest.raises(AssertionError):
        assert_within_terms(np.float32([1e6 + 1]), exact, exact, whole=True)


@pytest.mark.parametrize("weights", ["normal", "whole"])
@pytest.mark.parametrize(
    ("op_type", "left", "right", "attributes"),
    [
        ("MatMul", (19, 70), (70, 33), {}),
        ("Gemm", (1, 300), (40, 300), {"transB": 1}),
        ("Conv", (1, 8, 12, 12), (8, 1, 3, 3), {"group": 8, "pads": [1] * 4}),
        ("Conv", (1, 3, 17, 17), (16, 3, 3, 3), {"strides": [2, 2]}),
    ],
)
def test_a_product_keeps_the_bound_of_its_terms(op_type, left, right, attributes, weights):
    model, _ = node_model(
        op_type, draw("normal", *left), Weight(draw(weights, *right)), **attributes
    )
    check_terms(model, *({"x0": draw(name, *left)} for name in DISTRIBUTIONS))
