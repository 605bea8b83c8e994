"""The graph executor: compiled code that launches an entry's kernels in order."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Pointer, as_index, below, lift
from tvm_ep.compiler.ir.graph import WHILE, Side
from tvm_ep.compiler.program.entry_functions import EntryWriter
from tvm_ep.compiler.program.frame import Argument, Frame, Launch
from tvm_ep.compiler.program.launch import launch, may_repeat, numbers_of
from tvm_ep.runtime.program.program import CallField

_STEPS_IN_A_FUNCTION = 50  # LLVM's time grows faster than a function's length
_GATHER = "tvm_ep_gather"
_ARGUMENTS_IN_A_CALL = 8
_SLOTS = 1 << 32  # an argument travels as one word, with its slot in the lower half


@dataclass(frozen=True)
class _Loop:
    """Calls the function of an iteration while a condition holds."""

    branch: tuple[tuple[Argument, Side], ...]
    condition: Argument
    symbol: str


def emit_main(frame: Frame, symbol: str, target: Target) -> Iterator[Any]:
    return _emit_sequence(frame.launches, f"{symbol}_main", target)


def _emit_sequence(launches: Sequence[Launch], symbol: str, target: Target) -> Iterator[Any]:
    """The function of that name, and those that it calls."""
    items: list[Launch | _Loop] = []
    for loop, steps in itertools.groupby(launches, _outermost_loop):
        if not loop:
            items += steps
            continue
        name = f"{symbol}_loop_{len(items)}"
        inner = [replace(step, branch=step.branch[len(loop) :]) for step in steps]
        yield from _emit_sequence(inner, name, target)
        items.append(_Loop(loop[:-1], loop[-1][0], name))

    whole = EntryWriter(target)
    for first in range(0, len(items), _STEPS_IN_A_FUNCTION):
        part = EntryWriter(target)
        table, some = part.data(0), items[first : first + _STEPS_IN_A_FUNCTION]
        for branch, group in itertools.groupby(some, lambda item: item.branch):
            with contextlib.ExitStack() as conditions:
                for flag, side in branch:
                    truth = _truth_of(part, table, flag)
                    conditions.enter_context(part.when(truth if side else ~truth))
                for item in group:
                    if isinstance(item, _Loop):
                        _emit_loop(part, table, item)
                    else:
                        _emit_step(part, table, item)
        yield part.finish(name := f"{symbol}_from_{first}")
        whole.call_symbol(name, *whole.arguments)
    yield whole.finish(symbol)


def _outermost_loop(step: Launch) -> tuple[tuple[Argument, Side], ...]:
    """A step's conditions up to that of the first loop around it, or none outside all loops."""
    sides = [side for _, side in step.branch]
    return step.branch[: sides.index(WHILE) + 1] if WHILE in sides else ()


def _emit_loop(code: EntryWriter, table: Pointer, loop: _Loop) -> None:
    truth = _truth_of(code, table, loop.condition)
    going = code.variable(truth & may_repeat(code, table))
    with code.repeat(going):
        code.call_symbol(loop.symbol, *code.arguments)
        code.assign(going, truth & may_repeat(code, table))


def emit_gatherer(target: Target) -> Any:
    """Stores the values of some arguments. To call it compiles far sooner than to spell it out."""
    code = EntryWriter(target, 2 + _ARGUMENTS_IN_A_CALL)
    table, (_, address, *words) = code.data(0), code.arguments
    for number, word in enumerate(words):
        with code.when(below(0, word)):
            place, parameter = Pointer(address, "int64")[number], word // _SLOTS - 2
            code.store(place, table[word % _SLOTS])
            with code.when(below(-1, parameter)):
                code.store(place, place + lift(code.data(parameter).address))
    return code.finish(_GATHER)


def _word(argument: Argument) -> int:
    """Never 0, which stands for no argument."""
    return (1 if argument.parameter is None else argument.parameter + 2) * _SLOTS + argument.slot


def _truth_of(code: EntryWriter, table: Pointer, flag: Argument) -> Expr:
    if flag.parameter is None:
        return ~table[flag.slot].equals(0)
    address = code.data(flag.parameter).address + as_index(table[flag.slot])
    return Pointer(code.integer(lift(address)), "bool")[0]


def _emit_step(code: EntryWriter, table: Pointer, step: Launch) -> None:
    gathered = table + step.call_slot + CallField.ARGUMENTS
    words = [*map(_word, step.arguments), *[0] * _ARGUMENTS_IN_A_CALL]
    for first in range(0, len(step.arguments), _ARGUMENTS_IN_A_CALL):
        some = words[first : first + _ARGUMENTS_IN_A_CALL]
        code.call_symbol(_GATHER, code.tensors, (gathered + first).address, *some)
    launch(code, table, numbers_of(step))
