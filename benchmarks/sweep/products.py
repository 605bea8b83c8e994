"""Cases that multiply: convolutions, matrix products, attention and recurrences."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from benchmarks.sweep.drawing import CHANNELS, ROWS, WIDTHS, Drawing, affordable, family, require

Shape = Sequence[int]


def _operand(d: Drawing, shape: Shape, depth: int, variable: float) -> str:
    """Weights: constant, or with the chance `variable` an input, which may have a default."""
    value = (d.normal(*shape) / depth**0.5).astype(d.dtype)
    if not d.chance(variable):
        return d.constant(value)
    if d.chance(0.6):
        return d.input(value)
    kind = helper.np_dtype_to_tensor_dtype(value.dtype)
    d.graph.input.append(helper.make_tensor_value_info(name := d.constant(value), kind, shape))
    return name


def activation(d: Drawing, x: str) -> str:
    kind = d.pick("", "", "Relu", "Relu", "Clip", "LeakyRelu", "HardSwish", "SiLU", "Gelu")
    if kind == "SiLU":
        return d.node("Mul", x, d.node("Sigmoid", x))
    if kind == "Clip":
        return d.node("Clip", x, d.number(0), d.number(6))
    return d.node(kind, x) if kind else x


def conv_layer(
    d: Drawing,
    x: str,
    shape: Shape,
    filters: int,
    size: int,
    stride: int = 1,
    group: int = 1,
    variable: float = 0,
) -> tuple[str, Shape]:
    batch, channels, *extents = shape
    rank, dilation = (
        len(extents),
        d.pick(*[1] * 12, 2, 2, 4, 12, 36) if size > 1 and stride == 1 else 1,
    )
    pad = 0 if stride == size else dilation * (size // 2)
    extents = [(n + 2 * pad - dilation * (size - 1) - 1) // stride + 1 for n in extents]
    require(min(extents) > 0)
    depth, outputs = channels // group * size**rank, batch * filters * math.prod(extents)
    affordable(elements=outputs, multiplications=outputs * depth)
    operands = [_operand(d, (filters, channels // group, *[size] * rank), depth, variable)]
    operands += [d.constant(d.normal(filters))] * d.chance(0.7)
    chosen = {"strides": [stride] * rank, "dilations": [dilation] * rank, "group": group}
    attributes = {name: value for name, value in chosen.items() if np.max(value) > 1}
    y = d.node("Conv", x, *operands, pads=[pad] * 2 * rank, **attributes)
    return y, (batch, filters, *extents)


@family(8)
def conv(d: Drawing) -> onnx.ModelProto:
    shape = d.image_shape(rank=d.pick(*[2] * 8, 1, 1, 1, 3))
    size, stride = d.pick(*[(1, 1), (3, 1)] * 4, (3, 2), (3, 2), (1, 2), (5, 1), (7, 2), (4, 4))
    y, _ = conv_layer(d, d.image(shape), shape, d.pick(*CHANNELS), size, stride, variable=0.15)
    return d.model(activation(d, y))


@family(4)
def grouped(d: Drawing) -> onnx.ModelProto:
    """Depthwise, or in groups."""
    shape = d.image_shape(rank=d.pick(2, 2, 2, 1))
    width = d.pick(1, 1, 1, 1, 2, 4, 8, 16, 32)
    require(shape[1] % width == 0 and shape[1] > width)
    filters, size = (
        shape[1] * d.pick(1, 1, 1, 1, 2),
        d.pick(3, 3, 3, 5, 7, 1 if width > 1 else d.pick(3, 13, 31)),
    )
    x, stride = d.image(shape), d.pick(1, 1, 2)
    y, _ = conv_layer(d, x, shape, filters, size, stride, shape[1] // width, variable=0.05)
    return d.model(activation(d, y))


@family(3)
def conv_transpose(d: Drawing) -> onnx.ModelProto:
    batch, channels, *extents = d.image_shape(rank=d.pick(2, 2, 1))
    if d.chance(0.25):  # A generator starts from a few pixels.
        extents = [d.pick(1, 2, 4)] * len(extents)
    shape = batch, channels, *extents
    rank, group = len(extents), d.pick(*[1] * 7, channels)
    size, stride = d.pick((2, 2), (2, 2), (4, 2), (4, 2), (3, 2), (3, 1), (16, 8), (7, 1))
    filters, places = d.pick(1, *CHANNELS) if group == 1 else 1, batch * math.prod(extents)
    affordable(
        elements=places * stride**rank * filters * group,
        multiplications=places * channels * filters * size**rank,
    )
    weights = _operand(d, (channels, filters, *[size] * rank), channels // group, variable=0.15)
    window = {
        "strides": [stride] * rank,
        "pads": [0 if size == 7 else (size - stride + 1) // 2] * 2 * rank,
    }
    y = d.node("ConvTranspose", d.image(shape), weights, group=group, **window)
    return d.model(activation(d, y))


@family(5)
def conv_block(d: Drawing) -> onnx.ModelProto:
    """A few layers, as a network has them."""
    shape = d.image_shape()
    x, channels = d.image(shape), shape[1]
    kind = d.pick("residual", "inverted", "pooled", "excited", "upsampled", "joined", "head")
    hidden = channels * 4 if kind == "inverted" else d.pick(*CHANNELS[3:])
    y, inner = conv_layer(d, x, shape, hidden, 1 if kind == "inverted" else d.pick(1, 3))
    y = activation(d, y)
    if kind == "inverted":
        y = activation(d, conv_layer(d, y, inner, hidden, d.pick(3, 5), group=hidden)[0])
    if kind in ("residual", "inverted"):
        size = 1 if kind == "inverted" else d.pick(1, 3)
        y = d.node("Add", x, conv_layer(d, y, inner, channels, size)[0])
    elif kind == "pooled":
        y = d.node(d.pick("MaxPool", "AveragePool"), y, kernel_shape=[2, 2], strides=[2, 2])
    elif kind == "excited":
        gate, _ = conv_layer(d, d.node("GlobalAveragePool", y), (*inner[:2], 1, 1), hidden, 1)
        y = d.node("Mul", y, d.node("Sigmoid", gate))
    elif kind == "upsampled":
        affordable(elements=4 * math.prod(inner))
        scales = d.constant(np.float32([1, 1, 2, 2]))
        y = d.node("Resize", y, "", scales, mode=d.pick("nearest", "linear"))
    elif kind == "joined":
        both = (shape[0], channels + hidden, *shape[2:])
        y, _ = conv_layer(d, d.node("Concat", x, y, axis=1), both, d.pick(*CHANNELS), 1)
    else:
        y, _ = conv_layer(d, y, inner, d.pick(1, 2, 3, 21, 85, 255), d.pick(1, 3))
    return d.model(y)


@family(7)
def matmul(d: Drawing) -> onnx.ModelProto:
    rows, depth, columns = (
        d.pick(*ROWS),
        d.pick(3, *WIDTHS),
        d.pick(1, 2, 10, *WIDTHS, 32000, 100000),
    )
    kind = d.pick("MatMul", "MatMul", "Gemm", "batched", "Einsum")
    batch = d.pick(2, 8, 12, 64) if kind in ("batched", "Einsum") else 1
    outputs = batch * rows * columns
    affordable(elements=outputs, multiplications=outputs * depth)
    if kind == "Gemm":
        flip_a, flip_b = d.chance(0.15), d.chance(0.6)
        a = d.data((depth, rows) if flip_a else (rows, depth), [int(flip_a)])
        b = _operand(d, (columns, depth) if flip_b else (depth, columns), depth, variable=0.35)
        bias = d.constant(d.normal(columns))
        return d.model(d.node("Gemm", a, b, bias, transA=int(flip_a), transB=int(flip_b)))
    a = d.data((batch, rows, depth), [0, 1])
    if kind == "Einsum":
        b = d.data((batch, columns, depth))
        return d.model(d.node("Einsum", a, b, equation="bik,bjk->bij"))
    if kind == "batched":
        return d.model(d.node("MatMul", a, d.data((batch, depth, columns))))
    return d.model(d.node("MatMul", a, _operand(d, (depth, columns), depth, variable=0.35)))


def linear(d: Drawing, x: str, rows: int, depth: int, columns: int) -> str:
    affordable(multiplications=2 * rows * depth * columns)
    y = d.node("MatMul", x, _operand(d, (depth, columns), depth, variable=0))
    return d.node("Add", y, d.constant(d.normal(columns)))


@family(2)
def perceptron(d: Drawing) -> onnx.ModelProto:
    rows, width, hidden = d.pick(*ROWS), d.pick(*WIDTHS), d.pick(*WIDTHS)
    x = d.data((1, rows, width), [0, 1])
    y = linear(d, activation(d, linear(d, x, rows, width, hidden)), rows, hidden, width)
    if d.chance(0.5):
        scale, bias = d.constant(d.normal(width)), d.constant(d.normal(width))
        y = d.node("LayerNormalization", d.node("Add", x, y), scale, bias)
    return d.model(y)


@family(2)
def attention(d: Drawing) -> onnx.ModelProto:
    batch, heads, size = d.pick(1, 1, 4), d.pick(1, 4, 8, 12), d.pick(16, 32, 40, 64, 64, 128)
    keys = d.pick(*ROWS[4:], 1500)
    queries = d.pick(keys, keys, 1, d.pick(*ROWS))
    scores = batch * heads * queries * keys
    affordable(elements=scores, multiplications=2 * scores * size)
    q, k, v = (d.data((batch, heads, n, size), [0, 2]) for n in (queries, keys, keys))
    y = d.node("MatMul", q, d.node("Transpose", k, perm=[0, 1, 3, 2]))
    y = d.node("Mul", y, d.number(size**-0.5))
    if d.chance(0.5):
        y = d.node("Add", y, d.data((batch, 1, 1, keys), [0, 3]))
    return d.model(d.node("MatMul", d.node("Softmax", y), v))


@family(2, dtypes=["float32"])
def recurrent(d: Drawing) -> onnx.ModelProto:
    op_type, gates = d.pick(("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("GRU", 3), ("RNN", 1))
    steps, batch, sides = d.pick(1, 10, 50, 200), d.pick(1, 1, 4, 32), d.pick(1, 2)
    width, hidden = d.pick(1, 40, 64, 128, 300, 512), d.pick(16, 50, 64, 128, 256, 512)
    affordable(multiplications=steps * batch * sides * gates * hidden * (width + hidden))
    w, r = (_operand(d, (sides, gates * hidden, n), 4 * n, variable=0) for n in (width, hidden))
    x, bias = d.data((steps, batch, width), [0, 1]), d.constant(d.normal(sides, 2 * gates * hidden))
    direction = "forward" if sides == 1 else "bidirectional"
    operands = [x, w, r, bias]
    if d.chance(0.3):  # The sequences are padded.
        operands.append(
            d.input(d.rng.integers(1, steps // d.pick(1, 8) + 2, batch, "int32").clip(1, steps))
        )
    return d.model(d.node(op_type, *operands, hidden_size=hidden, direction=direction))
