"""Chooses the strategy of a loop nest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Knobs, Offer, describe
from tvm_ep.compiler.cpu.loops.boxes import cut_into_boxes
from tvm_ep.compiler.cpu.loops.columns import DownColumns
from tvm_ep.compiler.cpu.loops.schedule import LoopSchedule
from tvm_ep.compiler.cpu.loops.sliding import SlidingWindow
from tvm_ep.compiler.cpu.loops.transposing import BySquares
from tvm_ep.compiler.cpu.loops.vectors import ShortRows, Vectors
from tvm_ep.compiler.ir.axes import merge_axes, split_axes
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import current
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import product
from tvm_ep.compiler.ir.term import find

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_RULES = ShortRows.offer, BySquares.offer, DownColumns.offer, SlidingWindow.offer


@dataclass(frozen=True)
class InBoxes(LoopSchedule):
    strategy = "boxes"
    boxes: tuple[Kernel, ...]

    def emit(self, code: CodeWriter, loops: Loops) -> None:
        for box in self.boxes:
            box.emit(code)


def kernel_for(loops: Loops) -> Kernel:
    offers = list(_offers(loops))
    if len(offers) == 1 or current().workload:  # A step that serves a product goes by its record.
        return offers[0].carry_out()
    *outer, last = loops.axes
    rows, terms = product(axis.extent for axis in outer), len(find(Expr, loops.value))
    workload = describe("loops", loops.value.dtype, rows=rows, columns=last, terms=terms)
    return Knobs.of(workload).choose(offers)


def untuned_kernel_for(loops: Loops) -> Kernel:
    """For a nest that is a part of another kernel."""
    return next(_offers(loops)).carry_out()


def _offers(loops: Loops, is_a_box: bool = False) -> Iterator[Offer[Kernel]]:
    if not is_a_box and (boxes := cut_into_boxes(loops)):
        kernels = (next(_offers(box, is_a_box=True)).carry_out() for box in boxes)
        yield InBoxes(tuple(kernels)).offered_for(loops)
    (store, value), axes = merge_axes(*split_axes((loops.store, loops.value), loops.axes))
    merged = Loops(store, value, tuple(axes))
    if axes:
        yield from filter(None, (rule(merged) for rule in _RULES))
    yield Vectors().offered_for(merged)
