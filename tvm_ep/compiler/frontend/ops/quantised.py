"""ONNX's quantisation, and its products of quantised tensors."""

from typing import Any

from tvm_ep.compiler.frontend.ops.convolution import conv, conv_windows
from tvm_ep.compiler.frontend.ops.linear import as_matrices, mat_mul, without_added_axes
from tvm_ep.compiler.frontend.ops.operands import axis_of, expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.packed_weights import packed_source
from tvm_ep.compiler.frontend.signature import SUB_BYTE, dtype_of
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, const, larger, nearest_level, smaller, where
from tvm_ep.compiler.ir.graph import Tensor, current, sizes, weight
from tvm_ep.compiler.ir.products import Exact, convolve, matmul
from tvm_ep.compiler.ir.quantised import (
    Quantised,
    by_element,
    dequantise,
    known_value,
    quantise,
)
from tvm_ep.compiler.ir.sizes import Size, ceildiv, ravel
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    as_float16,
    cast,
    compute,
    filled,
    made_at_load,
    pad_end,
    pointwise,
    precomputed,
    reduced,
    replaced,
    reshape,
)

BYTES = ("uint8", "int8")
_LEVEL_TYPES = (*BYTES, "uint16", "int16")
LONGEST_ROUNDED_BLOCK = 4096


def along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, with its values along that axis of x."""
    if values.size == 1 and not block_size:
        return reshape(values, ())
    axis = axis_of(axis, x.rank)
    if block_size:
        expect(block_size > 0, "block_size is negative")
        blocks = ceildiv(x.shape[axis], block_size)
        expect_shape(values, replaced(x.shape, axis, blocks), "a scale or a zero point")
        return values
    if values.rank == 1 and not sizes().usually_equal(values.shape, [x.shape[axis]]):
        return single(values, values.dtype)
    expect_shape(values, (x.shape[axis],), "a scale or a zero point")
    return reshape(values, (values.size, *[1] * (x.rank - 1 - axis)))


def single(value: Tensor | None, dtype: str) -> Tensor:
    """A per-tensor operand. One that is left out is 0."""
    if value is None:
        return filled(0, dtype)
    sizes().same(value.size, 1, "the size of a per-tensor operand and 1")
    return reshape(value, ())


def real(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """The float32 values of levels that have one scale."""
    return dequantise(Quantised.of(levels, single(scale, scale.dtype), single(zero, levels.dtype)))


def as_levels(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    """Quantises with one scale. `dtype` is the format of the levels if they have no zero point."""
    return quantise(x, single(scale, scale.dtype), single(zero, dtype))


def unsigned_levels(x: Tensor) -> tuple[Tensor, int]:
    """A weight of fewer than 8 bits as uint8, and what that has added. Kernels read it packed."""
    supported_if(x.recipe, f"only weights may be of the type {x.dtype}")
    kind, per_byte = DTYPES[x.dtype], 8 // DTYPES[x.dtype].bits
    shift = -kind.values[0]
    if (value := known_value(x)) is not None:
        zeros = pad_end(reshape(filled(0, "uint8"), [1] * x.rank), x.shape)
        levels = arithmetic("add", zeros, filled(value + shift, "uint8"))
        return levels, shift
    made = precomputed(lambda level: (level.astype("int8") + shift).astype("uint8"), x)
    if x.recipe and (source := packed_source(x.recipe)):  # so that a table can stay in its file
        packed, sign = weight(source), shift
    else:
        count = ceildiv(x.size, per_byte)
        flat = pad_end(reshape(made, (x.size,)), (count * per_byte,))
        packed, sign = made_at_load("pack", (count,), "uint8", flat, argument=[kind.bits]), 0

    def element(*index: Size) -> Expr:
        place = ravel(index, x.shape)
        level = level_in(packed[place // per_byte], place % per_byte, kind.bits)
        return level ^ sign if sign else level

    levels = compute(x.shape, element)
    levels.recipe = made.recipe
    return levels, shift


def level_in(byte: Expr, place: Size, bits: int) -> Expr:
    return (byte.astype("int32") >> place * bits & (1 << bits) - 1).astype("uint8")


def with_zero_points(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor, int]:
    """Codes and their zero points in a format that kernels read, and their bits if fewer than 8."""
    if x.dtype not in SUB_BYTE:
        return x, zero or filled(0, x.dtype), 0
    levels, shift = unsigned_levels(x)
    if zero is None or known_value(zero) is not None:
        value = known_value(zero) if zero else 0
        return levels, filled((value or 0) + shift, "uint8"), DTYPES[x.dtype].bits
    return levels, unsigned_levels(zero)[0], DTYPES[x.dtype].bits


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear", dtypes=("float32", "float16"))
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else "uint8"
    supported_if(
        dtype in _LEVEL_TYPES and scale.dtype == x.dtype,
        f"levels of type {dtype} are not supported",
    )

    def spread(values: Tensor) -> Tensor:
        return by_element(
            along(values, x, axis, block_size), x.shape, axis % max(x.rank, 1), block_size
        )

    return quantise(x, spread(scale), spread(zero) if zero else filled(0, dtype))


@lowers(
    *("DequantizeLinear", "com.microsoft.DequantizeLinear"),
    dtypes=(*_LEVEL_TYPES, *SUB_BYTE, "int32"),
    widens=False,
)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if zero:
        along(zero, x, axis, block_size)
    levels, offset, bits = with_zero_points(x, zero)
    offset = along(offset, x, axis, block_size) if offset.rank else offset
    block_axis = axis_of(axis, x.rank) if block_size else 0
    # ORT makes such a matrix, and the product by it, a MatMulNBits at accuracy_level 4.
    rounds_rows = (x.rank, block_axis, block_size.bit_count()) == (2, 0, 1)
    rounds_rows &= current().settings.rounds_before_blocked_weights
    y = dequantise(
        Quantised.of(
            *(levels, along(scale, x, axis, block_size), offset),
            block=block_size,
            block_axis=block_axis,
            narrow_bits=bits,
            rounds_rows=rounds_rows and block_size <= LONGEST_ROUNDED_BLOCK,
        )
    )
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    return as_float16(y) if dtype == "float16" and x.recipe else cast(y, dtype)


@lowers("DynamicQuantizeLinear", dtypes=("float32",))
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    every = range(x.rank)
    low = reshape(reduced("min", x, every, lambda v: where(v < 0, v, 0)), ())
    high = reshape(reduced("max", x, every, lambda v: where(v > 0, v, 0)), ())
    scale = pointwise(
        lambda a, b: where(b > a, (larger(b, 0) - smaller(a, 0)) / 255.0, 1), low, high
    )
    zero = pointwise(lambda a, s: nearest_level(-smaller(a, 0) / s, const(0, "uint8")), low, scale)
    return [pointwise(lambda v, s, z: nearest_level(v / s, z), x, scale, zero), scale, zero]


def by_row(values: Tensor | None, dtype: str) -> Tensor:
    if values is None or values.size == 1:
        return single(values, dtype)
    return reshape(values, (values.size, 1)) if values.rank == 1 else values


def by_column(values: Tensor | None, dtype: str) -> Tensor:
    return single(values, dtype) if values is None or values.size == 1 else values


@lowers("MatMulInteger", dtypes=BYTES)
def mat_mul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    y = matmul(*as_matrices(a, b), Exact(by_row(a_zero, a.dtype), by_column(b_zero, b.dtype)))
    return without_added_axes(y, a, b)


def real_matrices(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The operands of a product, with a scale for each row of one and each column of the other."""
    a, b = as_matrices(a, b)
    left = Quantised.of(a, by_row(a_scale, "float32"), by_row(a_zero, a.dtype))
    right = Quantised.of(b, by_column(b_scale, "float32"), by_column(b_zero, b.dtype))
    return dequantise(left), dequantise(right)


