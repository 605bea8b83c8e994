"""Pairs outputs with the inputs whose memory they may share: caches, states, weights in training.

A pair is safe if the output's first store comes after all reads of the input. The step that makes
that store may itself read the input, but only the element that it then replaces.
"""

import dataclasses
import graphlib
import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm_ep.compiler.ir.computation import Computation, rows_within
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, loads
from tvm_ep.compiler.ir.loops import Loops, Update
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.state import CarryOver
from tvm_ep.compiler.ir.term import Term, rewrite
from tvm_ep.compiler.passes.uses import Uses


def scatter_into_outputs(graph: Graph) -> None:
    """A scatter whose result is only rearranged into an output writes that output itself.

    PyTorch's exporter puts a Transpose on each side of the ScatterND that updates a cache.
    """
    uses = Uses(graph)
    moved: dict[Tensor, tuple[Tensor, list[Step]]] = {}
    for output in graph.outputs:
        source = output
        views: list[Step] = []
        while len(writers := uses.writers[source]) == 1 and writers[0].inverse:
            source, views = writers[0].reads[0], [writers[0], *views]
        is_scatter = len(writers) == 2 and isinstance(writers[1].computation, Update)
        if is_scatter and source not in uses.pinned and source not in moved:
            moved[source] = output, views

    def replace(term: Term, visit: Callable[[Any], Any]) -> Expr | None:
        if not (isinstance(term, Expr) and term.op == "load" and term.args[0] in moved):
            return None
        (output, views), index = moved[term.args[0]], visit(term.args[1:])
        for view in views:
            assert view.inverse
            index = view.inverse(index)
        return output[index]

    touched = (step for source in moved for step in (*uses.writers[source], *uses.readers[source]))
    graph.replace(
        {
            step: Step(rewrite(step.computation, replace), step.nodes, step.branch)
            for step in touched
        }
        | {views[-1]: None for _, views in moved.values()}
    )


def update_in_place(graph: Graph) -> None:
    """Sets `graph.in_place`, and orders the steps so that those pairs are safe."""
    uses, order = Uses(graph), _Order(graph.steps)
    for output, state in _likely_pairs(graph, uses):
        writer = uses.writers[output][0]
        is_free = output not in graph.in_place and state not in graph.in_place.values()
        if is_free and order.delay(writer, [s for s in uses.readers[state] if s is not writer]):
            graph.in_place[output] = state
    if graph.in_place:
        finished = [step for output in graph.outputs for step in uses.writers[output][-1:]]
        graph.steps = order.by_demand([*finished, *uses.writers[graph.status]])
        first_writers = {uses.writers[y][0]: x for y, x in graph.in_place.items()}
        graph.replace({s: _as_carry_over(s) for s, x in first_writers.items() if x in s.reads})


def _as_carry_over(step: Step) -> Step:
    """A plain copy of each element to its own offset has nothing to do in place."""
    copy = step.computation
    if (
        type(copy) is not Loops
        or copy.value.op != "load"
        or _offset(copy.value) != _offset(copy.store)
    ):
        return step
    return dataclasses.replace(
        step, computation=CarryOver(copy.store, copy.value, copy.axes, copy.value)
    )


def _offset(load: Expr) -> Size:
    tensor: Tensor = load.args[0]
    return tensor.offset(load.args[1:])


def _likely_pairs(graph: Graph, uses: Uses) -> Iterator[tuple[Tensor, Tensor]]:
    """The likeliest first. Only the caller knows which are bound; a wrong guess costs a copy."""
    by_size = defaultdict(list)
    for tensor in graph.inputs:
        by_size[tensor.dtype, tensor.size].append(tensor)
    ranked = []
    for output in graph.outputs:
        for writer in uses.writers[output][:1]:
            step = writer.computation
            if isinstance(step, CarryOver) and step.original.args[1:] == step.store.args[1:]:
                yield output, step.original.args[0]
                continue
            for state in by_size[output.dtype, output.size]:
                is_read = state in writer.reads
                if _replaces_each_element(step, state) if is_read else state.shape == output.shape:
                    ranked.append(((is_read, _likeness(output.name, state.name)), output, state))
    for _, output, state in sorted(ranked, key=lambda pair: pair[0], reverse=True):
        yield output, state


def _likeness(a: str, b: str) -> int:
    """Such as of "w1" and "new_w1"."""
    return sum(len(os.path.commonprefix([a[::way], b[::way]])) for way in (1, -1))  # noqa: RUF071


def _replaces_each_element(step: Computation, state: Tensor) -> bool:
    """Other kinds of step may store an element twice."""
    if not isinstance(step, Loops | Product):
        return False
    if any(row.element.args[0] is state for row in rows_within(step)):
        return False
    return all(_offset(x) == _offset(step.store) for x in loads(step) if x.args[0] is state)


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

    def by_demand(self, results: Sequence[Step]) -> list[Step]:
        """Each result as early as it can be, so that a layer's update soon frees what it read."""
        needs = sorted((self._ancestors[self._number[step]] for step in results), key=int.bit_count)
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
