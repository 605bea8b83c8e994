"""The loop nests that one task runs in order: scatters, running sums and checks."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.ir.expr import Expr, Read, lift, reduce, where
from tvm_ep.compiler.ir.loops import Check, Update
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    stride,
)
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.runtime.program.program import Slot

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class SerialUpdate(Schedule[Update]):
    strategy = "in order"

    def emit(self, code: CodeWriter, update: Update) -> None:
        last = update.axes[-1] if update.axes else Axis(1)
        is_dense = last is not update.carried and stride(Read.of(update.store).offset, last) == 1
        with contextlib.ExitStack() as loops:
            index = {axis: loops.enter_context(code.loop(axis.extent)) for axis in update.axes[:-1]}
            if is_dense:  # LLVM cannot tell that the stores leave the indices as they are.
                code.hoist(lift(substitute(Read.of(update.store).offset, index)))
            for position in code.vectors(last.extent, code.lanes if is_dense else 1):
                code.store(*substitute((update.store, update.value), index | {last: position}))


@dataclass(frozen=True)
class SerialCheck(Schedule[Check]):
    strategy = "check"

    def emit(self, code: CodeWriter, check: Check) -> None:
        status = Read.of(check.store).pointer

        def is_bad(*index: Size) -> Expr:
            bad = substitute(check.bad, dict(zip(check.axes, index, strict=True)))
            return where(bad, lift(1, "int32"), 0)

        any_bad = reduce("max", [axis.extent for axis in check.axes], is_bad) > 0
        with code.when(any_bad), contextlib.ExitStack() as loops:
            index = {axis: loops.enter_context(code.loop(axis.extent)) for axis in check.axes}
            with code.when(status[Slot.FAULT].equals(0) & substitute(check.bad, index)):
                code.store(status[Slot.FAULT], lift(check.fault))
                code.store(status[Slot.FAULT_VALUE], substitute(check.value, index))
