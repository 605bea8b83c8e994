"""Exact products of 8-bit tensors with zero points.

The instructions take bytes of given signs, four at a time. Other signs are shifted into that form,
and the zero points are taken out afterwards: (a - za)(b - zb) = ab - zb * a - za * (b - zb).
"""

from collections.abc import Callable, Sequence

import numpy as np

from tvm_ep.compiler.cpu.convolution import convolution
from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.matmul import matmul
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.products import Exact
from tvm_ep.compiler.ir.quantised import known_value
from tvm_ep.compiler.ir.sizes import Shape, Size, product, round_up
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    at_load,
    cast,
    compute,
    filled,
    from_sizes,
    pad_end,
    pointwise,
    precomputed,
    reshape,
    summed,
)
from tvm_ep.compiler.ir.windows import Window

_GROUP = 4


def _format_of_rows(given: str) -> str:
    """That of the fastest instruction, and of two such the given one. Pairs are made from uint8."""
    target = current_target()

    def cost(dtype: str) -> tuple[float, bool]:
        dot = dots.for_integers(target, DTYPES[dtype].values, DTYPES["int8"].values)
        return dot.cost_on(target), dtype != (given if dot.group == _GROUP else "uint8")

    return min(("uint8", "int8"), key=cost)


def _as(dtype: str, codes: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """The same values in that 8-bit format, with their zero point as int32."""
    shift = DTYPES[dtype].values[0] - DTYPES[codes.dtype].values[0]
    if (value := known_value(zero)) is not None:
        zero = filled(value + shift, "int32")
    else:
        zero = precomputed(lambda z: z.astype("int32") + shift, zero)
    if not shift:
        return codes, zero
    moved = current().once(
        (codes, dtype), lambda: arithmetic("add", cast(codes, dtype), filled(shift, dtype))
    )
    return moved, zero


def _corrected(
    raw: Tensor,
    zeros: tuple[Tensor, Tensor],
    a_sums: Callable[[], Tensor],
    b_sums: Tensor,
    terms: Size,
    bias: Tensor | None,
) -> Tensor:
    a_zero, b_zero = zeros
    if known_value(b_zero) != 0:
        raw = pointwise(lambda y, zero, total: y - zero * total, raw, at_load(b_zero), a_sums())
        count = from_sizes(np.array(terms, object), "int32")
        b_sums = precomputed(lambda total, zero, n: total - zero * n, b_sums, b_zero, count)
    if a_zero.recipe and b_sums.recipe:  # then all that is left is one number for each column
        start = bias or filled(0, "int32")
        offset = precomputed(lambda b, zero, total: b - zero * total, start, a_zero, b_sums)
        return arithmetic("add", raw, offset)
    y = pointwise(lambda y, zero, total: y - zero * total, raw, a_zero, at_load(b_sums))
    return arithmetic("add", y, bias) if bias else y


def multiply(a: Tensor, b: Tensor, exact: Exact, shape: Shape) -> Tensor:
    a, a_zero = _as(_format_of_rows(a.dtype), a, exact.left_zero)
    b, b_zero = _as("int8", b, exact.right_zero)
    left = pad_end(a, (*a.shape[:-1], round_up(a.shape[-1], _GROUP)))
    right = pad_end(b, (*b.shape[:-2], round_up(b.shape[-2], _GROUP), b.shape[-1]))
    b_sums = summed(cast(b, "int32"), [b.rank - 2])

    def a_sums() -> Tensor:
        return current().once((a, "sums"), lambda: summed(cast(a, "int32"), [a.rank - 1]))

    raw = matmul.multiply(left, right, shape)
    return _corrected(raw, (a_zero, b_zero), a_sums, b_sums, a.shape[-1], exact.bias)


def convolve(x: Tensor, w: Tensor, exact: Exact, windows: Sequence[Window], groups: int) -> Tensor:
    filters, channels, *kernel = w.shape
    terms, ones = product(w.shape[1:]), [1] * len(kernel)
    is_depthwise = channels == 1 and groups > 1
    x, x_zero = _as("uint8" if is_depthwise else _format_of_rows(x.dtype), x, exact.left_zero)
    w, w_zero = _as("int8", w, exact.right_zero)
    padding, wide = x_zero[[0] * x_zero.rank].astype(x.dtype), round_up(channels, _GROUP)
    if is_depthwise:  # which takes wider weights, so their zero point comes off beforehand
        by_filter = reshape(w_zero, (w_zero.size, 1, *ones))
        w = precomputed(lambda code, zero: code.astype("int32") - zero, w, by_filter)
        w_zero, wide = filled(0, "int32"), channels
    if wide != channels:
        batch, image = x.shape[0], x.shape[2:]
        by_group = reshape(x, (batch, groups, channels, *image))
        x = reshape(
            pad_end(by_group, (batch, groups, wide, *image)), (batch, groups * wide, *image)
        )

    def convolved(weights: Tensor) -> Tensor:
        padded = pad_end(weights, (weights.shape[0], wide, *kernel))
        return convolution.convolve(x, padded, windows, groups, padding)

    def window_sums() -> Tensor:
        unit = filled(1, "int8")
        zeros = pad_end(reshape(filled(0, "int8"), [1] * w.rank), (groups, channels, *kernel))
        totals = convolved(arithmetic("add", zeros, unit))
        return compute(raw.shape, lambda n, f, *at: totals[(n, f // (filters // groups), *at)])

    raw = convolved(w)
    w_sums = reshape(summed(cast(w, "int32"), range(1, w.rank)), (filters, *ones))
    zeros = reshape(x_zero, ()), reshape(w_zero, (w_zero.size, *ones))
    return _corrected(raw, zeros, window_sums, w_sums, terms, exact.bias)
