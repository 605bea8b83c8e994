"""Exact products of 8-bit tensors with zero points.

The kernel multiplies uint8 by int8, four at a time. Other signs are shifted into that form, and
the zero points are taken out afterwards: (a - za)(b - zb) = ab - zb * a - za * (b - zb).
"""

import dataclasses
from collections.abc import Callable, Sequence

from tvm_ep.compiler.cpu import convolution, matmul
from tvm_ep.compiler.ir.expr import Expr, const
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Shape, Size, bounds, product, round_up
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    at_load,
    cast,
    compute,
    filled,
    pad_end,
    pointwise,
    reshape,
    summed,
    window,
)
from tvm_ep.compiler.ir.windows import Window

_GROUP = 4
_EXACT_IN_FLOAT = 2**24 // 255**2  # terms


def _as(dtype: str, codes: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """The same values in the other 8-bit type, with their zero point as int32."""
    if codes.dtype == dtype:
        return codes, cast(zero, "int32")
    shift = 128 if dtype == "uint8" else -128
    moved = arithmetic(
        "add", cast(codes, dtype), filled(128, "uint8") if shift > 0 else filled(shift, dtype)
    )
    return moved, arithmetic("add", cast(zero, "int32"), filled(shift, "int32"))


def _is_zero(x: Tensor) -> bool:
    return x.content is not None and all(value == 0 for value in x.content.flat)


def _corrected(
    raw: Tensor,
    a_zero: Tensor,
    b_zero: Tensor,
    a_sums: Callable[[], Tensor],
    b_sums: Tensor,
    terms: Size,
) -> Tensor:
    if not _is_zero(b_zero):
        raw = pointwise(lambda y, zero, total: y - zero * total, raw, at_load(b_zero), a_sums())
    return pointwise(
        lambda y, za, zb, total: y - za * (total - zb * terms),
        raw,
        a_zero,
        at_load(b_zero),
        at_load(b_sums),
    )


def multiply(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, shape: Shape) -> Tensor:
    """The zero points broadcast against the result."""
    (a, a_zero), (b, b_zero) = _as("uint8", a, a_zero), _as("int8", b, b_zero)
    left = pad_end(a, (*a.shape[:-1], round_up(a.shape[-1], _GROUP)))
    right = pad_end(b, (*b.shape[:-2], round_up(b.shape[-2], _GROUP), b.shape[-1]))
    b_sums = summed(cast(b, "int32"), [b.rank - 2])
    raw = matmul.multiply(left, right, shape)
    return _corrected(
        raw, a_zero, b_zero, lambda: summed(cast(a, "int32"), [a.rank - 1]), b_sums, a.shape[-1]
    )


def convolve(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """x has one zero point, and w one for each filter, or one in all."""
    filters, channels, *kernel = w.shape
    terms, ones = product(w.shape[1:]), [1] * len(kernel)
    if channels == 1 and bounds(terms)[1] <= _EXACT_IN_FLOAT:
        w_zero = reshape(w_zero, (w_zero.size, 1, *ones))
        a, b = (
            arithmetic("sub", cast(t, "float32"), cast(z, "float32"))
            for t, z in ((x, x_zero), (w, w_zero))
        )
        return cast(convolution.convolve(a, b, windows, groups), "int32")
    (x, x_zero), (w, w_zero) = _as("uint8", x, x_zero), _as("int8", w, w_zero)
    # The padding holds the zero point, so it is written out.
    image = [n + each.before + each.after for n, each in zip(x.shape[2:], windows, strict=True)]
    zero: Expr = x_zero[[0] * x_zero.rank].astype("uint8")
    x = window(x, (0, 0, *(-each.before for each in windows)), (*x.shape[:2], *image), zero)
    bare = [dataclasses.replace(each, before=0, after=0) for each in windows]
    wide = round_up(channels, _GROUP)
    by_group = pad_end(
        reshape(x, (x.shape[0], groups, channels, *image)), (x.shape[0], groups, wide, *image)
    )
    x = x if wide == channels else reshape(by_group, (x.shape[0], groups * wide, *image))

    def window_sums() -> Tensor:
        unit = compute((groups, channels, *kernel), lambda *_: const(1, "int8"))
        totals = convolution.convolve(x, pad_end(unit, (groups, wide, *kernel)), bare, groups)
        return compute(raw.shape, lambda n, f, *at: totals[(n, f // (filters // groups), *at)])

    raw = convolution.convolve(x, pad_end(w, (filters, wide, *kernel)), bare, groups)
    w_sums = reshape(summed(cast(w, "int32"), range(1, w.rank)), (filters, *ones))
    return _corrected(
        raw, x_zero, reshape(w_zero, (w_zero.size, *ones)), window_sums, w_sums, terms
    )
