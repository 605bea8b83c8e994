"""Pairs outputs with the inputs whose memory they may share: caches, states, weights in training.

A pair is safe if the output's first store comes after all reads of the input. The step that makes
that store may itself read the input, but only the element that it then replaces.
"""

import dataclasses
import graphlib
import heapq
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tvm_ep.compiler.ir.computation import Computation, rows_within
from tvm_ep.compiler.ir.expr import Expr, Load
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, loads, redirect_loads
from tvm_ep.compiler.ir.linear_attention import LinearAttention
from tvm_ep.compiler.ir.loops import Loops, Update
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.state import CarryOver
from tvm_ep.compiler.ir.tensors import axes_in, new_index
from tvm_ep.compiler.passes.uses import Uses


def scatter_into_outputs(graph: Graph) -> None:
    """A scatter whose result is only rearranged into an output writes that output itself.

    PyTorch's exporter puts a Transpose on each side of the ScatterND that updates a cache.
    """
    uses = Uses(graph)
    replacements: dict[Step, list[Step]] = {}
    for output in graph.outputs:
        source = output
        views: list[Step] = []
        while len(writers := uses.writers[source]) == 1 and writers[0].inverse:
            source, views = writers[0].reads[0], [writers[0], *views]
        is_scatter = len(writers) == 2 and isinstance(writers[1].computation, Update)
        if is_scatter and source not in uses.pinned and writers[0] not in replacements:
            replacements |= _redirected(writers, views)
    graph.steps = [new for step in graph.steps for new in replacements.get(step, [step])]


def _redirected(writers: Sequence[Step], views: Sequence[Step]) -> dict[Step, list[Step]]:
    """Makes a scatter's two steps write the tensor at the end of a chain of views.

    The scatter's own result becomes a view of that tensor. Its readers stay as they are, since some
    of them, such as a product that packs its operand, rely on the order of its axes.
    """
    (copy, update), source, output = writers, writers[0].writes[0], views[-1].writes[0]

    def in_output(index: Sequence[Size]) -> Expr:
        for view in views:
            assert view.inverse
            index = view.inverse(index)
        return output[index]

    def redirect(step: Step) -> Step:
        moved = redirect_loads(step.computation, {source: in_output})
        return dataclasses.replace(step, computation=moved)

    index = new_index(source.shape)
    view_back = Loops(source[index], in_output(index), axes_in(index))
    return {
        copy: [redirect(copy)],
        update: [redirect(update), dataclasses.replace(update, computation=view_back)],
        views[-1]: [],
    }


def update_in_place(graph: Graph) -> None:
    """Sets `graph.in_place`, and orders the steps so that those pairs are safe.

    The checks of the run come as early as they can, and no later step runs once one has failed.
    """
    uses, order = Uses(graph), _Order(graph.steps)
    last_check = uses.writers[graph.status][-1:]
    for output, state in _likely_pairs(graph, uses):
        if output in graph.in_place or state in graph.in_place.values():
            continue
        first, *later = uses.writers[output]
        readers = [step for step in uses.readers[state] if step is not first]
        can_be_undone = _keeps(first) is state and all(map(_can_be_undone, later))
        if order.delay(first, readers if can_be_undone else [*readers, *last_check]):
            graph.in_place[output] = state
    finished = [step for output in graph.outputs for step in uses.writers[output][-1:]]
    if graph.in_place or last_check:
        graph.steps = order.by_demand(last_check, finished if graph.in_place else [])
    if last_check:
        _protect_from_faults(graph, graph.steps.index(last_check[0]) + 1)
    graph.steps = [_as_carry_over(step, graph) for step in graph.steps]


def _keeps(step: Step) -> Tensor | None:
    """The input that a step carries over to the same indices. In place, it then writes nothing."""
    copy = step.computation
    if isinstance(copy, CarryOver) and Load.of(copy.original).index == copy.result_index:
        return Load.of(copy.original).tensor
    return None


def _can_be_undone(step: Step) -> bool:
    """Whether the step stores exactly one element for each index of its axes."""
    return isinstance(step.computation, Loops | Update)


def _protect_from_faults(graph: Graph, checked: int) -> None:
    """Leaves every state as it was if a check fails. The first `checked` steps hold all checks.

    A check may depend on a new state, such as an index that is computed from a cache. Then the few
    elements that the scatter replaces are saved, and put back if the run has a fault.
    """
    early: list[Step] = []
    undoing: list[Step] = []
    for step in graph.steps[:checked]:
        if step.writes[0] in graph.in_place and not _keeps(step):
            place, axes = step.computation.store, step.computation.nest
            saved = Tensor([axis.extent for axis in axes], place.dtype)[axes]
            early.append(Step(Loops(saved, place, axes), step.nodes, step.branch))
            branch = ((graph.status, True), *step.branch)
            undoing.insert(0, Step(Update(place, saved, axes), step.nodes, branch))
        early.append(step)
    late = [
        dataclasses.replace(step, branch=((graph.status, False), *step.branch))
        for step in graph.steps[checked:]
    ]
    graph.steps = [*early, *undoing, *late]


