"""Quantisation, and products of quantised tensors."""

from typing import Any

import numpy as np

from tvm_ep.compiler.frontend.ops.convolution import conv_windows, with_bias
from tvm_ep.compiler.frontend.ops.linear import as_matrices, without_added_axes
from tvm_ep.compiler.frontend.ops.operands import axis_of, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.signature import dtype_of
from tvm_ep.compiler.ir.expr import ROUNDER, Expr, const, larger, smaller, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.products import convolve, matmul
from tvm_ep.compiler.ir.sizes import ceildiv
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    cast,
    compute,
    filled,
    pointwise,
    reduced,
    replaced,
    reshape,
)

_BYTES = ("uint8", "int8")
_CODES = (*_BYTES, "uint16", "int16")


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, so that it broadcasts against x."""
    if values.size == 1 and not block_size:
        return reshape(values, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        expect_shape(values, (x.shape[axis],), "a scale or a zero point")
        return reshape(values, (values.size, *[1] * (x.rank - 1 - axis)))
    expect_shape(values, replaced(x.shape, axis, ceildiv(x.shape[axis], block_size)), "a scale")
    return compute(x.shape, lambda *i: values[replaced(i, axis, i[axis] // block_size)])


def _single(value: Tensor | None, dtype: str) -> Tensor:
    if value is None:
        return filled(0, dtype)
    sizes().same(value.size, 1, "the size of a per-tensor operand and 1")
    return reshape(value, ())


def _code(real: Expr, zero: Expr) -> Expr:
    """Rounds and saturates to the zero point's type. NaN gives the lowest code, as in ORT."""
    limits = np.iinfo(zero.dtype)
    low, high = (limit - zero.astype(real.dtype) for limit in (limits.min, limits.max))
    real = where(real > low, real, low)
    rounded = (where(real < high, real, high) + ROUNDER).reinterpret("int32")
    return rounded.astype(zero.dtype) + zero


@lowers("QuantizeLinear", dtypes=("float32", "float16"))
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
        dtype in _CODES and scale.dtype == x.dtype, f"codes of type {dtype} are not supported"
    )
    offset = _spread(zero, x, axis, block_size) if zero else filled(0, dtype)
    return pointwise(
        lambda v, s, z: _code(v / s, z), x, _spread(scale, x, axis, block_size), offset
    )


@lowers("DequantizeLinear", dtypes=(*_CODES, "int32"), widens=False)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    factor = cast(_spread(scale, x, axis, block_size), "float32")
    offset = _spread(zero, x, axis, block_size) if zero else filled(0, x.dtype)
    y = arithmetic("mul", arithmetic("sub", cast(x, "float32"), cast(offset, "float32")), factor)
    if x.dtype in _BYTES and not block_size:
        y.dequantised_from = x, factor, offset
    return cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear", dtypes=("float32",))
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    every = range(x.rank)
    low = reshape(reduced("min", x, every, lambda v: where(v < 0, v, 0)), ())
    high = reshape(reduced("max", x, every, lambda v: where(v > 0, v, 0)), ())
    scale = pointwise(
        lambda a, b: where(b > a, (larger(b, 0) - smaller(a, 0)) / 255.0, 1), low, high
    )
    zero = pointwise(lambda a, s: _code(-smaller(a, 0) / s, const(0, "uint8")), low, scale)
    return [pointwise(lambda v, s, z: _code(v / s, z), x, scale, zero), scale, zero]


def _by_row(values: Tensor | None, dtype: str) -> Tensor:
    if values is None or values.size == 1:
        return _single(values, dtype)
    return reshape(values, (values.size, 1)) if values.rank == 1 else values


def _by_column(values: Tensor | None, dtype: str) -> Tensor:
    return _single(values, dtype) if values is None or values.size == 1 else values


@lowers("MatMulInteger", dtypes=_BYTES)
def mat_mul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    y = matmul(*as_matrices(a, b), (_by_row(a_zero, a.dtype), _by_column(b_zero, b.dtype)))
    return without_added_axes(y, a, b)


def _requantise(
    total: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = pointwise(lambda a, b, y: a * b / y, a_scale, b_scale, _single(scale, scale.dtype))
    offset = _single(zero, zero.dtype)
    return pointwise(lambda v, f, z: _code(v.astype(f.dtype) * f, z), total, factor, offset)


@lowers("QLinearMatMul", dtypes=_BYTES)
def quantised_mat_mul(*operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    total = matmul(*as_matrices(a, b), (_by_row(a_zero, a.dtype), _by_column(b_zero, b.dtype)))
    scales = _by_row(a_scale, scale.dtype), _by_column(b_scale, scale.dtype)
    return without_added_axes(_requantise(total, *scales, scale, zero), a, b)


@lowers("ConvInteger", dtypes=_BYTES)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    windows, groups = conv_windows(x, w, **attributes)
    w_zero = _spread(w_zero, w, 0) if w_zero else filled(0, w.dtype)
    return convolve(x, w, windows, groups, (_single(x_zero, x.dtype), w_zero))


@lowers("QLinearConv", dtypes=_BYTES)
def quantised_conv(*operands: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    total = with_bias(conv_integer(x, w, x_zero, w_zero, **attributes), bias[0] if bias else None)
    return _requantise(
        total, _single(x_scale, scale.dtype), _spread(w_scale, total, 1), scale, zero
    )
