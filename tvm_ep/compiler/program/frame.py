"""What one entry's steps are given at run time: places in the arena, sizes and task counts.

All such numbers live in the run's table. `plan` computes them, and both runners read them.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tvm_ep.compiler.backend import Backend, Knobs
from tvm_ep.compiler.ir.expr import Computed
from tvm_ep.compiler.ir.graph import WHILE, Graph, Side, Step, Tensor
from tvm_ep.compiler.ir.sizes import TYPICAL_SIZE, Size, Symbol, maximum, minimum
from tvm_ep.compiler.ir.term import find, replace_terms
from tvm_ep.compiler.passes.memory import Lifetime, plan_memory
from tvm_ep.compiler.program.kernel_functions import Instance, instantiate
from tvm_ep.compiler.program.objects import ObjectFiles
from tvm_ep.errors import CompileError
from tvm_ep.runtime.program.program import MOST_TASKS, CallField, Candidates, KernelCall, Slot
from tvm_ep.runtime.program.recipe import Recipe

TASKS = Symbol("tasks")
"""`Slot.TASKS`, as a size."""

_TABLE, _ARENA, _FIRST_INPUT = range(3)  # among the parameters of `main`
_TASK_SIZE = 16  # 2**16 multiply-adds; less is over before its data has reached another core


@dataclass(frozen=True)
class Argument:
    """The value in a slot of the table, added to the address of one of `main`'s tensors, if any."""

    slot: int
    parameter: int | None = None


@dataclass(frozen=True)
class Launch:
    kernel: int
    call_slot: int  # where its `CallField`s begin
    tasks_slot: int
    work_slot: int
    profile_slot: int
    is_awaited: bool  # whether the runner needs its result, as a condition, before it goes on
    arguments: tuple[Argument, ...]
    # Each condition is the address of a truth value or, with no parameter, a number that is not 0.
    branch: tuple[tuple[Argument, Side], ...]


@dataclass(frozen=True)
class _Prepared:
    step: Step
    instance: Instance
    work: Size
    tasks: Size
    scratch_bytes: Size  # of each task


class Frame:
    def __init__(self, graph: Graph, backend: Backend, library: ObjectFiles) -> None:
        self.graph = graph
        with graph.building():
            steps = [_prepare(step, backend, library) for step in graph.steps]
        read = [tensor for step in graph.steps for tensor in step.reads]
        self.weights: list[Recipe] = list(
            dict.fromkeys(tensor.recipe for tensor in read if tensor.is_weight and tensor.recipe)
        )
        ports = (*graph.inputs, *self.weights, *graph.outputs)
        self._parameters = {port: number for number, port in enumerate(ports, _FIRST_INPUT)}
        self._parameters[graph.status] = _TABLE

        self.arena = plan_memory(list(self._lifetimes(steps)))
        self.offsets = [Symbol(f"offset{number}") for number in range(len(self.arena))]
        pairs = zip(self.arena, self.offsets, strict=True)
        self._offsets = {life.owner: offset for slot, offset in pairs for life in slot.tenants}

        dims = [size for output in graph.outputs for size in output.shape]
        self.table: list[Size] = [0] * Slot.OUTPUT_DIMS + dims
        self._slots: dict[Size, int] = {}
        # An iteration must be over before its calls are filled again.
        awaited = _writers_of_conditions(graph) | {graph.steps[end] for _, end in _loops(graph)}
        launches = [
            self._launch(each, library.kernels[each.instance.symbol], each.step in awaited)
            for each in steps
        ]
        # The calls come last. Each has a place of its own, since it may wait in a queue.
        self.table_size, self.launches = len(self.table), []
        for launch in launches:
            self.launches.append(dataclasses.replace(launch, call_slot=self.table_size))
            self.table_size += CallField.ARGUMENTS + len(launch.arguments)
        self.calls = tuple(map(self._describe, steps, self.launches))

    def _parameter(self, tensor: Tensor) -> int | None:
        return self._parameters.get(tensor.recipe if tensor.is_weight else tensor)

    def _lifetimes(self, steps: list[_Prepared]) -> Iterator[Lifetime]:
        spans: dict[Tensor, tuple[int, int]] = {}
        for number, each in enumerate(steps):
            for tensor in (*each.step.writes, *each.step.reads):
                spans[tensor] = spans.get(tensor, (number,))[0], number
            if each.scratch_bytes != 0:
                size = maximum(each.scratch_bytes, 0) * each.tasks
                yield Lifetime(each.step, size, number, number, is_layer_scope=True)
        loops = _loops(self.graph)
        for tensor, span in spans.items():
            if self._parameter(tensor) is None:
                yield Lifetime(tensor, tensor.size * tensor.itemsize, *_through(span, loops))

    def _slot(self, size: Size) -> int:
        if size not in self._slots:
            self._slots[size] = len(self.table)
            self.table.append(size)
        return self._slots[size]

    def _argument(self, value: Tensor | Size) -> Argument:
        if not isinstance(value, Tensor):
            return Argument(self._slot(value))
        if (parameter := self._parameter(value)) is not None:
            return Argument(self._slot(0), parameter)
        return Argument(self._slot(self._offsets[value]), _ARENA)

    def _condition(self, flag: Tensor) -> Argument:
        return Argument(int(Slot.FAULT)) if flag is self.graph.status else self._argument(flag)

    def _launch(self, each: _Prepared, kernel: int, is_awaited: bool) -> Launch:
        scratch = Argument(self._slot(self._offsets.get(each.step, 0)), _ARENA)
        values = (each.scratch_bytes, *each.instance.arguments.values())
        branch = tuple((self._condition(flag), side) for flag, side in each.step.branch)
        profile_slot = 0
        if self.graph.settings.profile:
            profile_slot = len(self.table)
            touched = sum(t.size * t.itemsize for t in (*each.step.reads, *each.step.writes))
            self.table += [0, each.step.computation.flops, touched]
        arguments = (scratch, *map(self._argument, values))
        slots = self._slot(each.tasks), self._slot(each.work), profile_slot
        return Launch(kernel, 0, *slots, is_awaited, arguments, branch)

    def _describe(self, each: _Prepared, launch: Launch) -> KernelCall:
        workload = each.instance.workload
        key = self.graph.settings.key_of(workload)
        is_tuned = key in self.graph.settings.knobs
        slot = launch.profile_slot or None
        candidates = tuple(
            Candidates(*each) for each in self.graph.candidates.get(workload, {}).items()
        )
        symbol, strategy = each.instance.symbol, each.instance.kernel.schedule.strategy
        return KernelCall(symbol, each.step.nodes, key, is_tuned, slot, candidates, strategy)


