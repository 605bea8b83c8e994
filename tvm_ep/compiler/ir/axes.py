"""Joins and orders the axes of a loop nest, once its reads have offsets."""

from collections.abc import Sequence
from typing import Any, TypeVar

from tvm_ep.compiler.ir.expr import Read
from tvm_ep.compiler.ir.sizes import Axis, SizeFunction, axes_of, stride, typical
from tvm_ep.compiler.ir.term import find, substitute

T = TypeVar("T")

_SHORTEST_RUN = 8

NEARLY_DENSE = 4
"""The longest stride at which a vector is still read as a few whole ones."""


def reads(value: Any) -> list[Read]:
    return find(Read, value)


def is_dense_along(value: Any, axis: Axis) -> bool:
    """Whether some read moves through memory one element at a time."""
    return any(stride(read.offset, axis) == 1 for read in reads(value))


def is_nearly_dense_along(value: Any, axis: Axis) -> bool:
    return any(stride(read.offset, axis) in range(1, NEARLY_DENSE + 1) for read in reads(value))


def by_falling_stride(value: Any, axes: Sequence[Axis]) -> list[Axis]:
    def widest(axis: Axis) -> int:
        strides = [stride(read.offset, axis) for read in reads(value)]
        return max((abs(typical(each)) for each in strides if each is not None), default=0)

    return sorted(axes, key=widest, reverse=True)


def split_axes(value: T, axes: Sequence[Axis]) -> tuple[T, list[Axis]]:
    """Splits the last axis in two if it is divided into long runs, whose reads may be dense."""
    for term in find(SizeFunction, value) if axes else ():
        last, length = axes[-1], term.right
        is_divided = term.name == "floordiv" and term.left is last and not axes_of(length)
        if is_divided and last.extent % length == 0 and typical(length) >= _SHORTEST_RUN:
            outer, inner = Axis(last.extent // length), Axis(length)
            value = substitute(value, {last: outer * length + inner})
            return split_axes(value, [*axes[:-1], outer, inner])
    return value, list(axes)


def merge_axes(value: T, axes: Sequence[Axis]) -> tuple[T, list[Axis]]:
    """Makes one axis of each two neighbours that are only ever used as one flat index."""
    merged = list(axes[:1])
    for inner in axes[1:]:
        both = Axis(merged[-1].extent * inner.extent)
        outer = both // inner.extent
        joined = substitute(value, {merged[-1]: outer, inner: both - outer * inner.extent})
        if any(both in term.axes for term in find(SizeFunction, joined)):
            merged.append(inner)
        else:
            value, merged[-1] = joined, both
    return value, merged
