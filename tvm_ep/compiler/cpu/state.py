"""The copies that keep a state: of its old value, unless it is in place, and of a cache's rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Schedule
from tvm_ep.compiler.ir.expr import Load, address_of, lift
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum, product
from tvm_ep.compiler.ir.state import CarryOver, StoreRows
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_COPY = 24  # in multiply-adds: a state has left the cache since the last run


@dataclass(frozen=True)
class CopyUnlessInPlace(Schedule[CarryOver]):
    strategy = "copy unless in place"
    copy: Kernel

    def work(self, carry: CarryOver) -> Size:
        """A state that keeps its size is likely in place, and then not worth waking a thread."""
        grows = minimum(maximum(carry.result.size - Load.of(carry.original).tensor.size, 0), 1)
        return carry.result.size * grows * _COST_OF_A_COPY

    def emit(self, code: CodeWriter, carry: CarryOver) -> None:
        gap = address_of(carry.store) - address_of(carry.original)
        corners = (dict.fromkeys(carry.axes, 0), {axis: axis.extent - 1 for axis in carry.axes})
        first, last = (lift(substitute(gap, corner)).equals(0) for corner in corners)
        with code.when(~(first & last)):
            self.copy.emit(code)


@dataclass(frozen=True)
class RowCopy(Schedule[StoreRows]):
    strategy = "rows in turn"

    def work(self, rows: StoreRows) -> Size:
        return product(axis.extent for axis in rows.nest) * _COST_OF_A_COPY

    def emit(self, code: CodeWriter, rows: StoreRows) -> None:
        start, heads = code.share(rows.head.extent)
        with code.loop(heads, start) as head:
            count = code.index(substitute(rows.count, {rows.head: head}))
            with code.loop(count) as row:
                for j in code.vectors(rows.feature.extent):
                    at = {rows.head: head, rows.row: row, rows.feature: j}
                    code.store(*substitute((rows.store, rows.value), at))
