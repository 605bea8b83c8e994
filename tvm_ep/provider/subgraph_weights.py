"""Works around ORT's writer of context models, which loses the weights that only subgraphs read."""

from pathlib import Path

import onnx

from tvm_ep.compiler.frontend.nesting import all_nodes, captured, subgraphs


def with_weights_in_sight(path: Path) -> tuple[bytes, list[str]]:
    """The model with a node in its main graph for each such weight, and the names of those nodes.

    They only take the weight's shape, and must stay with ORT. External data stays where it is.
    """
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    bodies = [body for node in all_nodes(graph.node) for body in subgraphs(node)]
    for number, body in enumerate(bodies):
        _hoist_weights(body, graph, f"_of_subgraph_{number}")
    weights = {weight.name for weight in graph.initializer}
    weights.update(node.output[0] for node in graph.node if node.op_type == "Constant")
    read = dict.fromkeys(name for body in bodies for name in captured(body) if name in weights)
    keepers = [f"tvm_ep_keeps_weight_{number}" for number in range(len(read))]
    for name, keeper in zip(read, keepers, strict=True):
        graph.node.append(onnx.helper.make_node("Shape", [name], [keeper], name=keeper))
    return model.SerializeToString(), keepers


def _hoist_weights(body: onnx.GraphProto, main: onnx.GraphProto, suffix: str) -> None:
    """Moves a subgraph's own weights to the main graph. An Identity takes the place of each."""
    inputs = {info.name for info in body.input}
    for weight in [each for each in body.initializer if each.name not in inputs]:
        body.node.insert(0, onnx.helper.make_node("Constant", [], [weight.name], value=weight))
        body.initializer.remove(weight)
    for node in body.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            main.initializer.append(node.attribute.pop().t)
            main.initializer[-1].name = node.output[0] + suffix
            node.op_type = "Identity"
            node.input.append(node.output[0] + suffix)
