"""Cuts a loop nest where its value changes, as in a concatenation, so no part needs a guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm_ep.compiler.ir.expr import Expr, Guarded, IsNegative, const, operands_of
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, maximum, minimum, product, stride
from tvm_ep.compiler.ir.term import replace_terms, substitute

_LONG_RUN = 1024  # elements in a row; shorter parts are better written in one pass
_LONG_ROW = 256  # for which a guard costs nothing

Box = tuple[tuple[Expr, Expr], list[Axis]]
"""A store and its value, and their axes."""


def boxes(both: tuple[Expr, Expr], axes: Sequence[Axis]) -> Iterator[Box]:
    """Along the innermost axis that has a guard, if the guard would be tested too often."""
    for number in reversed(range(len(axes))):
        if _bound_on(both[1], axes[number]):
            row = product(axis.extent for axis in axes[number + 1 :])
            if bounds(row)[1] < _LONG_ROW and bounds(row * axes[number].extent)[1] >= _LONG_RUN:
                yield from _cut(both, list(axes), number)
                return
            break
    yield both, list(axes)


def _cut(both: tuple[Expr, Expr], axes: list[Axis], number: int) -> Iterator[Box]:
    axis = axes[number]
    if not (found := _bound_on(both[1], axis)):
        yield both, axes
        return
    condition, edge, holds_before = found
    edge = minimum(maximum(edge, 0), axis.extent)
    for start, length, holds in (
        (0, edge, holds_before),
        (edge, axis.extent - edge, not holds_before),
    ):
        if length != 0:
            part, own = Axis(length), replace_terms(both, {condition: const(holds, "bool")})
            own_axes = [part if each is axis else each for each in axes]
            yield from _cut(substitute(own, {axis: start + part}), own_axes, number)


def _bound_on(value: Expr, axis: Axis) -> tuple[Expr, Size, bool] | None:
    """A condition of the value's guard, the index at which it changes, and what it is before."""
    for part in conjuncts(value.condition) if isinstance(value, Guarded) else ():
        if bound := as_bound(part, axis):
            return part, *bound
    return None


def as_bound(condition: Expr, axis: Axis) -> tuple[Size, bool] | None:
    """The index at which it changes, and whether it holds before that, if nothing else matters."""
    if not isinstance(condition, IsNegative) or condition.axes != {axis}:
        return None
    gap = condition.size
    slope = stride(gap, axis)
    return (axis - gap, True) if slope == 1 else (gap + axis + 1, False) if slope == -1 else None


def conjuncts(condition: Expr) -> Iterator[Expr]:
    if both := operands_of(condition, "and"):
        for part in both:
            yield from conjuncts(part)
    else:
        yield condition