def _as_carry_over(step: Step, graph: Graph) -> Step:
    """A plain copy of each element to its own offset has nothing to do in place."""
    copy = step.computation
    if type(copy) is Loops and isinstance(old := copy.value, Load):
        is_state = old.tensor is graph.in_place.get(copy.result)
        if is_state and old.offset == Load.of(copy.store).offset:
            return dataclasses.replace(step, computation=CarryOver(copy.store, old, copy.axes, old))
    return step


def _likely_pairs(graph: Graph, uses: Uses) -> Iterator[tuple[Tensor, Tensor]]:
    """Outputs and the inputs that they could be bound to, the likeliest first.

    Only the caller knows which are bound. A wrong guess costs a copy.
    """
    by_size = defaultdict(list)
    for tensor in graph.inputs:
        by_size[tensor.dtype, tensor.size].append(tensor)
    ranked = []
    for output in graph.outputs:
        for writer in uses.writers[output][:1]:
            step = writer.computation
            if kept := _keeps(writer):
                yield output, kept
                continue
            for state in by_size[output.dtype, output.size]:
                is_read = state in writer.reads
                if _replaces_each_element(step, state) if is_read else state.shape == output.shape:
                    ranked.append(((is_read, _likeness(output.name, state.name)), output, state))
    for _, output, state in sorted(ranked, key=lambda pair: pair[0], reverse=True):
        yield output, state


def _likeness(a: str, b: str) -> int:
    """The characters that two names share at their starts and ends, as "w1" and "new_w1" do."""
    start, end = (os.path.commonprefix(pair) for pair in ([a, b], [a[::-1], b[::-1]]))  # noqa: RUF071
    return len(start) + len(end)


def _replaces_each_element(step: Computation, state: Tensor) -> bool:
    """Whether a step reads only the state's element that it then stores, and stores it once."""
    if not isinstance(step, Loops | Product | LinearAttention):
        return False
    if any(row.tensor is state for row in rows_within(step)):
        return False
    return all(x.offset == Load.of(step.store).offset for x in loads(step) if x.tensor is state)


class _Order:
    """Which steps must come before which."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._number = {step: number for number, step in enumerate(steps)}
        self._before: list[set[int]] = []
        self._ancestors: list[int] = []  # sets of steps, as bits; each includes its own
        last_writer: dict[Tensor, int] = {}
        readers: dict[Tensor, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            before = {last_writer[t] for t in (*step.reads, *step.writes) if t in last_writer}
            before.update(reader for t in step.writes for reader in readers.pop(t, ()))
            self._before.append(before)
            self._ancestors.append(self._all_ancestors(before) | 1 << number)
            last_writer |= dict.fromkeys(step.writes, number)
            for tensor in step.reads:
                readers[tensor].append(number)

    def _all_ancestors(self, numbers: set[int]) -> int:
        bits = 0
        for number in numbers:
            bits |= self._ancestors[number]
        return bits

    def delay(self, step: Step, others: Sequence[Step]) -> bool:
        """Puts a step after some others, unless one of those needs it."""
        number, earlier = self._number[step], {self._number[other] for other in others}
        bit, added = 1 << number, self._all_ancestors(earlier)
        if added & bit:
            return False
        if added & ~self._ancestors[number]:
            self._before[number] |= earlier
            self._ancestors = [bits | added if bits & bit else bits for bits in self._ancestors]
        return True

    def by_demand(self, urgent: Sequence[Step], results: Sequence[Step]) -> list[Step]:
        """The steps in an order that has the urgent ones first, with only what they need.

        Then each result is as early as it can be, so that a layer's update soon frees what it read.
        """

        def ancestors(steps: Sequence[Step]) -> list[int]:
            return [self._ancestors[self._number[step]] for step in steps]

        needs = ancestors(urgent) + sorted(ancestors(results), key=int.bit_count)
        urgency, done = [len(needs)] * len(self._steps), 0
        for rank, bits in enumerate(needs):
            new, done = bits & ~done, done | bits
            while new:
                urgency[number := new.bit_length() - 1] = rank
                new ^= 1 << number
        sorter = graphlib.TopologicalSorter(dict(enumerate(self._before)))
        sorter.prepare()
        ready: list[tuple[int, int]] = []
        steps = []
        while sorter.is_active():
            for number in sorter.get_ready():
                heapq.heappush(ready, (urgency[number], number))
            _, number = heapq.heappop(ready)
            steps.append(self._steps[number])
            sorter.done(number)
        return steps
