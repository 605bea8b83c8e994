"""Keeps a state that is bound in place right when partitions and ORT's nodes share a model.

A caller may bind an output to an input's memory. ORT does not know of that, and is right only if it
happens to run the input's readers before the output's writer. Partitions change the order in which
it runs things, so they are chosen to keep those readers first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import onnx

_READ_NO_ELEMENTS = ("Shape", "Size")
_SHARE_THEIR_INPUT = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout")

_Layout = tuple[int, tuple[int | None, ...] | None]  # an element type, and the sizes that are known


def earlier_readers(
    graph: onnx.GraphProto,
    reads: Sequence[set[str]],
    describe: Callable[[str], onnx.ValueInfoProto],
) -> dict[int, set[int]]:
    """For each node whose output could be bound to an input, the nodes that must run before it.

    Those are the readers of every such input that ORT alone has finished with by then. The graph's
    nodes are in the order in which ORT would run them.
    """
    readers: dict[str, set[int]] = {info.name: set() for info in graph.input}
    last_direct_reader: dict[str, int] = defaultdict(int)
    memory_of = {name: name for name in readers}
    for index, node in enumerate(graph.node):
        if node.op_type in _READ_NO_ELEMENTS:
            continue
        for name in reads[index] & memory_of.keys():
            readers[memory_of[name]].add(index)
            last_direct_reader[name] = index
        if node.op_type in _SHARE_THEIR_INPUT and node.input[0] in memory_of:
            memory_of[node.output[0]] = memory_of[node.input[0]]

    inputs = defaultdict(list)
    for name in readers:
        inputs[_layout(describe(name))].append(name)
    outputs = {info.name for info in graph.output}
    found: dict[int, set[int]] = {}
    for writer, node in enumerate(graph.node):
        for layout in (_layout(describe(name)) for name in node.output if name in outputs):
            for state in (
                x for other in inputs if _could_match(layout, other) for x in inputs[other]
            ):
                before = found.setdefault(writer, set())
                if last_direct_reader[state] <= writer:
                    before.update(reader for reader in readers[state] if reader < writer)
    return found


def _layout(info: onnx.ValueInfoProto) -> _Layout:
    tensor = info.type.tensor_type
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    return tensor.elem_type, sizes if tensor.HasField("shape") else None


def _could_match(a: _Layout, b: _Layout) -> bool:
    """Whether two tensors could fill the same array."""
    (a_type, a_sizes), (b_type, b_sizes) = a, b
    if a_type != b_type or a_sizes is None or b_sizes is None:
        return a_type == b_type
    if None not in (*a_sizes, *b_sizes):
        return math.prod(n or 0 for n in a_sizes) == math.prod(n or 0 for n in b_sizes)
    pairs = zip(a_sizes, b_sizes, strict=False)
    return len(a_sizes) == len(b_sizes) and all(m == n or None in (m, n) for m, n in pairs)


def nodes_to_leave(
    readers: Mapping[int, set[int]],
    producers: Sequence[Collection[int]],
    numbers: Sequence[int],
    groups: Sequence[Sequence[int]],
) -> set[int]:
    """The claimed nodes whose partitions would make ORT write a state before it has been read.

    `readers` is from `earlier_readers`, and `numbers` has ORT's own number for each node.
    """
    claimed = {index for group in groups for index in group}
    positions = _positions(producers, numbers, groups)
    culprits: set[int] = set()
    for writer, earlier in readers.items():
        if late := {reader for reader in earlier if positions[reader] > positions[writer]}:
            # If neither is ours, a partition that needs the writer has brought it forward.
            culprits |= (
                claimed & {writer}
                or claimed & late
                or claimed.intersection(_descendants(writer, producers))
                or claimed
            )
    return culprits


def _positions(
    producers: Sequence[Collection[int]], numbers: Sequence[int], groups: Sequence[Sequence[int]]
) -> list[int]:
    """When ORT runs each node, once each group has become one node with a new number.

    It searches depth first from the nodes that nothing reads, and takes the highest number first.
    """
    units = list(numbers)
    for number, group in enumerate(groups, max(numbers) + 1):
        for index in group:
            units[index] = number
    needs: dict[int, set[int]] = {unit: set() for unit in units}
    for unit, sources in zip(units, producers, strict=True):
        needs[unit] |= {units[source] for source in sources} - {unit}

    pending = sorted(set(needs).difference(*needs.values()))
    entered: set[int] = set()
    positions: dict[int, int] = {}
    while pending:
        if (unit := pending[-1]) in entered:
            positions.setdefault(pending.pop(), len(positions))
        else:
            entered.add(unit)
            pending += sorted(needs[unit] - entered)
    return [positions[unit] for unit in units]


def _descendants(node: int, producers: Sequence[Collection[int]]) -> Iterator[int]:
    reached = {node}
    for index in range(node + 1, len(producers)):
        if not reached.isdisjoint(producers[index]):
            reached.add(index)
            yield index
