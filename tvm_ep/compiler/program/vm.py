"""The other runner: each entry as a function in the Relax VM's bytecode.

The bytecode is written directly. Relax itself has no loop but recursion, which would exhaust the
stack, and its passes would drop a call that only writes an output.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tvm import relax

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.dump import dump
from tvm_ep.compiler.ir.expr import Expr, Pointer, below, guarded, lift
from tvm_ep.compiler.ir.graph import WHILE
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.program.entry_functions import EntryWriter
from tvm_ep.compiler.program.frame import Argument, Frame, Launch
from tvm_ep.compiler.program.launch import launch, may_repeat, numbers_of
from tvm_ep.runtime.host import memory_file
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.program.program import VM_BUILTINS, CallField

_CALL, _TEST = VM_BUILTINS
_LEADING = 7  # arguments of a call, before its pairs of a parameter (or -1) and a slot
_BOOL_TAG = 2
_TENSORS, _TRUTH = range(2)  # a function's registers


class _BuiltinWriter(EntryWriter):
    """A function in tvm-ffi's convention. It takes the entry's arguments, and then integers."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, 4)
        _, self._packed, count, self.result = self.arguments
        self.count = self.integer(lift(count).astype("int32"))
        self.tensors = self.given(0)

    def given(self, number: Size) -> Size:
        return self.integer(Pointer(self._packed, "int64")[2 * number + 1])  # after its type's tag

    def has_parameter(self, position: Size) -> Expr:
        return Pointer(self._packed, "int64")[2 * position + 1] >= 0

    def resolve(self, position: Size) -> Size:
        value = self.variable(self.data(0)[self.given(position + 1)])
        with self.when(self.has_parameter(position)):
            self.assign(value, value + self.data(self.given(position)).address)
        return self.integer(value)


def emit_builtins(target: Target) -> list[Any]:
    """The image's side of the two calls that the bytecode makes."""
    call = _BuiltinWriter(target)
    table = call.data(0)
    kernel, call_slot, *others = map(call.given, range(1, _LEADING))
    gathered = table + call_slot + CallField.ARGUMENTS
    with call.loop((call.count - _LEADING) // 2) as number:
        call.store(gathered[number], lift(call.resolve(_LEADING + 2 * number)))
    launch(call, table, (kernel, call_slot, *others))

    test = _BuiltinWriter(target)
    flag, result = test.resolve(1), Pointer(test.result, "int64")
    truth = guarded(test.has_parameter(1), Pointer(flag, "bool")[0], below(0, flag))
    test.store(result[0], lift(_BOOL_TAG))
    wanted, is_loop = (below(0, test.given(number)) for number in (3, 4))
    holds = truth.equals(wanted) & (~is_loop | may_repeat(test, test.data(0)))
    test.store(result[1], holds.astype("int64"))
    return [call.finish(_CALL), test.finish(_TEST)]


@forks_held_off()
def compile_bytecode(frames: Mapping[str, Frame]) -> bytes:
    builder = relax.ExecBuilder()
    for symbol, frame in frames.items():
        with builder.function(f"{symbol}_main", num_inputs=1):
            for emit in _instructions(builder, frame.launches, depth=0):
                emit()
            builder.emit_ret(builder.r(_TENSORS))
    executable = builder.get().mod
    text = executable["as_text"]()
    dump("program.relax", text)
    # No byte of it takes less than an eighth of a character to print.
    return memory_file.saved(executable, "bytecode", lambda: 8 * len(text))


def _instructions(builder: Any, steps: Sequence[Launch], depth: int) -> list[Callable[[], None]]:
    """What emits each instruction of steps that share their first `depth` conditions."""

    def call(name: str, *values: int | Argument, result: int | None = None) -> Callable[[], None]:
        numbers = []
        for value in values:
            if isinstance(value, Argument):
                numbers += [-1 if value.parameter is None else value.parameter, value.slot]
            else:
                numbers.append(value)
        arguments = [builder.r(_TENSORS), *map(builder.imm, numbers)]
        return partial(builder.emit_call, name, arguments, result)

    instructions: list[Callable[[], None]] = []
    truth = builder.r(_TRUTH)
    for condition, group in itertools.groupby(steps, lambda step: step.branch[depth : depth + 1]):
        if not condition:
            instructions += (call(_CALL, *numbers_of(step), *step.arguments) for step in group)
            continue
        ((flag, side),) = condition
        inner = _instructions(builder, list(group), depth + 1)
        if side == WHILE:  # back to the test, which is two instructions before the first
            inner.append(partial(builder.emit_goto, -len(inner) - 2))
        test = call(_TEST, flag, int(bool(side)), int(side == WHILE), result=truth)
        instructions += [test, partial(builder.emit_if, truth, len(inner) + 1), *inner]
    return instructions
