"""Joins and orders the axes of a loop nest, once its reads have offsets."""

from collections.abc import Sequence
from typing import Any, TypeVar

from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.sizes import Axis, SizeFunction, axes_of, stride, typical
from tvm_ep.compiler.ir.term import substitute, walk

T = TypeVar("T")

_SHORTEST_RUN = 8

NEARLY_DENSE = 4
"""The longest stride at which a vector is still read as a few whole ones."""


def reads(value: Any) -> list[Expr]:
    return [term for term in walk(value) if isinstance(term, Expr) and term.op == "read"]


def is_dense_along(value: Any, axis: Axis) -> bool:
    """Whether some read moves through memory one element at a time."""
    return any(stride(read.args[1], axis) == 1 for read in reads(value))


def is_nearly_dense_along(value: Any, axis: Axis) -> bool:
    return any(stride(read.args[1], axis) in range(1, NEARLY_DENSE + 1) for read in reads(value))


def by_falling_stride(value: Any, axes: Sequence[Axis]) -> list[Axis]:
    def widest(axis: Axis) -> int:
        steps = [stride(read.args[1], axis) for read in reads(value)]
        return max((abs(typical(step)) for step in steps if step is not None), default=0)

    return sorted(axes, key=widest, reverse=True)


def split_axes(value: T, axes: Sequence[Axis]) -> tuple[T, list[Axis]]:
    """Makes two axes of the last, if it is divided into long runs, whose reads may be dense."""
    last = axes[-1] if axes else None
    for term in walk(value):
        if (
            last
            and isinstance(term, SizeFunction)
            and term.name == "floordiv"
            and term.args[0] is last
        ):
            length = term.args[1]
            if (
                last.extent % length == 0
                and typical(length) >= _SHORTEST_RUN
                and not axes_of(length)
            ):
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
        if any(isinstance(term, SizeFunction) and both in term.axes for term in walk(joined)):
            merged.append(inner)
        else:
            value, merged[-1] = joined, both
    return value, merged
