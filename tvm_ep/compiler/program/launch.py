"""The one function through which both runners start a kernel, on one thread or on the pool."""

from collections.abc import Sequence
from typing import Any

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Pointer, below, lift
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.tir import operations
from tvm_ep.compiler.tir.code import CodeWriter
from tvm_ep.compiler.tir.sharing import COUNTER_BYTES, MOST_TASKS

_LAUNCH, _PARALLEL, _TASK = "tvm_ep_launch", "tvm_ep_parallel", "tvm_ep_task"
_CLOCK_MONOTONIC = 1


def launch(
    code: CodeWriter, kernel: Size, arguments: Pointer, tasks: Size, timing: Pointer
) -> None:
    """In a program compiled for profiling, it leaves the nanoseconds at `timing`."""
    code.call_symbol(_LAUNCH, kernel, arguments.address, tasks, timing.address)


def emit_launcher(kernels: Sequence[str], target: Target, profile: bool) -> list[Any]:
    code = CodeWriter(4, target)
    kernel, arguments, tasks, timing = code.arguments
    with code.function.when(operations.extern("stop_requested", "int32") != 0):
        code.function.leave()
    started = _clock(code) if profile else 0
    with code.when(below(tasks, 2)):
        code.call_symbol(_TASK, kernel, arguments, 0, 1, 0)
    with code.otherwise():
        words = COUNTER_BYTES // 8
        counters = code.on_stack("int64", MOST_TASKS * words)
        with code.loop(tasks) as number:
            code.store(counters[number * words], lift(0))
        code.call_symbol(_PARALLEL, kernel, arguments, tasks, counters.address)
    if profile:
        code.store(Pointer(timing, "int64")[0], lift(_clock(code) - started))
    return [_emit_task(kernels, target), _emit_parallel(target), code.finish(_LAUNCH)]


def _emit_parallel(target: Target) -> Any:
    """It uses no register, since the tasks would share it."""
    code = CodeWriter(4, target)
    kernel, arguments, tasks, counters = map(code.size, code.arguments)
    with code.function.loop(tasks, parallel=True) as task:
        code.function.add(
            operations.extern(_TASK, "int32", kernel, arguments, task, tasks, counters)
        )
    return code.finish(_PARALLEL)


def _clock(code: CodeWriter) -> Size:
    now = code.on_stack("int64", 2)
    code.call_symbol("clock_gettime", _CLOCK_MONOTONIC, now.address)
    return code.integer(now[0] * 1_000_000_000 + now[1])


def _emit_task(kernels: Sequence[str], target: Target) -> Any:
    code = CodeWriter(5, target)
    number, *arguments = code.arguments

    def search(first: int, end: int) -> None:
        if end - first == 1:
            code.call_symbol(kernels[first], *arguments)
        elif end > first:
            with code.when(below(number, (first + end) // 2)):
                search(first, (first + end) // 2)
            with code.otherwise():
                search((first + end) // 2, end)

    search(0, len(kernels))
    return code.finish(_TASK)
