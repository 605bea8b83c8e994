"""ORT's own operators on 8-bit codes."""

import re

import numpy as np
import pytest
from onnx import helper

from tests.support import (
    Weight,
    check_node,
    cpu_session,
    node_model,
    random,
    tvm_session,
    with_unsigned_weights,
)

f32 = np.float32


def codes(*shape, dtype="uint8"):
    return random(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1)


def scaled(scale, zero, dtype="uint8"):
    return Weight(f32(scale)), Weight(np.array(zero + np.iinfo(dtype).min, dtype))


def assert_like_orts(op_type, *arguments, off_by_one=0.0, **attributes):
    """That share of the codes may be one away, where ORT rounds something on the way."""
    as_in = attributes.pop("opset", None)
    model, feeds = node_model(op_type, *arguments, domain="com.microsoft", **attributes)
    if as_in:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", as_in))
    exact = with_unsigned_weights(model) if re.search("Gemm|MatMul", op_type) else model
    (got,), (want,) = tvm_session(model).run(None, feeds), cpu_session(exact).run(None, feeds)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert len(np.unique(want)) > 3
    if got.dtype == f32:
        np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())
        return
    distance = abs(got.astype(int) - want)
    assert distance.max() <= 1
    assert distance.mean() <= off_by_one


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("op_type", "scale"), [("QLinearAdd", 0.031), ("QLinearMul", 0.043)])
def test_a_binary_operator_broadcasts(op_type, scale, dtype):
    a, b = (
        (codes(3, 5, 64, dtype=dtype), *scaled(0.021, 120, dtype)),
        (codes(5, 64, dtype=dtype), *scaled(0.013, 7, dtype)),
    )
    assert_like_orts(op_type, *a, *b, *scaled(scale, 101, dtype), off_by_one=0.002)


@pytest.mark.parametrize(
    ("op_type", "scale", "attributes"),
    [
        ("QLinearLeakyRelu", 0.031, {"alpha": 0.2}),
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearSoftmax", 1 / 256, {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", 1 / 256, {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", 0.011, {}),
        ("QLinearGlobalAveragePool", 0.011, {"channels_last": 1}),
        ("QLinearAveragePool", 0.023, {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 1]}),
    ],
)
def test_a_unary_operator(op_type, scale, attributes):
    zero = 0 if scale == 1 / 256 else 99
    operands = codes(2, 9, 5, 7), *scaled(0.037, 131), *scaled(scale, zero)
    assert_like_orts(op_type, *operands, off_by_one=0.01, **attributes)


def test_concat_rescales_only_the_pieces_that_need_it():
    pieces = codes(2, 3, 9), *scaled(0.02, 5), codes(2, 4, 9), *scaled(0.013, 90)
    assert_like_orts("QLinearConcat", *scaled(0.02, 5), *pieces, axis=1)


def test_where_picks_from_two_scales():
    sides = codes(4, 9), *scaled(0.02, 5), codes(9), *scaled(0.013, 90)
    assert_like_orts("QLinearWhere", random(4, 9, dtype="bool"), *sides, *scaled(0.02, 5))


@pytest.mark.parametrize("is_quantised", [True, False])
def test_q_gemm_has_a_scale_for_each_column(is_quantised):
    b = codes(20, 37, dtype="int8"), random(20, low=0.001, high=0.002), np.zeros(20, "int8")
    bias = Weight(random(20, dtype="int32", low=-9999, high=9999))
    operands = codes(37, 5), *scaled(0.02, 120), *map(Weight, b), bias
    result = scaled(0.031, 101) if is_quantised else ()
    assert_like_orts("QGemm", *operands, *result, alpha=0.5, transA=1, transB=1)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_products_that_give_floats(dtype):
    b, scale, zero, bias = map(
        Weight, (codes(37, 20, dtype=dtype), random(20), codes(20, dtype=dtype), random(20))
    )
    assert_like_orts("DynamicQuantizeMatMul", random(2, 5, 37), b, scale, zero, bias)
    a = codes(2, 5, 37), f32([0.02]), np.uint8([9])
    assert_like_orts("MatMulIntegerToFloat", a[0], b, a[1], scale, a[2], zero, bias)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    "shapes", [((6,), ()), ((1, 6), (1,)), ((), (6, 1)), ((6,), (6, 1))], ids=str
)
def test_the_scales_of_a_product_may_come_in_either_order(shapes, has_bias):
    operands = codes(6, 16), Weight(codes(16, 6)), *(random(*shape) for shape in shapes)
    bias = Weight(random(6) * 1e5) if has_bias else None
    assert_like_orts("MatMulIntegerToFloat", *operands, None, None, bias, symbolic=True)


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize(
    "form", [{"pads": [1, 0, 0, 1]}, {"channels_last": 1}, {"symbolic": True}], ids=str
)
def test_a_pool_whose_window_hangs_over_the_edge(form, count_include_pad):
    operands = codes(2, 6, 8, 7), *scaled(0.037, 31), *scaled(0.041, 9)
    form = form | {"kernel_shape": [3, 3], "strides": [2, 3], "ceil_mode": 1}
    assert_like_orts(
        "QLinearAveragePool",
        *operands,
        count_include_pad=count_include_pad,
        off_by_one=0.01,
        **form,
    )


def test_orts_own_conversions():
    assert_like_orts("QuantizeLinear", random(4, 9), *scaled(1e-4, 7, "uint16"))
    assert_like_orts("DequantizeLinear", codes(4, 9), Weight(random(9)), Weight(codes(9)), axis=1)


@pytest.mark.parametrize(("dtype", "batch", "tolerance"), [("int8", 1, 1e-5), ("uint8", 3, 2e-2)])
def test_a_dynamically_quantised_lstm(dtype, batch, tolerance):
    divisor = 2 if dtype == "int8" else 1  # or ORT may saturate
    w, r = (Weight(codes(2, depth, 80, dtype=dtype) // divisor) for depth in (9, 20))
    shape, middle = ((2, 80), 0) if dtype == "int8" else ((2,), 120)
    scale, zero = Weight(random(*shape, low=1e-3, high=3e-3)), Weight(np.full(shape, middle, dtype))
    operands = (
        random(4, batch, 9),
        w,
        r,
        Weight(random(2, 160)),
        *[None] * 4,
        scale,
        zero,
        scale,
        zero,
    )
    attributes = {"hidden_size": 20, "direction": "bidirectional", "domain": "com.microsoft"}
    check_node("DynamicQuantizeLSTM", *operands, outputs=3, tolerance=tolerance, **attributes)


def test_the_operators_with_the_channels_last():
    w = Weight(random(8, 4, 3, 3, dtype="int8", low=-64, high=64)), *scaled(0.002, 128, "int8")
    operands = codes(2, 7, 9, 4), *scaled(0.02, 120), *w, *scaled(0.031, 101)
    assert_like_orts("QLinearConv", *operands, channels_last=1, pads=[1] * 4)
    assert_like_orts("NhwcMaxPool", codes(2, 7, 9, 4), kernel_shape=[3, 2], strides=[2, 1])
