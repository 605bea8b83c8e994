"""Reductions down the columns of wide rows. They go row by row, so that memory is read in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.axes import by_falling_stride, is_dense_along, merge_axes
from tvm_ep.compiler.ir.expr import Expr, Guarded, Reduction, apply, identity_of, node, reductions
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    bounds,
    ceildiv,
    maximum,
    minimum,
    product,
    round_up,
)
from tvm_ep.compiler.ir.term import find, replace_terms, substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_FEWEST_ROWS = 32
_ROWS_AT_ONCE = 8  # about as many streams as the hardware follows
_MOST_PARTS = 512  # of a sum; with more it would drift
_MOST_COLUMNS = 8192  # at once, so that their totals stay in the cache


def column_reductions(code: CodeWriter, value: Expr, column: Axis) -> list[Reduction]:
    """All the value's reductions, if each is long and runs down the columns. Otherwise none."""
    found = reductions(value)

    def suits(each: Reduction) -> bool:
        is_long = bounds(product(axis.extent for axis in each.over))[1] >= _FEWEST_ROWS
        is_down = is_dense_along(each.body, column) and not reductions(each.body)
        return is_long and is_down and len(_merged(each)[1]) == 1

    if not found or bounds(column.extent)[1] <= 2 * code.wide or not all(map(suits, found)):
        return []
    return [] if find(Guarded, value) else found


def _merged(reduction: Reduction) -> tuple[Expr, list[Axis]]:
    return merge_axes(reduction.body, by_falling_stride(reduction.body, reduction.over))


def emit_by_rows(
    code: CodeWriter, store: Expr, value: Expr, axes: Sequence[Axis], found: Sequence[Reduction]
) -> None:
    *outer, column = axes
    extents = [axis.extent for axis in outer]
    enough = ceildiv(code.tasks, maximum(product(extents), 1))
    runs = maximum(ceildiv(column.extent, _MOST_COLUMNS), enough)
    length = code.index(maximum(round_up(ceildiv(column.extent, runs), code.wide), code.wide))
    totals = {each: code.scratch(each.dtype, _MOST_COLUMNS) for each in found}
    with (
        code.shared(extents, ceildiv(column.extent, length)) as (index, start, count),
        code.loop(count, start) as run,
    ):
        first = run * length
        columns = code.index(minimum(column.extent - first, length))
        at = dict(zip(outer, index, strict=True))
        for each, total in totals.items():
            kind, (body, (row,)) = each.kind, _merged(each)
            for j in code.vectors(round_up(columns, code.lanes)):
                code.store(total[j], identity_of(kind, each.dtype))
            height = _rows_at_once(row.extent)
            with code.loop(ceildiv(row.extent, height)) as part:
                is_even = row.extent % height == 0
                step = Axis(height if is_even else minimum(row.extent - part * height, height))
                for j in code.vectors(columns, code.wide):
                    term = substitute(body, at | {row: part * height + step, column: first + j})
                    partial = node(Reduction, each.dtype, kind, term, (step,))
                    code.store(total[j], apply(kind, total[j], partial))
        for j in code.vectors(columns):
            result = replace_terms(value, {each: total[j] for each, total in totals.items()})
            code.store(*substitute((store, result), at | {column: first + j}))


def _rows_at_once(rows: Size) -> Size:
    return minimum(maximum(ceildiv(rows, _MOST_PARTS), _ROWS_AT_ONCE), _MOST_PARTS)
