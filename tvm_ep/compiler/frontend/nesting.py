"""Looking through the subgraphs of ONNX nodes."""

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def operands(node: NodeProto) -> Iterator[str]:
    """The names that a node reads from the graph it is in, through its subgraphs too."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from captured(graph)


def captured(graph: GraphProto) -> list[str]:
    """The names that a subgraph reads from the graphs around it."""
    local = {value.name for value in (*graph.input, *graph.initializer)}
    local.update(name for inner in graph.node for name in inner.output)
    read = [name for inner in graph.node for name in operands(inner)]
    read += (value.name for value in graph.output)
    return [name for name in dict.fromkeys(read) if name not in local]