def _writers_of_conditions(graph: Graph) -> set[Step]:
    """The steps that must have run before a runner tests what they write.

    To wait for one is to wait for all before it, so a condition's last writer is enough, unless
    that is itself in a branch.
    """
    flags = {flag for step in graph.steps for flag, _ in step.branch}
    found = set()
    for step in reversed(graph.steps):
        if not flags.isdisjoint(step.writes):
            found.add(step)
            flags.difference_update(() if step.branch else step.writes)
    return found


def _loops(graph: Graph) -> list[tuple[int, int]]:
    """The numbers of the first and the last step of each loop."""
    spans: dict[Tensor, tuple[int, int]] = {}
    for number, step in enumerate(graph.steps):
        for flag, side in step.branch:
            if side == WHILE:
                spans[flag] = spans.get(flag, (number,))[0], number
    return list(spans.values())


def _through(span: tuple[int, int], loops: list[tuple[int, int]]) -> tuple[int, int]:
    """A tensor's life, which covers each loop that uses it and is not alone in doing so."""
    first, last = span
    for start, end in loops:
        if (start <= span[0] <= end) != (start <= span[1] <= end):
            first, last = min(first, start), max(last, end)
    return first, last


def _prepare(step: Step, backend: Backend, library: ObjectFiles) -> _Prepared:
    try:
        instance = instantiate(step, backend)
        scratch_bytes = library.add_kernel(instance)
    except Exception as error:
        raise CompileError(
            f"could not generate code for the nodes {list(step.nodes)} ({error!r}); "
            "the option exclude_ops leaves them to ORT"
        ) from error
    work = instance.kernel.schedule.work(step.computation)
    # `plan` cannot know a length that the kernel reads from data.
    work = replace_terms(work, dict.fromkeys(find(Computed, work), TYPICAL_SIZE))
    worthwhile = work // 2 ** (Knobs(instance.workload).get("task_size") or _TASK_SIZE)
    worthwhile = minimum(worthwhile, instance.kernel.schedule.most_tasks(step.computation))
    tasks = (
        1
        if isinstance(worthwhile, int) and worthwhile < 2
        else maximum(minimum(minimum(worthwhile, MOST_TASKS), TASKS), 1)
    )
    return _Prepared(step, instance, work, tasks, scratch_bytes)
