"""Cuts a loop nest where its value changes, as in a concatenation, so no part needs a guard."""

from __future__ import annotations

from collections.abc import Iterator

from tvm_ep.compiler.ir.expr import Expr, Guarded, IsNegative, const, operands_of
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, maximum, minimum, product, stride
from tvm_ep.compiler.ir.term import replace_terms, substitute

_LONG_RUN = 1024  # elements in a row; shorter parts are better written in one pass
_LONG_ROW = 256  # for which a guard costs nothing


def cut_into_boxes(loops: Loops) -> list[Loops]:
    """Cuts along the innermost axis that has a guard, unless that guard costs little."""
    axes = loops.axes
    for number in reversed(range(len(axes))):
        if _bound_on(loops.value, axes[number]):
            row = product(axis.extent for axis in axes[number + 1 :])
            if bounds(row)[1] < _LONG_ROW and bounds(row * axes[number].extent)[1] >= _LONG_RUN:
                return list(_cut(loops, number))
            break
    return []


def _cut(loops: Loops, number: int) -> Iterator[Loops]:
    axis = loops.axes[number]
    if not (found := _bound_on(loops.value, axis)):
        yield loops
        return
    condition, edge, holds_before = found
    edge = minimum(maximum(edge, 0), axis.extent)
    for start, length, holds in (
        (0, edge, holds_before),
        (edge, axis.extent - edge, not holds_before),
    ):
        if length != 0:
            own = replace_terms((loops.store, loops.value), {condition: const(holds, "bool")})
            part = Axis(length)
            own_axes = tuple(part if each is axis else each for each in loops.axes)
            yield from _cut(Loops(*substitute(own, {axis: start + part}), own_axes), number)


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
