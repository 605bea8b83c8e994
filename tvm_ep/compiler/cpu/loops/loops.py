"""The kernels of plain loop nests, vectorised along a dense axis."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Kernel
from tvm_ep.compiler.cpu.loops.boxes import boxes
from tvm_ep.compiler.cpu.loops.columns import column_reductions, emit_by_rows
from tvm_ep.compiler.cpu.loops.sliding import SlidingWindow
from tvm_ep.compiler.cpu.loops.transposing import axis_to_read_along, emit_transposed
from tvm_ep.compiler.ir.axes import (
    NEARLY_DENSE,
    is_dense_along,
    is_nearly_dense_along,
    merge_axes,
    reads,
    split_axes,
)
from tvm_ep.compiler.ir.expr import Expr, Guarded, Read, below, lift, reduce, reductions, where
from tvm_ep.compiler.ir.loops import Check, Loops, Update
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    bounds,
    product,
    stride,
    total,
    typical,
)
from tvm_ep.compiler.ir.term import find, substitute
from tvm_ep.runtime.program.program import Slot

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_PASS = 8  # of an element's trip through memory, in multiply-adds
_FEW_ROWS = 8
_MANY_ROWS = 64
_TINY_ROW = 4
_LONG_ROW = 1024
_SHORT_REDUCTION = 8
_SHORTEST_COPY = 128  # elements, that are worth a call


@dataclass(frozen=True)
class VectorLoops(Loops, Kernel):
    @property
    def work(self) -> Size:
        terms = len(find(Expr, self.value))
        passes = [self.axes] + [
            (*(axis for axis in self.axes if axis in each.axes), *each.over)
            for each in reductions(self.value)
        ]
        steps = total(product(axis.extent for axis in axes) for axes in passes)
        return steps * (_COST_OF_A_PASS + min(terms, 32)) if self.axes else 0

    def emit(self, code: CodeWriter) -> None:
        for box in boxes((self.store, self.value), self.axes):
            self._emit_box(code, *merge_axes(*split_axes(*box)))

    def _emit_box(self, code: CodeWriter, both: tuple[Expr, Expr], axes: list[Axis]) -> None:
        if not axes:
            code.store(*both)
            return
        joined = _with_last_axes_joined(both, axes)
        if not joined and (across := axis_to_read_along(both[1], axes)):
            emit_transposed(code, *both, axes, across)
            return
        if down_columns := column_reductions(code, both[1], axes[-1]):
            emit_by_rows(code, *both, axes, down_columns)
            return
        if window := SlidingWindow.find(both[1], axes[-1]):
            window.emit(code, *both, axes)
            return
        if joined:
            width = math.lcm(typical(axes[-1].extent), code.lanes)
            both, axes = joined
        else:
            width = self._width(code, both[1], axes[-1])
        outer, last = (axes[:-1], axes[-1]) if width > 1 else (axes, Axis(1))
        # A reduction is computed once, outside the loops that it does not depend on.
        depths = [sum(axis in each.axes for axis in outer) for each in _outermost(both[1], axes)]
        shared = outer[: max(1, min(depths, default=len(outer)))]
        few_rows = len(outer) == 1 and bounds(outer[0].extent)[0] < _FEW_ROWS
        split = not outer or (few_rows and not depths and bounds(last.extent)[1] > _LONG_ROW)
        with contextlib.ExitStack() as loops:
            loops.enter_context(code.when(below(0, product(axis.extent for axis in axes))))
            if not split:
                extents = [axis.extent for axis in shared]
                index, start, count = loops.enter_context(
                    code.shared(extents[:-1], extents[-1], split_runs=True)
                )
                position = loops.enter_context(code.loop(count, start))
                both = substitute(both, dict(zip(shared, (*index, position), strict=True)))
            for axis in outer[0 if split else len(shared) :]:
                code.hoist(both[1])
                both = substitute(both, {axis: loops.enter_context(code.loop(axis.extent))})
            code.hoist(both[1])
            if _is_narrow_copy(both, last):
                start, count = code.share(last.extent) if split else (0, last.extent)
                code.copy(*substitute(both, {last: start}), count)
                return
            for position in code.vectors(last.extent, width, split):
                code.store(*substitute(both, {last: position}))

    @staticmethod
    def _width(code: CodeWriter, value: Expr, last: Axis) -> int:
        """Of the vectors along the last axis. 1 leaves the lanes to the reductions."""
        inner = [each for each in reductions(value) if last in each.axes]
        if not inner:
            return code.width_for(value, last.extent)
        long_axes = [a for r in inner for a in r.over if typical(a.extent) >= _SHORT_REDUCTION]
        if is_dense_along(tuple(inner), last):
            is_narrow = bounds(last.extent)[1] <= NEARLY_DENSE
            is_nearly_dense = any(is_nearly_dense_along(tuple(inner), axis) for axis in long_axes)
            return 1 if is_narrow and is_nearly_dense else code.wide
        return 1 if any(is_dense_along(tuple(inner), axis) for axis in long_axes) else code.lanes


def _is_narrow_copy(both: tuple[Expr, Expr], last: Axis) -> bool:
    """Of elements that would fill only a part of each vector."""
    is_dense = all(isinstance(each, Read) and stride(each.offset, last) == 1 for each in both)
    is_narrow = np.dtype(both[0].dtype).itemsize < 4
    return is_dense and is_narrow and bounds(last.extent)[1] >= _SHORTEST_COPY


def _with_last_axes_joined(
    both: tuple[Expr, Expr], axes: list[Axis]
) -> tuple[tuple[Expr, Expr], list[Axis]] | None:
    """So that a vector holds several short rows, such as a pixel's colours. Reads are shuffled."""
    if (
        len(axes) < 2
        or not isinstance(length := axes[-1].extent, int)
        or not 1 < length <= _TINY_ROW
    ):
        return None
    *outer, row, column = axes
    is_plain = not reductions(both) and not find(Guarded, both)
    is_regular = not any(reads(read.offset) for read in reads(both))
    is_dense = [stride(Read.of(both[0]).offset, axis) for axis in (row, column)] == [length, 1]
    if not (is_plain and is_regular and is_dense and bounds(row.extent)[1] >= _MANY_ROWS):
        return None
    flat = Axis(row.extent * length)
    return substitute(both, {row: flat // length, column: flat % length}), [*outer, flat]


def _outermost(value: Expr, axes: list[Axis]) -> list[Expr]:
    """The reductions that can be computed outside the innermost loop."""
    return [each for each in reductions(value) if each.axes <= set(axes[:-1])]


@dataclass(frozen=True)
class SerialUpdate(Update, Kernel):
    def emit(self, code: CodeWriter) -> None:
        last = self.axes[-1] if self.axes else Axis(1)
        is_dense = last is not self.carried and stride(Read.of(self.store).offset, last) == 1
        with contextlib.ExitStack() as loops:
            index = {axis: loops.enter_context(code.loop(axis.extent)) for axis in self.axes[:-1]}
            for position in code.vectors(last.extent, code.lanes if is_dense else 1):
                code.store(*substitute((self.store, self.value), index | {last: position}))


@dataclass(frozen=True)
class SerialCheck(Check, Kernel):
    def emit(self, code: CodeWriter) -> None:
        status = Read.of(self.store).pointer

        def is_bad(*index: Size) -> Expr:
            bad = substitute(self.bad, dict(zip(self.axes, index, strict=True)))
            return where(bad, lift(1, "int32"), 0)

        any_bad = reduce("max", [axis.extent for axis in self.axes], is_bad) > 0
        with code.when(any_bad), contextlib.ExitStack() as loops:
            index = {axis: loops.enter_context(code.loop(axis.extent)) for axis in self.axes}
            with code.when(status[Slot.FAULT].equals(0) & substitute(self.bad, index)):
                code.store(status[Slot.FAULT], lift(self.fault))
                code.store(status[Slot.FAULT_VALUE], substitute(self.value, index))
