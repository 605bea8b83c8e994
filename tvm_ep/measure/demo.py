"""The built-in network: a transformer encoder with seeded weights, so nothing is downloaded."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

DESCRIPTION = "a built-in 4-layer transformer encoder"
DIMENSIONS = {"batch": 1, "length": 128}
_HEAD_SIZE = 64

# A name with # in it belongs to one layer.
_LAYER = """
    q#_product = MatMul(INPUT, q#_weight)   q# = Add(q#_product, q#_bias)
    k#_product = MatMul(INPUT, k#_weight)   k# = Add(k#_product, k#_bias)
    v#_product = MatMul(INPUT, v#_weight)   v# = Add(v#_product, v#_bias)
    q#_split = Reshape(q#, split)   q#_heads = Transpose<perm=[0, 2, 1, 3]>(q#_split)
    k#_split = Reshape(k#, split)   k#_heads = Transpose<perm=[0, 2, 3, 1]>(k#_split)
    v#_split = Reshape(v#, split)   v#_heads = Transpose<perm=[0, 2, 1, 3]>(v#_split)
    scores# = MatMul(q#_heads, k#_heads)
    scaled# = Mul(scores#, scale)
    attention# = Softmax(scaled#)
    heads# = MatMul(attention#, v#_heads)
    tokens# = Transpose<perm=[0, 2, 1, 3]>(heads#)
    merged# = Reshape(tokens#, merge)
    out#_product = MatMul(merged#, out#_weight)   out# = Add(out#_product, out#_bias)
    first_sum# = Add(out#, INPUT)
    middle# = LayerNormalization(first_sum#, gain, shift)
    up#_product = MatMul(middle#, up#_weight)   up# = Add(up#_product, up#_bias)
    active# = Gelu(up#)
    down#_product = MatMul(active#, down#_weight)   down# = Add(down#_product, down#_bias)
    second_sum# = Add(down#, middle#)
    OUTPUT = LayerNormalization(second_sum#, gain, shift)
"""


def encoder(layers: int = 4, width: int = 256) -> bytes:
    """An ONNX model from `x` to `y`, both (batch, length, width)."""
    rng = np.random.default_rng(0)
    weights = {
        "split": np.array([0, 0, width // _HEAD_SIZE, _HEAD_SIZE]),
        "merge": np.array([0, 0, width]),
        "scale": np.array(_HEAD_SIZE**-0.5, np.float32),
        "gain": rng.normal(1, 0.1, width).astype(np.float32),
        "shift": rng.normal(0, 0.1, width).astype(np.float32),
    }
    matrices = dict.fromkeys(("q", "k", "v", "out"), (width, width))
    matrices |= {"up": (width, 4 * width), "down": (4 * width, width)}
    states = ["x", *(f"state{layer}" for layer in range(1, layers)), "y"]
    body = ""
    for layer in range(layers):
        text = _LAYER.replace("#", str(layer))
        body += text.replace("INPUT", states[layer]).replace("OUTPUT", states[layer + 1])
        for name, (rows, columns) in matrices.items():
            matrix = rng.normal(0, rows**-0.5, (rows, columns))
            weights[f"{name}{layer}_weight"] = matrix.astype(np.float32)
            weights[f"{name}{layer}_bias"] = rng.normal(0, 0.1, columns).astype(np.float32)
    tensor = f"float[batch, length, {width}]"
    graph = f"encoder ({tensor} x) => ({tensor} y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph}')
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    return model.SerializeToString()
