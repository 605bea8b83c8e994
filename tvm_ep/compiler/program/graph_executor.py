"""The graph executor: compiled code that launches an entry's kernels in order."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Pointer, as_index, lift
from tvm_ep.compiler.program.entry_functions import EntryWriter
from tvm_ep.compiler.program.frame import Argument, Frame, Launch
from tvm_ep.compiler.program.launch import launch

_STEPS_IN_A_FUNCTION = 50  # LLVM's time grows faster than a function's length


def emit_main(frame: Frame, symbol: str, target: Target) -> Iterator[Any]:
    main = EntryWriter(target)
    for first in range(0, len(frame.launches), _STEPS_IN_A_FUNCTION):
        part = EntryWriter(target)
        table = part.data(0)
        for step in frame.launches[first : first + _STEPS_IN_A_FUNCTION]:
            _emit_step(part, table, step, table + frame.arguments_slot)
        yield part.finish(name := f"{symbol}_from_{first}")
        main.call_symbol(name, *main.arguments)
    yield main.finish(f"{symbol}_main")


def _emit_step(code: EntryWriter, table: Pointer, step: Launch, gathered: Pointer) -> None:
    def value(argument: Argument) -> Expr:
        if argument.parameter is None:
            return table[argument.slot]
        return lift(code.data(argument.parameter).address + as_index(table[argument.slot]))

    with contextlib.ExitStack() as branches:
        for flag, side in step.branch:
            truth = Pointer(code.integer(value(flag)), "bool")[0]
            branches.enter_context(code.when(truth if side else ~truth))
        for number, argument in enumerate(step.arguments):
            code.store(gathered[number], value(argument))
        tasks = code.integer(table[step.tasks_slot])
        launch(code, step.kernel, gathered, tasks, table + step.profile_slot)
