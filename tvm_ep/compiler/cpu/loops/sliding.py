"""Reductions over a window that slides along the vectors, as in a pool of planes.

Each line is first reduced over the window's other axes, into padded scratch. The taps along the
line then need no mask, and overlapping windows share that first part of their work.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Offer
from tvm_ep.compiler.cpu.loops.boxes import as_bound, conjuncts
from tvm_ep.compiler.cpu.loops.schedule import LoopSchedule
from tvm_ep.compiler.ir.axes import reads
from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    Guarded,
    Reduction,
    apply,
    guarded,
    identity_of,
    node,
    reductions,
)
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, maximum, minimum, round_up, stride
from tvm_ep.compiler.ir.term import replace_terms, substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_MOST_TAPS = 16  # along the line, where they are unrolled
_LINES_AT_ONCE = 8  # a load that straddles two stores just made would wait for them


@dataclass(frozen=True)
class SlidingWindow(LoopSchedule):
    strategy = "sliding window"
    reduction: Reduction
    taps: int
    spacing: int  # from one output's window to the next
    column: Axis  # of the padded line
    first: Size  # of the columns that are not padding
    end: Size
    element: Expr  # the reduction of a column

    @staticmethod
    def offer(loops: Loops) -> Offer[Kernel] | None:
        """For a value whose one reduction is such a window, and has padding."""
        found, output = reductions(loops.value), loops.axes[-1]
        if len(found) != 1:
            return None
        kind, body, (*others, tap) = found[0].kind, found[0].body, found[0].over
        identity = identity_of(kind, body.dtype)
        if not isinstance(body, Guarded) or body.otherwise is not identity or len(reads(body)) != 1:
            return None
        offset, taps = reads(body)[0].offset, tap.extent
        spacing = stride(offset, output)
        if stride(offset, tap) != 1 or not (isinstance(spacing, int) and isinstance(taps, int)):
            return None
        if not 0 < spacing <= taps <= _MOST_TAPS:
            return None
        column = Axis(maximum((output.extent - 1) * spacing + taps, 0))
        parts = substitute((body.condition, body.then), {output: 0, tap: column})
        if substitute(parts, {column: output * spacing + tap}) != (body.condition, body.then):
            return None
        first, end, is_inside = _split_bounds(parts[0], column)
        element = guarded(is_inside, parts[1], identity)
        for other in others:
            element = _unrolled(kind, element, other)
        return SlidingWindow(found[0], taps, spacing, column, first, end, element).offered_for(
            loops
        )

    def emit(self, code: CodeWriter, loops: Loops) -> None:
        store, value, axes = loops.store, loops.value, loops.axes
        *outer, line, output = axes if len(axes) > 1 else (Axis(1), *axes)
        kind, dtype = self.reduction.kind, self.reduction.dtype
        pitch = round_up(self.column.extent, 2 * code.lanes) + code.lanes  # to share no cache set
        staged = code.scratch(dtype, minimum(line.extent, _LINES_AT_ONCE) * pitch)
        for j in code.vectors(minimum(line.extent, _LINES_AT_ONCE) * pitch):
            code.store(staged[j], identity_of(kind, dtype))
        first, length = code.index(self.first), code.index(maximum(self.end - self.first, 0))
        lane = code.lane(self.column.extent, code.lanes)
        with (
            code.shared([axis.extent for axis in outer], line.extent) as (index, start, count),
            code.loop(ceildiv(count, _LINES_AT_ONCE)) as part,
        ):
            at, top = dict(zip(outer, index, strict=True)), start + part * _LINES_AT_ONCE
            lines = code.index(minimum(start + count - top, _LINES_AT_ONCE))
            with code.loop(lines) as i:
                for j in code.masked_vectors(length, lane):
                    here = at | {line: top + i, self.column: first + j}
                    code.store(staged[i * pitch + first + j], substitute(self.element, here))
            with code.loop(lines) as i:
                for j in code.masked_vectors(output.extent, code.lane(output.extent, code.lanes)):
                    tap = Axis(self.taps)
                    element = staged[i * pitch + j * self.spacing + tap]
                    result = replace_terms(value, {self.reduction: _unrolled(kind, element, tap)})
                    code.store(*substitute((store, result), at | {line: top + i, output: j}))


def _unrolled(kind: str, element: Expr, tap: Axis) -> Expr:
    if not isinstance(tap.extent, int) or not 0 < tap.extent <= _MOST_TAPS or reductions(element):
        return node(Reduction, element.dtype, kind, element, (tap,))
    terms = (substitute(element, {tap: number}) for number in range(tap.extent))
    return functools.reduce(functools.partial(apply, kind), terms)


def _split_bounds(condition: Expr, column: Axis) -> tuple[Size, Size, Expr]:
    """The range of columns that it allows in every line, and the rest of it."""
    first: Size = 0
    end, rest = column.extent, TRUE
    for part in conjuncts(condition):
        if not (bound := as_bound(part, column)):
            rest &= part
        elif bound[1]:
            end = minimum(end, bound[0])
        else:
            first = maximum(first, bound[0])
    return first, end, rest
