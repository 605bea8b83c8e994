"""The other runner: each entry as a Relax function, compiled to the Relax VM's bytecode.

Calls are impure and write to their arguments. No Relax pass runs, since the memory is already
planned, and dead-code elimination would drop a call that only writes an output.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.dump import dump
from tvm_ep.compiler.ir.expr import Expr, Pointer, below, guarded, lift
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.program.entry_functions import EntryWriter
from tvm_ep.compiler.program.frame import Argument, Frame, Launch
from tvm_ep.compiler.program.launch import launch, numbers_of
from tvm_ep.runtime.host import memory_file
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.program.program import VM_BUILTINS, CallField

_CALL, _TEST = VM_BUILTINS
_LEADING = 7  # arguments of a call, before its pairs of a parameter (or -1) and a slot
_BOOL_TAG = 2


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
    test.store(result[1], truth.astype("int64"))
    return [call.finish(_CALL), test.finish(_TEST)]


@forks_held_off()
def compile_bytecode(frames: Mapping[str, Frame]) -> bytes:
    functions = {f"{symbol}_main": _function(f"{symbol}_main", frames[symbol]) for symbol in frames}
    module = tvm.IRModule(functions)
    dump("program.relax", module)
    builder = relax.ExecBuilder()
    tvm.get_global_func("relax.VMCodeGen")(builder, module)
    executable = builder.get().mod
    # No byte of it takes less than an eighth of a character to print.
    return memory_file.saved(executable, "bytecode", lambda: 8 * len(executable["as_text"]()))


def _function(name: str, frame: Frame) -> relax.Function:
    tensors = relax.Var("tensors", relax.AnyType())

    def operands(*values: int | Argument) -> list[Any]:
        numbers = []
        for value in values:
            if isinstance(value, Argument):
                numbers += [-1 if value.parameter is None else value.parameter, value.slot]
            else:
                numbers.append(value)
        return [tensors, *(tirx.IntImm("int64", number) for number in numbers)]

    def sequence(steps: Sequence[Launch], depth: int) -> relax.SeqExpr:
        bindings: list[relax.VarBinding] = []

        def bind(value: Any) -> relax.Var:
            bindings.append(relax.VarBinding(relax.Var("result", relax.AnyType()), value))
            return bindings[-1].var

        for condition, group in itertools.groupby(steps, lambda s: s.branch[depth : depth + 1]):
            if condition:
                ((flag, side),) = condition
                sides = sequence(list(group), depth + 1), sequence([], depth + 1)
                truth = bind(relax.Call(relax.ExternFunc(_TEST), operands(flag)))
                bind(relax.If(truth, *(sides if side else sides[::-1])))
                continue
            for step in group:
                arguments = operands(*numbers_of(step), *step.arguments)
                bind(relax.Call(relax.ExternFunc(_CALL), arguments))
        return relax.SeqExpr([relax.BindingBlock(bindings)], tirx.IntImm("int64", 0))

    function = relax.Function(
        [tensors], sequence(frame.launches, 0), relax.AnyType(), is_pure=False
    )
    return function.with_attr("global_symbol", name)
