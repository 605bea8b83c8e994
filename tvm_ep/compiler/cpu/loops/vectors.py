"""The schedule that suits every loop nest: vectors along its last axis."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Kernel, Offer
from tvm_ep.compiler.cpu.loops.schedule import LoopSchedule
from tvm_ep.compiler.ir.axes import (
    NEARLY_DENSE,
    is_dense_along,
    is_nearly_dense_along,
    reads,
)
from tvm_ep.compiler.ir.expr import Expr, Guarded, Read, below, reductions
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import (
    Axis,
    bounds,
    product,
    stride,
    typical,
)
from tvm_ep.compiler.ir.term import find, substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_FEW_ROWS = 8
_MANY_ROWS = 64
_TINY_ROW = 4
_LONG_ROW = 1024
_SHORT_REDUCTION = 8
_SHORTEST_COPY = 128  # elements, that are worth a call


@dataclass(frozen=True)
class Vectors(LoopSchedule):
    """Vectors run along the last axis, or along the reductions if only those are dense."""

    strategy = "vectors"

    def emit(self, code: CodeWriter, loops: Loops) -> None:
        both, axes = (loops.store, loops.value), list(loops.axes)
        if not axes:
            code.store(*both)
            return
        width = self._width(code, loops.value, axes[-1])
        outer, last = (axes[:-1], axes[-1]) if width > 1 else (axes, Axis(1))
        # A reduction is computed once, outside the loops that it does not depend on.
        depths = [sum(axis in each.axes for axis in outer) for each in _outermost(both[1], axes)]
        shared = outer[: max(1, min(depths, default=len(outer)))]
        few_rows = len(outer) == 1 and bounds(outer[0].extent)[0] < _FEW_ROWS
        split = not outer or (few_rows and not depths and bounds(last.extent)[1] > _LONG_ROW)
        with contextlib.ExitStack() as nest:
            nest.enter_context(code.when(below(0, product(axis.extent for axis in axes))))
            if not split:
                extents = [axis.extent for axis in shared]
                index, start, count = nest.enter_context(
                    code.shared(extents[:-1], extents[-1], split_runs=True)
                )
                position = nest.enter_context(code.loop(count, start))
                both = substitute(both, dict(zip(shared, (*index, position), strict=True)))
            for axis in outer[0 if split else len(shared) :]:
                code.hoist(both[1])
                both = substitute(both, {axis: nest.enter_context(code.loop(axis.extent))})
            code.hoist(both[1])
            if _is_narrow_copy(both, last):
                start, count = code.share(last.extent) if split else (0, last.extent)
                code.copy(*substitute(both, {last: start}), count)
                return
            for position in code.vectors(last.extent, width, split):
                code.store(*substitute(both, {last: position}))

    def _width(self, code: CodeWriter, value: Expr, last: Axis) -> int:
        """The lanes of the vectors along the last axis. 1 leaves the lanes to the reductions."""
        inner = [each for each in reductions(value) if last in each.axes]
        if not inner:
            return code.width_for(value, last.extent)
        long_axes = [a for r in inner for a in r.over if typical(a.extent) >= _SHORT_REDUCTION]
        if is_dense_along(tuple(inner), last):
            is_thin = bounds(last.extent)[1] <= NEARLY_DENSE
            is_nearly_dense = any(is_nearly_dense_along(tuple(inner), axis) for axis in long_axes)
            return 1 if is_thin and is_nearly_dense else code.wide
        return 1 if any(is_dense_along(tuple(inner), axis) for axis in long_axes) else code.lanes


def _is_narrow_copy(both: tuple[Expr, Expr], last: Axis) -> bool:
    """Whether it copies long runs of elements that would fill only a part of each vector."""
    is_dense = all(isinstance(each, Read) and stride(each.offset, last) == 1 for each in both)
    is_narrow = np.dtype(both[0].dtype).itemsize < 4
    return is_dense and is_narrow and bounds(last.extent)[1] >= _SHORTEST_COPY


@dataclass(frozen=True)
class ShortRows(Vectors):
    """A vector holds several short rows, such as a pixel's colours, and reads are shuffled."""

    strategy = "short rows"
    row_length: int

    @staticmethod
    def offer(loops: Loops) -> Offer[Kernel] | None:
        both = loops.store, loops.value
        has_guards = bool(find(Guarded, both))
        if len(loops.axes) < 2 or has_guards or reductions(both):
            return None
        *outer, row, column = loops.axes
        if not (isinstance(length := column.extent, int) and 1 < length <= _TINY_ROW):
            return None
        is_regular = not any(reads(read.offset) for read in reads(both))
        strides = [stride(Read.of(loops.store).offset, axis) for axis in (row, column)]
        if not (is_regular and strides == [length, 1] and bounds(row.extent)[1] >= _MANY_ROWS):
            return None
        flat = Axis(row.extent * length)
        store, value = substitute(both, {row: flat // length, column: flat % length})
        return ShortRows(length).offered_for(Loops(store, value, (*outer, flat)))

    def _width(self, code: CodeWriter, value: Expr, last: Axis) -> int:
        return math.lcm(self.row_length, code.lanes)


def _outermost(value: Expr, axes: list[Axis]) -> list[Expr]:
    """The reductions that can be computed outside the innermost loop."""
    return [each for each in reductions(value) if each.axes <= set(axes[:-1])]
