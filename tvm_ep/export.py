"""Build ONNX models from weights that are held in another framework's layout."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from tvm_ep.errors import InvalidInputError

__all__ = ["n_step_gru"]

_OPSET, _IR_VERSION = 17, 8
_ROLES = [
    f"the {gate} gate's, for the {source}"
    for source in ("input", "state")
    for gate in ("reset", "update", "candidate")
]
_ONNX_ORDER = (1, 0, 2, 4, 3, 5)  # ONNX has the update gate before the reset gate

_Weights = Sequence[Sequence[ArrayLike]]


def n_step_gru(
    ws: _Weights,
    bs: _Weights,
    *,
    bidirectional: bool = False,
    initial_state: bool = False,
    sequence_lengths: bool = False,
) -> onnx.ModelProto:
    """A float32 stack of GRU layers, from weights laid out as for Chainer's `n_step_gru`.

    The model takes `xs` (steps, batch, features). It gives `hy` (layers * directions, batch,
    hidden), the last states, and `ys` (steps, batch, directions * hidden), the top layer's states.

    Args:
        ws: Six matrices for each layer: reset, update and candidate for the input, each (hidden,
            inputs), then the same three for the state, each (hidden, hidden).
        bs: The six matching biases for each layer, each (hidden,).
        bidirectional: `ws` and `bs` have two entries for each layer, forward and then backward.
        initial_state: Adds the input `hx`, shaped like `hy`. Without it, the states start at zero.
        sequence_lengths: Adds the input `lengths` (batch,), of int32. Past the end of a sequence
            `ys` is zero, and `hy` keeps the state at its end.
    """
    directions = 2 if bidirectional else 1
    _check_counts(ws, bs, directions)
    hidden, features = _sizes(ws[0][0])
    layers = len(ws) // directions
    weights: dict[str, np.ndarray] = {"merged_shape": np.array([0, 0, directions * hidden])}
    nodes = []
    if initial_state:
        weights["hx_parts"] = np.full(layers, directions)
        nodes.append(helper.make_node("Split", ["hx", "hx_parts"], _each("hx", layers), "split"))
    sequences = ["xs", *_each("ys", layers - 1), "ys"]
    for layer in range(layers):
        width = directions * hidden if layer else features
        entries = range(layer * directions, (layer + 1) * directions)
        parts = [_to_onnx(ws, bs, entry, directions, hidden, width) for entry in entries]
        names = [f"W{layer}", f"R{layer}", f"B{layer}"]
        weights.update(zip(names, map(np.stack, zip(*parts, strict=True)), strict=True))
        optional = ["lengths" if sequence_lengths else "", f"hx{layer}" if initial_state else ""]
        nodes += _layer(
            layer,
            [sequences[layer], *names, *optional],
            sequences[layer + 1],
            hidden,
            bidirectional,
        )
    nodes.append(helper.make_node("Concat", _each("hy", layers), ["hy"], "stack", axis=0))

    states: list[int | str] = [layers * directions, "batch", hidden]
    inputs = [_floats("xs", ["steps", "batch", features])]
    if initial_state:
        inputs.append(_floats("hx", states))
    if sequence_lengths:
        inputs.append(helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, ["batch"]))
    outputs = [_floats("hy", states), _floats("ys", ["steps", "batch", directions * hidden])]
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "n_step_gru", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _layer(
    index: int, inputs: list[str], output: str, hidden: int, bidirectional: bool
) -> list[onnx.NodeProto]:
    states, by_batch = f"states{index}", f"by_batch{index}"
    gru = helper.make_node(
        "GRU",
        inputs,
        [states, f"hy{index}"],
        f"gru{index}",
        hidden_size=hidden,
        direction="bidirectional" if bidirectional else "forward",
        linear_before_reset=1,
    )
    return [
        gru,
        helper.make_node("Transpose", [states], [by_batch], f"swap{index}", perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", [by_batch, "merged_shape"], [output], f"merge{index}"),
    ]


def _check_counts(ws: _Weights, bs: _Weights, directions: int) -> None:
    if len(ws) == 0 or len(ws) != len(bs) or len(ws) % directions:
        each = "two entries" if directions == 2 else "one entry"
        raise InvalidInputError(
            f"ws and bs need {each} for each layer, but have {len(ws)} and {len(bs)} entries"
        )
    for label, entries in (("ws", ws), ("bs", bs)):
        for index, entry in enumerate(entries):
            if len(entry) != len(_ROLES):
                place = _place(index, directions)
                raise InvalidInputError(f"{place}: {label}[{index}] has {len(entry)} arrays, not 6")


def _sizes(first: ArrayLike) -> tuple[int, int]:
    shape = _array(first, "layer 0: ws[0][0]").shape
    if len(shape) != 2 or 0 in shape:
        raise InvalidInputError(f"layer 0: ws[0][0] has shape {shape}, not (hidden, features)")
    return shape[0], shape[1]


def _to_onnx(
    ws: _Weights, bs: _Weights, entry: int, directions: int, hidden: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """W, R and B for one direction of one layer."""

    def checked(label: str, source: _Weights, gate: int, shape: tuple[int, ...]) -> np.ndarray:
        name = f"{_place(entry, directions)}: {label}[{entry}][{gate}] ({_ROLES[gate]})"
        array = _array(source[entry][gate], name)
        if array.shape != shape:
            raise InvalidInputError(f"{name} has shape {array.shape}, not {shape}")
        return array

    matrices = [checked("ws", ws, i, (hidden, width if i < 3 else hidden)) for i in _ONNX_ORDER]
    biases = [checked("bs", bs, i, (hidden,)) for i in _ONNX_ORDER]
    return np.concatenate(matrices[:3]), np.concatenate(matrices[3:]), np.concatenate(biases)


def _array(value: ArrayLike, name: str) -> np.ndarray:
    try:
        return np.asarray(value, np.float32)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{name} is not an array of numbers: {error}") from error


def _place(entry: int, directions: int) -> str:
    layer, direction = divmod(entry, directions)
    return f"layer {layer}" + ("" if directions == 1 else (", forward", ", backward")[direction])


def _each(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}" for index in range(count)]


def _floats(name: str, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
