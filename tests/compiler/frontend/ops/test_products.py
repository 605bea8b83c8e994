"""Matrix products, in floats and in 8-bit codes, and ORT's own fused operators."""

import numpy as np
import pytest

from tests.compiler.fuzz.trial import AVX2, TARGETS
from tests.compiler.several_nodes import each
from tests.support import Weight, check, check_node, node_model, parse, random, tvm_session


def test_vectors_and_stacks_that_broadcast_both_ways():
    nodes = ["MatMul(a, b)", "MatMul(v, b)", "MatMul(a, v)", "MatMul(v, v)"]
    feeds = {"a": random(2, 1, 13, 37), "b": random(3, 37, 31), "v": random(37)}
    check(each("float[2, 1, m, k] a, float[3, k, n] b, float[k] v", nodes), feeds)


def test_gemm_scales_transposes_and_broadcasts():
    attributes = {"alpha": 0.5, "beta": -2.0, "transA": 1, "transB": 1}
    check_node("Gemm", random(7, 5), Weight(random(3, 7)), random(5, 1), **attributes)


def test_an_empty_product_is_empty_or_zero_whatever_ran_before(executor):
    model = parse("g (float[m, k] a, float[k, n] b) => (y) { p = MatMul(a, b) y = Cos(p) }")
    sizes = [(3, 4, 5), (3, 0, 5), (0, 4, 5), (3, 4, 0), (1, 1, 1)]
    runs = [{"a": random(m, k), "b": random(k, n)} for m, k, n in sizes]
    check(model, *runs, executor=executor)


@pytest.mark.parametrize("target", sorted(set(TARGETS)))
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("int8", -128, 127), ("uint8", 0, 255), ("int8", -64, 64), ("int8", -65, 0), ("int8", 0, 65)],
)
def test_products_of_extreme_codes_do_not_saturate(dtype, low, high, target):
    a = np.full((3, 67), 255, "uint8")
    b = np.where(random(67, 21) < 0.5, high, low).astype(dtype)
    model, feeds = node_model("MatMulInteger", a, Weight(b), np.uint8(3), Weight(b.dtype.type(7)))
    (y,) = tvm_session(model, target=target).run(None, feeds)
    np.testing.assert_array_equal(y, (a.astype("int64") - 3) @ (b.astype("int64") - 7))


def test_quantisation_sends_ties_to_even_and_saturates():
    x = np.float32([[0.5, 1.5, 2.5, -0.5, 1e9], [-1, 1, 3, 5, -1e9]])
    operands = Weight(np.float32([1, 2])), Weight(np.int8([1, -3]))
    check_node("QuantizeLinear", x, *operands, axis=0)


@pytest.mark.parametrize("target", sorted(set(TARGETS)))
@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(201), np.int8(-77)])
def test_whole_vectors_are_quantised_alike(zero, target):
    edges = [0.5, 1.5, -2.5, 53.5, 255.5, 32767, -32769, 3e9, -3e9, np.inf, -np.inf, np.nan]
    x, limits = np.resize(np.float32(edges), 123), np.iinfo(zero.dtype)
    model, feeds = node_model("QuantizeLinear", x, Weight(np.float32(1)), Weight(zero))
    want = np.fmin(np.fmax(np.rint(x) + zero, limits.min), limits.max)
    np.testing.assert_array_equal(tvm_session(model, target=target).run(None, feeds)[0], want)


def test_dynamic_quantisation_is_exactly_orts():
    model, feeds = node_model("DynamicQuantizeLinear", random(20_000), outputs=3, symbolic=True)
    others = [random(20_000) * 10**n + n for n in range(-3, 4)]
    others += [np.zeros(5, "f"), abs(random(9)), -abs(random(9)), np.float32([1, np.nan, 2])]
    check(model, feeds, *({"x0": x} for x in others), exact=True)


def test_a_quantised_convolution_pads_with_the_zero_point():
    x, w = random(1, 3, 5, 5, dtype="uint8", high=256), random(4, 3, 3, 3, dtype="int8")
    operands = (np.float32(0.5), np.uint8(120), w, np.float32(0.25), np.int8(0), np.float32(2))
    operands += (np.uint8(128), random(4, dtype="int32"))
    check_node("QLinearConv", x, *map(Weight, operands), pads=[1] * 4)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [(20,)], {}),
        ("FastGelu", [(20,)], {}),
        ("QuickGelu", [], {"alpha": 1.5}),
        ("SkipLayerNormalization", [(1, 3, 20), (20,), (20,), (20,)], {"epsilon": 1e-5}),
        ("SkipSimplifiedLayerNormalization", [(2, 3, 20), (20,), (20,)], {"epsilon": 1e-5}),
        ("FusedMatMul", [(2, 5, 20)], {"alpha": 0.5, "transB": 1}),
        ("FusedMatMul", [(2, 3, 5)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
    ],
)
def test_an_operator_of_orts_own(op_type, shapes, attributes):
    operands = [random(*shape) for shape in [(2, 3, 20), *shapes]]
    check_node(op_type, *operands, domain="com.microsoft", **attributes)


def test_a_product_with_no_columns_is_empty():
    check_node("MatMul", random(4, 2), random(5, 2, 0))


def test_a_quantised_convolution_whose_operands_are_all_inputs():
    x, w = random(1, 3, 7, 7, dtype="uint8", high=256), random(4, 3, 3, 3, dtype="int8")
    operands = np.float32(0.1), np.uint8(9), w, abs(random(4)), np.zeros(4, "int8"), np.float32(2)
    check_node("QLinearConv", x, *operands, np.uint8(99), random(4, dtype="int32"), pads=[1] * 4)


@pytest.mark.parametrize("share", [0, 0.004, 0.007, 0.009, 0.5])
def test_bytes_are_exact_however_many_have_their_top_bit(share):
    x = random(2, 36, 9, 9, dtype="uint8", high=128)
    x |= (random(*x.shape, high=1) < share).astype("uint8") << 7
    w = np.where(random(20, 36, 3, 3) < 0, -128, 127).astype("int8")
    options = {"options": {"target": AVX2}, "pads": [1] * 4}
    check_node("ConvInteger", x, Weight(w), Weight(np.uint8(5)), **options)
