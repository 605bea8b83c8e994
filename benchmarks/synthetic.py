"""Models with seeded weights, built to a given size."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def recurrent_stack(op_type: str, layers: int, width: int) -> bytes:
    """Bidirectional GRU or LSTM layers, laid out as torch exports them."""
    rng = np.random.default_rng(0)
    rows = {"GRU": 3, "LSTM": 4}[op_type] * width
    attributes = f'hidden_size={width}, direction="bidirectional"'
    attributes += ", linear_before_reset=1" if op_type == "GRU" else ""
    names = ["x", *(f"x{layer}" for layer in range(1, layers)), "y"]
    body, weights = "", {"merge": np.array([0, 0, -1])}
    for i in range(layers):
        depth = 2 * width if i else width
        shapes = {f"W{i}": (2, rows, depth), f"R{i}": (2, rows, width), f"B{i}": (2, 2 * rows)}
        for name, shape in shapes.items():
            weights[name] = (rng.uniform(-1, 1, shape) / width**0.5).astype(np.float32)
        body += f"""
            h{i} = {op_type}<{attributes}>({names[i]}, W{i}, R{i}, B{i})
            t{i} = Transpose<perm=[0, 2, 1, 3]>(h{i})
            {names[i + 1]} = Reshape(t{i}, merge)"""
    signature = f"(float[seq, batch, {width}] x) => (float[seq, batch, {2 * width}] y)"
    return _model(f"stack {signature} {{ {body} }}", weights)


def elementwise() -> bytes:
    """So little arithmetic that moving the output is much of the work."""
    graph = "scale (float[n] x) => (float[n] y) { t = Mul(x, a)  y = Add(t, b) }"
    return _model(graph, {"a": np.array(1.5, np.float32), "b": np.array(0.5, np.float32)})


def _model(graph: str, weights: dict[str, np.ndarray]) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    return model.SerializeToString()
