"""Loops that count from 0 and append to a list, which PyTorch's exporter writes for EmbeddingBag.

Such a loop, with the SequenceEmpty before it and the ConcatFromSequence after it, is respelt as a
Loop with a trip count and a gathered output. Several loops may start from one SequenceEmpty. All
these nodes run in one partition, or on ORT.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx import GraphProto, NodeProto, helper

from tvm_ep.compiler.frontend.nesting import captured, operands

_COUNTER, _LIST = 2, 3  # among the inputs of the loop, and of its body


@dataclass(frozen=True)
class ListLoop:
    """The indices of the three nodes, and the loop as it is respelt."""

    start: int
    loop: int
    end: int
    respelt: NodeProto


def _maker(graph: GraphProto, name: str, op_type: str) -> NodeProto | None:
    """The node that computes a value, if it is of that type."""
    return next((n for n in graph.node if name in n.output and n.op_type == op_type), None)


def _is_integer(name: str, value: int, *graphs: GraphProto) -> bool:
    """Whether a name is of an int64 constant with that value."""
    for graph in graphs:
        if cast := _maker(graph, name, "CastLike") or _maker(graph, name, "Cast"):
            return _is_integer(cast.input[0], value, *graphs)
        for weight in graph.initializer:
            if weight.name == name and weight.data_type == weight.INT64 and not weight.dims:
                return bool(onnx.numpy_helper.to_array(weight) == value)
    return False


def _with_the_list_last(loop: NodeProto) -> NodeProto:
    """A copy that carries the counter and then the list. The exporter writes either order."""
    result = copy.deepcopy(loop)
    body = result.attribute[0].g
    if _maker(body, body.output[1].name, "SequenceInsert"):
        for values in (result.input, result.output, body.input, body.output):
            values.insert(-1, values.pop())
    return result


def _has_two_carried_values(node: NodeProto) -> bool:
    return node.op_type == "Loop" and (len(node.input), len(node.output)) == (4, 2)


def respelt(loop: NodeProto, graph: GraphProto) -> NodeProto | None:
    """The loop with a gathered output, if its body counts up to a limit and appends to a list.

    That it starts at 0 and with an empty list is for the caller to see.
    """
    if not _has_two_carried_values(loop) or loop.input[0]:
        return None
    result = _with_the_list_last(loop)
    body = result.attribute[0].g
    number, going, counter, items = (info.name for info in body.input)
    test = _maker(body, body.output[0].name, "Less")
    count = _maker(body, body.output[1].name, "Add")
    append = _maker(body, body.output[2].name, "SequenceInsert")
    if not (test and count and append) or _maker(body, test.input[0], "Add") != count:
        return None
    counts_by_one = count.input[0] == counter and _is_integer(count.input[1], 1, body, graph)
    only_appends = append.input[0] == items and not any(append.input[2:])
    if not (counts_by_one and only_appends and test.input[1] in captured(body)):
        return None
    append.CopyFrom(helper.make_node("Identity", append.input[1:2], append.output, append.name))
    result.input[0] = test.input[1]
    result.attribute.append(helper.make_attribute("tests_last", 1))
    test.CopyFrom(helper.make_node("Identity", [going], test.output, test.name))
    body.input[_COUNTER].name += " (carried)"
    body.node.insert(0, helper.make_node("Identity", [number], [counter]))
    body.output[2].ClearField("type")
    del result.input[_LIST], body.input[_LIST]
    changed = {items, *append.output, *test.output}
    return result if all(changed.isdisjoint(operands(node)) for node in body.node) else None


def list_loops(graph: GraphProto) -> list[ListLoop]:
    nodes, found = list(graph.node), []

    def readers(name: str) -> list[int]:
        """An output of the graph counts as -1."""
        inside = [index for index, node in enumerate(nodes) if name in operands(node)]
        return inside + [-1 for info in graph.output if info.name == name]

    for index, node in enumerate(nodes):
        if not (plain := respelt(node, graph)):
            continue
        loop = _with_the_list_last(node)
        start = _maker(graph, loop.input[_LIST], "SequenceEmpty")
        ends = readers(loop.output[1])
        if not start or len(ends) != 1:
            continue
        is_joined = ends[0] >= 0 and nodes[ends[0]].op_type == "ConcatFromSequence"
        if is_joined and _is_integer(loop.input[_COUNTER], 0, graph):
            found.append(ListLoop(nodes.index(start), index, ends[0], plain))
    loops = {each.loop for each in found}
    starts = {each.start for each in found}
    shared_with_others = {i for i in starts if not loops.issuperset(readers(nodes[i].output[0]))}
    return [each for each in found if each.start not in shared_with_others]


def inseparable_nodes(graph: GraphProto) -> list[set[int]]:
    """For each empty list, the indices of the nodes that make it, fill it and join its items."""
    by_start: dict[int, set[int]] = defaultdict(set)
    for each in list_loops(graph):
        by_start[each.start] |= {each.start, each.loop, each.end}
    return list(by_start.values())


def with_plain_loops(graph: GraphProto) -> Sequence[NodeProto]:
    """The graph's nodes, where those of each list loop are replaced one for one."""
    nodes = list(graph.node)
    for found in list_loops(graph):
        start, end = nodes[found.start], copy.deepcopy(nodes[found.end])
        nothing = helper.make_tensor("", onnx.TensorProto.FLOAT, [0], [])
        nodes[found.start] = helper.make_node(
            "Constant", [], start.output, start.name, value=nothing
        )
        end.domain = "tvm_ep"
        nodes[found.loop], nodes[found.end] = found.respelt, end
    return nodes
