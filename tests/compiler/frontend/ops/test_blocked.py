"""Weights of 2, 4 and 8 bits, each against a NumPy model of its rounding."""

import ml_dtypes
import numpy as np
import pytest

import tvm_ep
from tests.compiler.blocked_weights import n_bits, rounded_in_blocks
from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.provider.models import session_options
from tests.support import (
    Weight,
    assert_close,
    assert_on_tvm,
    check,
    check_node,
    parse,
    random,
    tvm_session,
)

ORT = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "zeros", "level", "target"),
    [
        (1088, 70, 4, 32, "none", 4, ""),
        (100, 20, 4, 16, "codes", 4, ""),
        (80, 20, 4, 128, "codes", 4, ""),
        (40, 20, 2, 256, "none", 4, AVX2),
        (20, 20, 4, 64, "float", 0, ""),
        (256, 9, 8, 128, "codes", 4, ""),
        (96, 16, 2, 32, "none", 4, ""),
        (1088, 20, 4, 64, "none", 0, ""),
        (70, 9, 2, 16, "codes", 0, ""),
        (64, 9, 4, 32, "float", 4, ""),
        (96, 20, 4, 32, "none", 4, AVX2),
        (256, 8, 4, 128, "codes", 4, AVX2),
        (64, 8, 8, 32, "none", 4, AVX2),
        (64, 8, 8, 32, "codes", 0, AVX2),
        (64, 4, 4, 32, "none", 4, SSE2),
    ],
)
def test_mat_mul_n_bits_rounds_only_at_level_4(depth, columns, bits, block, zeros, level, target):
    model, expected = n_bits(depth, columns, bits, block, zeros, level)
    session = tvm_session(model, target=target)
    for rows in (1, 2, 7, 31):
        a = random(rows, depth)
        a[-1, :block] = 0
        assert_close(session.run(None, {"x0": a})[0], expected(a), tolerance=1e-5)
    assert not session.report().remarks


def test_mat_mul_n_bits_in_float16_is_orts():
    operands = random(8, 2, 16, dtype="uint8", high=256), random(8, 2, dtype="float16") / 8
    a = random(2, 3, 64, dtype="float16")
    check_node("MatMulNBits", a, *map(Weight, operands), K=64, N=8, block_size=32, **ORT)


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "product"),
    [
        (ml_dtypes.int4, 32, False, "MatMul(x, w)"),
        (ml_dtypes.uint4, 16, True, "Gemm(x, w)"),
        (ml_dtypes.int2, 0, False, "MatMul(x, w)"),
        (ml_dtypes.uint2, 16, True, "MatMul(x, w)"),
        (np.int8, 32, True, "MatMul(x, w)"),
        (np.int8, 0, False, "MatMul(x, w)"),
        (ml_dtypes.int4, 0, True, "Gemm<transB=1>(x, w)"),
        (ml_dtypes.int4, 32, False, "Gemm<transB=1>(x, w)"),
    ],
)
def test_a_dequantised_weight_stays_small(dtype, block, has_zeros, product):
    depth, columns, limits = 512, 32, ml_dtypes.iinfo(dtype)
    shape = (depth // block, columns) if block else (columns,)
    codes, zeros = (
        random(*s, dtype="int16", low=limits.min, high=limits.max + 1)
        for s in ((depth, columns), shape)
    )
    scales, zeros, is_turned = random(*shape), zeros * has_zeros, "transB" in product
    stored = {"q": codes.astype(dtype), "s": scales} | (
        {"z": zeros.astype(dtype)} if has_zeros else {}
    )
    axis = int(bool(block) == is_turned)
    model = parse(
        f"""g (float[n, {depth}] x) => (y) {{
            w = DequantizeLinear<axis={axis}, block_size={block}>({", ".join(stored)})
            y = {product} }}""",
        opset=25,
        **{name: value.T.copy() if is_turned else value for name, value in stored.items()},
    )
    weights = (codes - zeros.repeat(block or 1, 0)) * scales.repeat(block or 1, 0)
    session = tvm_session(model)
    for x in (random(1, depth), random(20, depth)):
        rows = rounded_in_blocks(x, block) if block and not is_turned else x
        assert_close(session.run(None, {"x": x})[0], np.float32(rows @ weights), tolerance=1e-5)
    assert session.report().weight_bytes < 3 * codes.size


def test_a_narrow_weight_that_no_product_reads_is_unpacked():
    model = parse(
        "g (float[5, 7] x) => (y) { w = DequantizeLinear<block_size=3>(q, s, z)  y = Add(x, w) }",
        q=random(5, 7, dtype="int8", low=-8, high=8).astype(ml_dtypes.int4),
        s=random(5, 3),
        z=random(5, 3, dtype="int8", low=-8, high=8).astype(ml_dtypes.int4),
    )
    check(model, {"x": random(5, 7)})


@pytest.mark.parametrize(("depth", "kind"), [(64, 0), (48, 1), (6, 1)])
def test_mat_mul_bnb4_is_orts(depth, kind):
    operands = random(10 * depth // 2, dtype="uint8", high=256), random(-(-10 * depth // 32))
    attributes = {"K": depth, "N": 10, "block_size": 32, "quant_type": kind}
    for rows in (2, 19)[: 1 + kind]:
        check_node("MatMulBnb4", random(rows, depth), *map(Weight, operands), **attributes, **ORT)


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (2, True), (8, True)])
def test_gather_block_quantized_reads_bytes_as_ort_does(bits, has_zeros):
    data, scales = random(9, 48 * bits // 8, dtype="uint8", high=256), random(9, 3)
    zeros = [Weight(random(9, -(-3 * bits // 8), dtype="uint8", high=256))] * has_zeros
    operands = Weight(data), np.array([[0, -1], [8, 9]]), Weight(scales), *zeros
    check_node("GatherBlockQuantized", *operands, bits=bits, block_size=16, exact=True, **ORT)


def test_gather_block_quantized_reads_int4_along_any_axis():
    data, zeros = (
        random(n, 7, dtype="int8", low=-8, high=8).astype(ml_dtypes.int4) for n in (33, 3)
    )
    operands = (
        Weight(data),
        np.int32([6, 0, -2]),
        Weight(random(3, 7, dtype="float16")),
        Weight(zeros),
    )
    axes = {"gather_axis": 1, "quantize_axis": 0}
    check_node("GatherBlockQuantized", *operands, block_size=16, **axes, **ORT)


def test_orts_accuracy_level_for_dequantised_weights_is_obeyed():
    codes, scales, x = random(64, 8, dtype="int8"), random(2, 8), random(3, 64)
    text = """g (float[n, 64] x) => (y) {
        w = DequantizeLinear<axis=0, block_size=32>(q, s)  y = MatMul(x, w) }"""
    options = session_options({"session.qdq_matmulnbits_accuracy_level": 1})
    session = tvm_ep.InferenceSession(parse(text, q=codes, s=scales).SerializeToString(), options)
    assert_close(session.run(None, {"x": x})[0], x @ (codes * scales.repeat(32, 0)), tolerance=1e-5)
    assert_on_tvm(session)
