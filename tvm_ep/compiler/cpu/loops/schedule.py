"""What the schedules of a loop nest have in common."""

from dataclasses import dataclass

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.ir.expr import Expr, reductions
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Size, product, total
from tvm_ep.compiler.ir.term import find

_COST_OF_A_PASS = 8  # of an element's trip through memory, in multiply-adds
_MOST_COUNTED_TERMS = 32


@dataclass(frozen=True)
class LoopSchedule(Schedule[Loops]):
    def work(self, loops: Loops) -> Size:
        passes = [loops.axes] + [
            (*(axis for axis in loops.axes if axis in each.axes), *each.over)
            for each in reductions(loops.value)
        ]
        elements = total(product(axis.extent for axis in axes) for axes in passes)
        terms = min(len(find(Expr, loops.value)), _MOST_COUNTED_TERMS)
        return elements * (_COST_OF_A_PASS + terms) if loops.axes else 0
