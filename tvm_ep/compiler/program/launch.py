"""The function by which both runners start a kernel, and the one by which a task finds it."""

from collections.abc import Sequence
from typing import Any

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import FALSE, Expr, Pointer, below, lift, where
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.program.frame import Launch
from tvm_ep.compiler.tir.code import CodeWriter
from tvm_ep.compiler.tir.operations import extern
from tvm_ep.runtime.program.program import TASK_FUNCTION, CallField, Slot

_LAUNCH = "tvm_ep_launch"


def numbers_of(step: Launch) -> tuple[int, ...]:
    """What `launch` needs to know of a step, apart from its arguments."""
    slots = step.call_slot, step.tasks_slot, step.work_slot, step.profile_slot
    return step.kernel, *slots, int(step.is_awaited)


def launch(code: CodeWriter, table: Pointer, numbers: Sequence[Size]) -> None:
    """Queues a call whose arguments have been gathered. `numbers` are those of `numbers_of`."""
    code.call_symbol(_LAUNCH, table.address, *numbers)


def may_repeat(code: CodeWriter, table: Pointer) -> Expr:
    """Whether a loop may go on. After a fault or a request to stop, its condition never changes."""
    allowed = code.variable(table[Slot.FAULT].equals(0))
    with code.function.when(extern("has_run_ended", "int32") != 0):
        code.assign(allowed, FALSE)
    return allowed


def emit_launcher(kernels: Sequence[str], target: Target) -> list[Any]:
    code = CodeWriter(7, target)
    address, kernel, call_slot, tasks_slot, work_slot, profile_slot, is_awaited = code.arguments
    table = Pointer(address, "int64")
    call = table + call_slot
    code.store(call[CallField.KERNEL], lift(kernel))
    code.store(call[CallField.TASKS], table[tasks_slot])
    code.store(call[CallField.WORK], table[work_slot])
    timing = where(below(0, profile_slot), lift((table + profile_slot).address), 0)
    code.store(call[CallField.TIMING], timing)
    code.call_symbol("queue_kernel", call.address, is_awaited)
    return [_emit_task(kernels, target), code.finish(_LAUNCH)]


def _emit_task(kernels: Sequence[str], target: Target) -> Any:
    code = CodeWriter(4, target)
    number = code.integer(Pointer(code.arguments[0], "int64")[CallField.KERNEL])

    def search(first: int, end: int) -> None:
        if end - first == 1:
            code.call_symbol(kernels[first], *code.arguments)
        elif end > first:
            with code.when(below(number, (first + end) // 2)):
                search(first, (first + end) // 2)
            with code.otherwise():
                search((first + end) // 2, end)

    search(0, len(kernels))
    return code.finish(TASK_FUNCTION)
