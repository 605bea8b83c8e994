"""Ties, empty axes, NaN and precision in reductions and normalisations."""

import numpy as np
import pytest

from tests.compiler.several_nodes import each
from tests.support import (
    Weight,
    assert_close,
    check,
    check_node,
    random,
    run_node,
)

NAN, INF = np.nan, np.inf


def test_ties_go_to_the_first_or_the_last_as_asked():
    nodes = [f"Arg{n}<axis=1, select_last_index={i}>(x)" for n in ("Max", "Min") for i in (0, 1)]
    x = random(4, 70, dtype="int32", low=0, high=3).astype("float32")
    check(each("float[n, m] x", nodes), {"x": x})
    check_node("TopK", x, [30], outputs=2, exact=True)


def test_nan_is_ranked_as_in_ort():
    x = np.float32([[NAN, 1, 2], [1, NAN, 2], [1, 2, NAN], [NAN, NAN, NAN], [-INF, -INF, -INF]])
    check(each("float[5, 3] x", ["ArgMax<axis=1>(x)", "ArgMin<axis=1>(x)"]), {"x": x})
    for largest in (0, 1):
        check_node("TopK", x, [2], outputs=2, largest=largest, exact=True)


def test_nan_anywhere_makes_a_maximum_nan():
    """ORT's answer depends on where the NaN is."""
    x = np.where(np.eye(37), NAN, random(37, 37)).astype("float32")
    assert np.isnan(run_node("ReduceMax", x, [1])).all()
    assert np.isnan(run_node("MaxPool", x[None], kernel_shape=[37])).all()


def test_a_reduction_over_nothing_gives_its_identity(executor):
    nodes = [f"Reduce{name}(x, axes)" for name in ("Sum", "Prod", "Max", "Min")]
    model = each("float[2, n] x", nodes, axes=np.array([1]))
    check(model, *({"x": random(2, n)} for n in (3, 0, 1)), executor=executor)


def test_the_maximum_of_minus_infinity_is_not_the_lowest_float():
    assert run_node("ReduceMax", np.full(40, -INF, "float32")) == [-INF]


def test_softmax_takes_masks_and_large_scores():
    x = np.float32([[0, -INF, 1], [-INF, -INF, -INF], [1e4, 1e4 - 1, -1e9], [NAN, 0, 0]])
    high = 1 / (1 + np.exp(-1))
    expected = np.float32([[1 - high, 0, high], [NAN] * 3, [high, 1 - high, 0], [NAN] * 3])
    assert_close(run_node("Softmax", x)[0], expected)
    assert_close(run_node("Softmax", x.T.copy(), axis=0)[0], expected.T)


def test_a_layer_norm_keeps_a_small_spread_around_a_large_mean():
    x = np.float32([4096 + np.arange(64) / 8, np.full(64, 7)])
    wide = x.astype("float64") - x.mean(1, "float64", keepdims=True)
    expected = wide / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_close(
        run_node("LayerNormalization", x, Weight(np.ones(64, "f")))[0], expected.astype("f")
    )


@pytest.mark.parametrize(
    ("op_type", "operands", "expected"),
    [
        ("ReduceSum", [np.ones(5000)], 5000),
        ("ReduceMean", [np.full(5000, 100)], 100),
        ("MatMul", [np.ones(5000), np.ones(5000)], 5000),
    ],
)
def test_float16_accumulates_in_float32(op_type, operands, expected):
    (y,) = run_node(op_type, *(x.astype("float16") for x in operands))
    assert (y.dtype, y.item()) == ("float16", expected)


def test_a_reduction_that_is_used_many_times_is_compiled_once():
    """The polynomials of exp and log read their argument a dozen times."""
    check_node("ReduceLogSumExp", random(1, 6, 33), [1], keepdims=0)


def test_a_row_of_equal_large_values_is_normalised_to_zero():
    x = np.repeat(random(5, 1) * 1e4, 25, axis=1)
    check_node("LayerNormalization", x, Weight(random(25)), exact=True)


@pytest.mark.parametrize("length", [2, 7, 12, 28])
@pytest.mark.parametrize(("op_type", "reference"), [("ReduceMax", np.max), ("ReduceMin", np.min)])
def test_the_extreme_of_a_short_row_may_be_in_any_lane(op_type, reference, length):
    places = np.eye(length, dtype=bool)
    rows = [np.where(places, value, random(length, length)) for value in (9, -9, NAN)]
    x = np.concatenate(rows).astype("float32")
    np.testing.assert_array_equal(run_node(op_type, x, [1], keepdims=0)[0], reference(x, axis=1))