@lowers("QLinearMatMul", dtypes=BYTES)
def quantised_mat_mul(*operands: Tensor) -> Tensor:
    *inputs, scale, zero = operands
    levels = as_levels(mat_mul(*real_matrices(*inputs)), scale, zero, zero.dtype)
    return without_added_axes(levels, inputs[0], inputs[3])


@lowers("ConvInteger", dtypes=BYTES)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    windows, groups = conv_windows(x, w, **attributes)
    w_zero = along(w_zero, w, 0) if w_zero else filled(0, w.dtype)
    return convolve(x, w, windows, groups, Exact(single(x_zero, x.dtype), w_zero))


def real_bias(bias: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """The values of a bias of int32 levels, whose scale is that of the product that it joins."""
    scale = precomputed(Expr.__mul__, single(a_scale, "float32"), reshape(b_scale, (b_scale.size,)))
    bias = reshape(bias, (1,)) if bias.rank == 0 else bias
    return dequantise(Quantised.of(bias, scale, filled(0, "int32")))


@lowers("QLinearConv", dtypes=BYTES)
def quantised_conv(*operands: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *rest = operands
    weights = dequantise(Quantised.of(w, along(w_scale, w, 0), along(w_zero, w, 0)))
    bias = real_bias(rest[0], x_scale, w_scale) if rest and rest[0] else None
    return as_levels(
        conv(real(x, x_scale, x_zero), weights, bias, **attributes), scale, zero, x.dtype
    )
