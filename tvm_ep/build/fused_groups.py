"""The groups of quantised nodes that ORT runs as one kernel. Each is taken whole or left whole.

Half a group is many times slower than either: a product is left in float32, or its weights are
expanded at every run. Nodes are known by their names alone, in any domain, so that a spelling
which we cannot lower still keeps its group together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnx import GraphProto, NodeProto

_NEED_NO_QUANTISER = ("MatMul", "Gemm")  # ORT has kernels for these that give floats
_BEFORE_A_QUANTISER = ("Relu", "Clip")
_AFTER_AN_INTEGER_PRODUCT = ("Cast", "Mul")


def dequantises(node: NodeProto) -> bool:
    return "dequant" in node.op_type.lower()


def _quantises(node: NodeProto) -> bool:
    return node.op_type.lower().endswith(("quantizelinear", "quantize")) and not (
        dequantises(node) or node.op_type.startswith("Dynamic")
    )


def leave_whole(graph: GraphProto, reasons: Sequence[str]) -> list[str]:
    """Each node's reason to stay with ORT, now also where another of its group has one."""
    spread = list(reasons)
    for group in _groups(graph):
        if (left := next((index for index in group if reasons[index]), None)) is not None:
            node = graph.node[left]
            reason = f"ORT fuses it with the {node.op_type} {node.name!r}, which stays there"
            for index in group:
                spread[index] = spread[index] or reason
    return spread


def _groups(graph: GraphProto) -> Iterator[list[int]]:
    nodes = graph.node
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    readers = defaultdict(list)
    for index, node in enumerate(nodes):
        for name in filter(None, node.input):
            readers[name].append(index)

    def following(index: int, op_types: Sequence[str]) -> list[int]:
        """The node's only reader, if it is of such a type."""
        found = [reader for name in nodes[index].output for reader in readers[name]]
        return found if len(found) == 1 and nodes[found[0]].op_type in op_types else []

    for index, node in enumerate(nodes):
        sources = [producers[name] for name in node.input if name in producers]
        group = [index, *(source for source in sources if dequantises(nodes[source]))]
        if node.op_type == "MatMulInteger":
            group = [index]
            for op_type in _AFTER_AN_INTEGER_PRODUCT:
                group += following(group[-1], [op_type])
            yield group
        elif len(group) > 1 and not _quantises(node):
            last = [index, *following(index, _BEFORE_A_QUANTISER)]
            results = (reader for name in nodes[last[-1]].output for reader in readers[name])
            if quantisers := [reader for reader in results if _quantises(nodes[reader])]:
                yield [*group, *last[1:], *quantisers]
            elif node.op_type in _NEED_NO_QUANTISER:
                yield group
