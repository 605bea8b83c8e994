"""The copy with which a state starts, unless it is updated in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.loops import VectorLoops
from tvm_ep.compiler.ir.expr import address_of, lift
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum
from tvm_ep.compiler.ir.state import CarryOver
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class CopyUnlessInPlace(CarryOver, VectorLoops):
    @property
    def work(self) -> Size:
        """A state that keeps its size is likely in place, and then not worth waking a thread."""
        growth: Size = self.store.args[0].size - self.original.args[0].size
        return super().work * minimum(maximum(growth, 0), 1)

    def emit(self, code: CodeWriter) -> None:
        gap = address_of(self.store) - address_of(self.original)
        corners = (dict.fromkeys(self.axes, 0), {axis: axis.extent - 1 for axis in self.axes})
        first, last = (lift(substitute(gap, corner)).equals(0) for corner in corners)
        with code.when(~(first & last)):
            super().emit(code)
