"""The other runner: each entry as a Relax function, compiled to the Relax VM's bytecode.

Calls are impure and write to their arguments. No Relax pass runs, since the memory is already
planned, and dead-code elimination would drop a call that only writes an output.
"""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.dump import dump
from tvm_ep.compiler.ir.expr import Pointer, lift
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.program.frame import Argument, Frame, Launch
from tvm_ep.compiler.program.launch import launch
from tvm_ep.compiler.program.packed import PackedWriter

_CALL, _TEST = "tvm_ep_call", "tvm_ep_test"
_LEADING = 5  # arguments of a call, before its pairs of a tensor (or 0) and a slot


def emit_builtins(target: Target) -> list[Any]:
    """The library's side of the two calls that the bytecode makes."""
    call = PackedWriter(target)
    table = call.data(0)
    kernel, tasks_slot, profile_slot, arguments_slot = map(call.argument, range(1, _LEADING))
    gathered = table + arguments_slot
    with call.loop((call.count() - _LEADING) // 2) as number:
        call.store(gathered[number], lift(_resolve(call, table, _LEADING + 2 * number)))
    launch(call, kernel, gathered, call.integer(table[tasks_slot]), table + profile_slot)

    test = PackedWriter(target)
    test.give(Pointer(_resolve(test, test.data(0), 1), "bool")[0])
    return [call.export(_CALL), test.export(_TEST)]


def _resolve(code: PackedWriter, table: Pointer, position: Size) -> Size:
    value = code.variable(table[code.argument(position + 1)])
    with code.when(code.is_tensor(position)):
        code.assign(value, value + code.data(position).address)
    return code.integer(value)


def compile_bytecode(frames: Mapping[str, Frame]) -> bytes:
    functions = {f"{symbol}_main": _function(f"{symbol}_main", frames[symbol]) for symbol in frames}
    module = tvm.IRModule(functions)
    dump("program.relax", module)
    builder = relax.ExecBuilder()
    tvm.get_global_func("relax.VMCodeGen")(builder, module)
    with tempfile.TemporaryDirectory(prefix="tvm_ep_") as folder:
        builder.get().mod.write_to_file(path := f"{folder}/bytecode")
        return Path(path).read_bytes()


def _function(name: str, frame: Frame) -> relax.Function:
    tensors = [relax.Var(f"tensor{i}", relax.TensorType()) for i in range(frame.parameter_count)]

    def operands(*values: int | Argument) -> list[Any]:
        result = [tensors[0]]
        for value in values:
            if isinstance(value, Argument):
                base = value.parameter
                result.append(tirx.IntImm("int64", 0) if base is None else tensors[base])
            result.append(
                tirx.IntImm("int64", value.slot if isinstance(value, Argument) else value)
            )
        return result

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
                slots = step.tasks_slot, step.profile_slot, frame.arguments_slot
                arguments = operands(step.kernel, *slots, *step.arguments)
                bind(relax.Call(relax.ExternFunc(_CALL), arguments))
        return relax.SeqExpr([relax.BindingBlock(bindings)], tirx.IntImm("int64", 0))

    function = relax.Function(tensors, sequence(frame.launches, 0), relax.AnyType(), is_pure=False)
    return function.with_attr("global_symbol", name)
