"""Reductions down the columns of wide rows. They go row by row, so that memory is read in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Offer
from tvm_ep.compiler.cpu.loops.schedule import LoopSchedule
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.axes import by_falling_stride, is_dense_along, merge_axes
from tvm_ep.compiler.ir.expr import Expr, Guarded, Reduction, apply, identity_of, node, reductions
from tvm_ep.compiler.ir.loops import Loops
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
_FEWEST_VECTORS = 8  # in a row; the totals of fewer stay in registers
_ROWS_AT_ONCE = 8  # about as many streams as the hardware follows
_MOST_PARTS = 512  # of a sum; with more it would drift
_MOST_COLUMNS = 8192  # at once, so that their totals stay in the cache


@dataclass(frozen=True)
class DownColumns(LoopSchedule):
    strategy = "column reductions"

    @staticmethod
    def offer(loops: Loops) -> Offer[Kernel] | None:
        """For a value whose reductions are all long, and run down the columns."""
        found, column = reductions(loops.value), loops.axes[-1]

        def suits(each: Reduction) -> bool:
            is_long = bounds(product(axis.extent for axis in each.over))[1] >= _FEWEST_ROWS
            is_down = is_dense_along(each.body, column) and not reductions(each.body)
            return is_long and is_down and len(_merged(each)[1]) == 1

        is_wide = bounds(column.extent)[1] > _FEWEST_VECTORS * current_target().lanes()
        if found and is_wide and all(map(suits, found)) and not find(Guarded, loops.value):
            return DownColumns().offered_for(loops)
        return None

    def emit(self, code: CodeWriter, loops: Loops) -> None:
        store, value = loops.store, loops.value
        *outer, column = loops.axes
        extents = [axis.extent for axis in outer]
        enough = ceildiv(code.tasks, maximum(product(extents), 1))
        runs = maximum(ceildiv(column.extent, _MOST_COLUMNS), enough)
        length = code.index(maximum(round_up(ceildiv(column.extent, runs), code.wide), code.wide))
        totals = {each: code.scratch(each.dtype, _MOST_COLUMNS) for each in reductions(value)}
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
                    down = Axis(height if is_even else minimum(row.extent - part * height, height))
                    for j in code.vectors(columns, code.wide):
                        term = substitute(body, at | {row: part * height + down, column: first + j})
                        partial = node(Reduction, each.dtype, kind, term, (down,))
                        code.store(total[j], apply(kind, total[j], partial))
            for j in code.vectors(columns):
                result = replace_terms(value, {each: total[j] for each, total in totals.items()})
                code.store(*substitute((store, result), at | {column: first + j}))


def _merged(reduction: Reduction) -> tuple[Expr, list[Axis]]:
    return merge_axes(reduction.body, by_falling_stride(reduction.body, reduction.over))


def _rows_at_once(rows: Size) -> Size:
    return minimum(maximum(ceildiv(rows, _MOST_PARTS), _ROWS_AT_ONCE), _MOST_PARTS)
