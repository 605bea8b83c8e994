"""The copies that keep a state: of its old value, unless it is in place, and of a cache's rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel
from tvm_ep.compiler.cpu.loops.loops import VectorLoops
from tvm_ep.compiler.ir.expr import Load, address_of, lift
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum, product
from tvm_ep.compiler.ir.state import CarryOver, StoreRows
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_COPY = 24  # in multiply-adds: a state has left the cache since the last run


@dataclass(frozen=True)
class CopyUnlessInPlace(CarryOver, VectorLoops):
    @property
    def work(self) -> Size:
        """A state that keeps its size is likely in place, and then not worth waking a thread."""
        grows = minimum(maximum(self.result.size - Load.of(self.original).tensor.size, 0), 1)
        return self.result.size * grows * _COST_OF_A_COPY

    def emit(self, code: CodeWriter) -> None:
        gap = address_of(self.store) - address_of(self.original)
        corners = (dict.fromkeys(self.axes, 0), {axis: axis.extent - 1 for axis in self.axes})
        first, last = (lift(substitute(gap, corner)).equals(0) for corner in corners)
        with code.when(~(first & last)):
            super().emit(code)


@dataclass(frozen=True)
class RowCopy(StoreRows, Kernel):
    @property
    def work(self) -> Size:
        return product(axis.extent for axis in self.nest) * _COST_OF_A_COPY

    def emit(self, code: CodeWriter) -> None:
        start, heads = code.share(self.head.extent)
        with code.loop(heads, start) as head:
            count = code.index(substitute(self.count, {self.head: head}))
            with code.loop(count) as row:
                for j in code.vectors(self.feature.extent):
                    at = {self.head: head, self.row: row, self.feature: j}
                    code.store(*substitute((self.store, self.value), at))
