"""Pools."""

import functools
import math
from collections.abc import Callable, Sequence

from tvm_ep.compiler.frontend.ops.operands import supported_if
from tvm_ep.compiler.frontend.ops.reduction import mean
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.ops.sliding import slide
from tvm_ep.compiler.frontend.signature import FLOATS
from tvm_ep.compiler.ir.expr import (
    Expr,
    apply,
    as_index,
    guarded,
    identity_of,
    inside,
    lift,
    reduce,
    where,
)
from tvm_ep.compiler.ir.graph import Derivation, Tensor, current, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, ceildiv, maximum, minimum, ravel, unravel
from tvm_ep.compiler.ir.tensors import compute, pointwise, reduced
from tvm_ep.compiler.ir.windows import Window, sources

_COST_OF_A_PASS = 4  # in taps
_MOST_SLIDING_TAPS = 16  # up to which a pass over planes shares the work of overlapping windows


def _pool(
    kind: str, x: Tensor, windows: Sequence[Window], term: Callable[[Shape, Shape], Expr]
) -> Tensor:
    """Reduces `term(output index, input index)` over each window, as far as it is on the image."""

    def element(*index: Size) -> Expr:
        def body(*taps: Size) -> Expr:
            at = sources(windows, index[2:], taps)
            value = term(index, (*index[:2], *at))
            return guarded(inside(at, x.shape[2:]), value, identity_of(kind, value.dtype))

        return reduce(kind, [each.taps for each in windows], body)

    return compute((*x.shape[:2], *(each.outputs for each in windows)), element)


def _plain_pool(kind: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The sum or maximum of each window.

    Large windows that overlap are taken an axis at a time, except in an input's planes.
    """
    overlaps = [each.taps / each.stride for each in windows]
    passes = [windows]
    slides = x in current().inputs and max(each.taps for each in windows) <= _MOST_SLIDING_TAPS
    if math.prod(overlaps) > sum(overlaps) + _COST_OF_A_PASS and not slides:
        shapes = [
            (*(w.outputs for w in windows[:n]), *x.shape[2 + n :]) for n in range(len(windows))
        ]
        passes = [
            [each if axis == n else Window(1, 1, 1, 0, 0, size) for axis, size in enumerate(shape)]
            for n, (each, shape) in enumerate(zip(windows, shapes, strict=True))
        ]
    for each_pass in passes:
        x = _pool(kind, x, each_pass, _element_of(x))
    return x


def _element_of(x: Tensor) -> Callable[[Shape, Shape], Expr]:
    return lambda _, at: x[at]


@lowers("MaxPool", dtypes=(*FLOATS, "int8", "uint8"))
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> list[Tensor]:
    windows = slide(x, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    y = _plain_pool("max", x, windows)
    y.derivation = Derivation("select", (x,), (lambda levels: _plain_pool("max", levels, windows),))

    def position(index: Shape, at: Shape) -> Expr:
        is_best = x[at].equals(y[index]) | ~x[at].equals(x[at])
        return where(is_best, lift(ravel(at, x.shape)), x.size)

    def column_major(flat: Expr) -> Expr:
        at = unravel(as_index(flat), x.shape)
        return lift(ravel((*at[:2], *at[:1:-1]), (*x.shape[:2], *x.shape[:1:-1])))

    positions = _pool("min", x, windows, position)
    return [y, pointwise(column_major, positions) if storage_order else positions]


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    counts_overhang: bool = False,
    opset: int,
) -> Tensor:
    """The mean of each window. `counts_overhang` takes what lies beyond the padding for padding."""
    windows = slide(x, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    totals = _plain_pool("add", x, windows)
    counts_overhang |= not ceil_mode and opset < 19  # as in ORT

    def count(each: Window, output: Size, size: Size) -> Size:
        if count_include_pad and counts_overhang:
            return each.taps
        is_padded = each.before != 0 or each.after != 0
        if not ceil_mode and (count_include_pad or not is_padded):
            reach = (each.taps - 1) * each.dilation + 1
            if sizes().usually_at_least(size + each.before + each.after, reach):
                return each.taps
        low, high = (-each.before, size + each.after) if count_include_pad else (0, size)
        start = each.source(output, 0)
        first = maximum(ceildiv(low - start, each.dilation), 0)
        return maximum(minimum(ceildiv(high - start, each.dilation), each.taps) - first, 1)

    def counts(each: Window, size: Size) -> Tensor:
        return compute([each.outputs], lambda i: lift(count(each, i, size), x.dtype))

    by_axis = list(map(counts, windows, x.shape[2:]))
    return compute(
        totals.shape,
        lambda *i: (
            totals[i] / functools.reduce(Expr.__mul__, map(Tensor.__getitem__, by_axis, i[2:]))
        ),
    )


def _power(x: Expr, p: int) -> Expr:
    supported_if(p > 0, "p is not positive")
    return functools.reduce(Expr.__mul__, [abs(x)] * p)


def _root(x: Tensor, p: int) -> Tensor:
    return pointwise(
        lambda v: v if p == 1 else apply("sqrt", v) if p == 2 else apply("pow", v, 1 / p), x
    )


@lowers("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    windows = slide(x, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    return _root(_pool("add", x, windows, lambda _, at: _power(x[at], p)), p)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduced("max", x, range(2, x.rank))


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _root(reduced("add", x, range(2, x.rank), lambda value: _power(value, p)), p)
