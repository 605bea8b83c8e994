"""Grouping nodes into convex partitions: no path leaves a partition and comes back to it.

ORT drops a partition that is not convex, without an error. So each node gets a stage. Within a
stage the CPU's nodes run first and then one partition, and stages never fall along an edge.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Vertex:
    """A node. Other nodes are named by their indices, in topological order."""

    claimed: bool
    producers: frozenset[int] = frozenset()
    after: frozenset[int] = frozenset()  # those that may not share its partition
    reads_input: bool = False  # a graph input, as opposed to a constant
    joins_readers: bool = False  # it is cheap only when fused with what reads it
    writes_state: bool = False  # its output could be bound to an input's memory


def partitions(vertices: Sequence[Vertex]) -> list[list[int]]:
    """The claimed nodes of each stage."""
    stages: list[int] = []
    for vertex in vertices:
        producers = vertex.producers | vertex.after
        earliest = (stages[index] + _gap(vertices, index, vertex) for index in producers)
        stages.append(max(earliest, default=0))
    _write_states_last(vertices, stages)
    _sink(vertices, stages)

    by_stage = defaultdict(list)
    for index, vertex in enumerate(vertices):
        if vertex.claimed:
            by_stage[stages[index]].append(index)
    return [by_stage[stage] for stage in sorted(by_stage)]


def _gap(vertices: Sequence[Vertex], producer: int, consumer: Vertex) -> int:
    """How many stages the consumer must come after the producer."""
    must_leave_partition = not consumer.claimed or producer in consumer.after
    return int(vertices[producer].claimed and must_leave_partition)


def _write_states_last(vertices: Sequence[Vertex], stages: list[int]) -> None:
    """Moves a state's writer, and what follows from it, to the last partition if nothing stops it.

    There it comes after the old value's readers, and after the checks of the earlier partitions.
    """
    is_free = [vertex.claimed for vertex in vertices]
    last = max(itertools.compress(stages, is_free), default=0)
    for index, vertex in reversed(list(enumerate(vertices))):
        for producer in vertex.producers | vertex.after:
            is_free[producer] &= is_free[index] and producer not in vertex.after
    moved: set[int] = set()
    for index, vertex in enumerate(vertices):
        if is_free[index] and (vertex.writes_state or not moved.isdisjoint(vertex.producers)):
            moved.add(index)
            stages[index] = last


def _sink(vertices: Sequence[Vertex], stages: list[int]) -> None:
    """Moves dequantising, and other work on weights alone, to where it can fuse."""
    is_constant: list[bool] = []
    consumers = defaultdict(list)
    for index, vertex in enumerate(vertices):
        from_constants = all(is_constant[producer] for producer in vertex.producers)
        is_constant.append(vertex.claimed and from_constants and not vertex.reads_input)
        for producer in vertex.producers | vertex.after:
            consumers[producer].append(index)

    for index in reversed(range(len(vertices))):
        vertex = vertices[index]
        if (is_constant[index] or (vertex.claimed and vertex.joins_readers)) and consumers[index]:
            stages[index] = min(
                stages[consumer] - _gap(vertices, index, vertices[consumer])
                for consumer in consumers[index]
            )
