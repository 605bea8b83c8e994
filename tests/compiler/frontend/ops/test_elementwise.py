"""Integers, truth values, NaN, infinity and extreme arguments."""

import numpy as np
import pytest

from tests.compiler.refusals import assert_refused
from tests.compiler.several_nodes import each
from tests.support import Weight, check, check_node, node_model, parse, random, tvm_session

NAN, INF = np.nan, np.inf
# Long enough for whole vectors and a rest.
SPECIAL = np.resize(np.float32([NAN, -INF, INF, -1.5, 0, 2, -0.0]), 37)


def test_integer_division_truncates_and_a_remainder_takes_the_right_sign():
    nodes = ["Div(a, b)", "Div(a, four)", "Mod(a, b)", "Mod<fmod=1>(a, b)", "Mod(a, four)"]
    a, b = np.int32([-7, 7, -7, 7, -8, 0]), np.int32([2, -2, -2, 2, 4, -1])
    check(each("int32[n] a, int32[n] b", nodes, four=np.int32(4)), {"a": a, "b": b})


def test_the_one_quotient_that_overflows_wraps_around():
    lowest = np.int64([-(2**63)])
    session = tvm_session(each("int64[n] a, int64[n] b", ["Div(a, b)", "Mod(a, b)"]))
    assert session.run(None, {"a": lowest, "b": np.int64([-1])}) == [lowest, 0]


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_an_integer_division_by_zero_names_its_node(op_type, executor):
    model, feeds = node_model(op_type, np.int32([4, 5]), np.int32([2, 3]))
    message = f"'{op_type.lower()}': integer division by zero"
    assert_refused(model, feeds, {"x1": np.int32([2, 0])}, message, executor=executor)


def test_int64_is_exact_past_the_precision_of_a_float():
    a = 2**60 + np.arange(20)
    nodes = ["Add(a, b)", "Sub(a, b)", "Mul(a, b)", "Less(a, b)", "Equal(a, b)", "Max(a, b)"]
    check(each("int64[n] a, int64[n] b", nodes), {"a": a, "b": a[::-1].copy()})


def test_truth_values_broadcast_compare_and_convert():
    nodes = ["Equal(a, b)", "Xor(a, b)", "Not(a)", "Cast<to=1>(a)", "Where(a, x, zero)"]
    feeds = {"a": random(5, 19, dtype="bool"), "b": random(19, dtype="bool"), "x": random(19)}
    check(each("bool[n, m] a, bool[m] b, float[m] x", nodes, zero=np.float32(0)), feeds)


def test_casts_truncate_and_round_sends_ties_to_even():
    x = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, -0.9, 0.9, 1e-30, 2**23 + 1, 0])
    nodes = ["Cast<to=6>(x)", "Cast<to=9>(x)", "Cast<to=1>(y0)", "Round(x)"]
    check(each("float[n] x", nodes), {"x": x}, exact=True)


def test_nan_and_infinity_pass_through_as_in_ort():
    nodes = ["Relu(x)", "LeakyRelu(x)", "Clip(x, zero, one)", "Clip(x, zero)", "Max(x, z)"]
    nodes += ["Min(x, z)", "Less(x, z)", "GreaterOrEqual(x, z)", "IsNaN(x)", "IsInf(x)"]
    nodes += ["Mul(x, zero)", "Sub(x, x)", "Div(x, x)", "Where(y8, one, x)"]
    model = each("float[n] x, float[n] z", nodes, zero=np.float32(0), one=np.float32(1))
    check(model, {"x": SPECIAL, "z": np.roll(SPECIAL, 1)}, exact=True)


def test_activations_stay_finite_where_an_inner_exponential_would_overflow():
    nodes = ["Gelu(x)", 'Gelu<approximate="tanh">(x)', "Softplus(x)", "Mish(x)", "Sigmoid(x)"]
    x = np.float32([-1e30, -1e10, -200, -89, 89, 200, 1e10, 1e30])
    *ramps, step = tvm_session(each("float[n] x", nodes)).run(None, {"x": x})
    for ramp in ramps:
        np.testing.assert_allclose(ramp, np.maximum(x, 0), rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(step, x > 0, atol=1e-30)


def test_powers_of_negative_and_zero_bases():
    x = np.float32([-2, -0.5, 0, 3, -INF, -2, 0])
    e = np.float32([3, -2, 0, 0.5, 0.5, 0.5, -1])
    nodes = ["Pow(x, e)", "Pow(x, three)", "Pow(x, whole)"]
    model = each("float[n] x, float[n] e", nodes, three=np.float32(3), whole=np.int64(-3))
    check(model, {"x": x, "e": e})


def test_a_scalar_stays_a_scalar():
    check_node("Add", np.float32(1), np.float32(2))


def test_float16_is_rounded_by_a_cast_but_not_between_operators():
    model = parse(
        """g (float16[1] big, float16[1] small, float[1] wide) => (kept, rounded) {
            sum = Add(big, small)  kept = Sub(sum, big)
            half = Cast<to=10>(wide)  rounded = Cast<to=1>(half) }"""
    )
    feeds = {"big": np.float16([2048]), "small": np.float16([0.5]), "wide": np.float32([2048.5])}
    assert check(model, feeds).run(None, feeds) == [[0.5], [2048]]


@pytest.mark.parametrize("op_type", ["Add", "Div", "Max", "Less"])
def test_the_largest_unsigned_integers_work(op_type):
    x = np.array([0, 1, 2**63, 2**64 - 1, 7], "uint64")
    check_node(op_type, x, Weight(np.array(2**63 + 1, "uint64")), exact=True)


def test_a_node_at_which_ort_is_much_faster_is_left_to_it_unless_fallback_is_off():
    model = parse("g (double[n, n] x) => (y) { a = Mul(x, x)  y = Tanh(a) }")
    feeds = {"x": random(3, 3, dtype="float64")}
    (fallback,) = check(model, feeds, on_cpu=["Tanh"]).report().fallbacks
    assert fallback.reason == "ORT is faster in float64"
    check(model, feeds)
