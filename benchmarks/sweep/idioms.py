"""The rarer operators, and the short chains that exporters write around a network."""

import math

import numpy as np
import onnx

from benchmarks.drafting import CONTRIB
from benchmarks.sweep.drawing import (
    LENGTHS,
    NUMBERS,
    ROWS,
    WIDTHS,
    Drawing,
    affordable,
    family,
    require,
)

_RARE_FUNCTIONS = (
    "Cos",
    "Tan",
    "Atan",
    "Sinh",
    "Asinh",
    "Softsign",
    "Selu",
    "Celu",
    "IsNaN",
    "Ceil",
)


@family(3, NUMBERS)
def rare_loop(d: Drawing) -> onnx.ModelProto:
    x = d.data(shape := d.any_shape())
    kind = d.pick(
        *("function", "function", "Mod", "Sum", "Clip", "logic", "Trilu", "Expand", "OneHot"),
        *("ReduceProd", "ReduceSum", "Hardmax", "ReverseSequence", "Shrink", "wide Concat"),
    )
    if kind == "function":
        require(d.dtype.kind == "f")
        return d.model(d.node(d.pick(*_RARE_FUNCTIONS), x))
    if kind == "Mod":
        return d.model(d.node(kind, x, d.number(7), fmod=int(d.dtype.kind == "f")))
    if kind == "Sum":
        return d.model(d.node(d.pick("Sum", "Mean", "Min"), x, d.data(shape), d.data(shape)))
    if kind == "Clip":
        return d.model(d.node(kind, x, d.number(-1), d.number(1)))
    if kind == "logic":
        flags = d.node("And", d.node("Less", x, d.number(1)), d.input(d.rng.random(shape) < 0.5))
        return d.model(d.node("Not", flags))
    if kind == "Expand":
        affordable(elements=4 * math.prod(shape))
        wider = d.node("Unsqueeze", x, d.constant([axis := d.pick(1, len(shape))]))
        return d.model(d.node(kind, wider, d.constant([*shape[:axis], 4, *shape[axis:]])))
    if kind == "OneHot":
        places = d.input(d.rng.integers(shape[-1], size=shape[:-1]))
        values = d.constant(np.array([0, 1], d.dtype))
        return d.model(d.node("Mul", x, d.node(kind, places, d.constant(shape[-1]), values)))
    if kind == "ReverseSequence":
        lengths = d.input(d.rng.integers(1, shape[1] + 1, shape[0]))
        return d.model(d.node(kind, x, lengths, batch_axis=0, time_axis=1))
    if kind == "wide Concat":
        affordable(elements=8 * math.prod(shape))
        return d.model(d.node("Concat", x, *(d.data(shape) for _ in range(7)), axis=d.pick(1, -1)))
    if kind.startswith("Reduce"):  # of everything
        return d.model(d.node(kind, d.node("Abs", x) if kind == "ReduceSum" else d.node("Sign", x)))
    return d.model(d.node(kind, x))


@family(3, dtypes=["float32"])
def picture(d: Drawing) -> onnx.ModelProto:
    """What comes before a network that sees, and after it."""
    batch, channels, height, width = shape = d.image_shape()
    kind = d.pick("decode", "encode", "shrink", "boxes", "segment", "patches", "focus", "unpool")
    if kind in ("decode", "shrink"):
        x = d.input(d.rng.integers(256, size=(batch, height, width, 3), dtype=np.uint8))
        if kind == "shrink":
            x = d.node("Resize", x, "", "", d.constant([batch, 224, 224, 3]), mode="nearest")
        y = d.node("Transpose", d.node("Cast", x, to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2])
        mean, spread = (d.constant(np.abs(d.normal(3, 1, 1)) + 1) for _ in range(2))
        return d.model(d.node("Div", d.node("Sub", y, mean), spread))
    if kind == "encode":
        y = d.node("Clip", d.image((batch, 3, height, width)), d.number(0), d.number(1))
        y = d.node("Transpose", d.node("Mul", y, d.number(255)), perm=[0, 2, 3, 1])
        return d.model(d.node("Cast", y, to=onnx.TensorProto.UINT8))
    if kind == "boxes":
        y = d.node("Reshape", d.data((batch, 255, height, width)), d.constant([0, 3, 85, -1]))
        y = d.node("Sigmoid", d.node("Transpose", y, perm=[0, 1, 3, 2]))
        centre, size, rest = d.results(3, "Split", y, d.constant([2, 2, 81]), axis=3)
        centre = d.node("Add", centre, d.constant(d.normal(height * width, 2)))
        return d.model(d.node("Concat", centre, d.node("Mul", size, size), rest, axis=3))
    if kind == "segment":
        scores = d.node("Softmax", d.image((batch, d.pick(2, 21, 150), height, width)), axis=1)
        return d.model(scores, d.node("ArgMax", scores, axis=1))
    x = d.data(shape)
    require(height % 4 == width % 4 == 0)
    if kind == "patches":
        y = d.node("Reshape", x, d.constant([0, channels, height // 4, 4, width // 4, 4]))
        return d.model(d.node("Transpose", y, perm=[0, 2, 4, 3, 5, 1]))
    if kind == "focus":
        rest = [d.constant(values) for values in ([height, width], [2, 3], [2, 2])]
        parts = [d.node("Slice", x, d.constant([i, j]), *rest) for i in (0, 1) for j in (0, 1)]
        return d.model(d.node("Concat", *parts, axis=1))
    return d.model(*d.results(2, "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))


@family(3)
def sequence(d: Drawing) -> onnx.ModelProto:
    """What stands between a transformer's products, and around them."""
    batch, rows, width = shape = d.pick(1, 1, 4), d.pick(*ROWS), d.pick(*WIDTHS)
    x = d.data(shape, [0, 1])
    kind = d.pick("rms", "skip", "heads", "rotate", "gate", "pool", "distance", "frames", "route")
    if kind == "rms":
        power = d.node("ReduceMean", d.node("Pow", x, d.number(2)), d.constant([-1]))
        y = d.node("Div", x, d.node("Sqrt", d.node("Add", power, d.number(1e-3))))
        return d.model(d.node("Mul", y, d.constant(d.normal(width))))
    if kind == "skip":
        operands = (
            x,
            d.data(shape, [0, 1]),
            d.constant(d.normal(width)),
            d.constant(d.normal(width)),
        )
        return d.model(d.node("SkipLayerNormalization", *operands, domain=CONTRIB))
    if kind == "pool":
        mask = d.input((d.rng.random((batch, rows, 1)) < 0.9).astype(d.dtype))
        total = d.node("ReduceSum", d.node("Mul", x, mask), d.constant([1]), keepdims=0)
        return d.model(d.node("LpNormalization", total))
    if kind == "distance":
        affordable(elements=math.prod(shape) * (centres := d.pick(4, 16)))
        y = d.node("Unsqueeze", x, d.constant([2]))
        y = d.node("Sub", y, d.constant(d.normal(centres, width)))
        return d.model(d.node("ReduceSumSquare", y, d.constant([-1]), keepdims=0))
    if kind == "route":
        scores = d.node("MatMul", x, d.constant(d.normal(width, d.pick(8, 64))))
        return d.model(*d.results(2, "TopK", scores, d.constant([d.pick(2, 8)])))
    if kind == "frames":
        audio, size = d.data((batch, 1, 4 * d.pick(*LENGTHS[3:])), [0, 2]), d.pick(256, 400, 1024)
        basis = d.constant(d.normal(size + 2, 1, size))
        return d.model(d.node("Conv", audio, basis, strides=[size // 4]))
    require(width % 64 == 0)
    if kind == "gate":
        a, b = d.results(2, "Split", x, axis=-1, num_outputs=2)
        return d.model(d.node("Mul", d.node("Mul", a, d.node("Sigmoid", a)), b))
    heads = d.node("Reshape", x, d.constant([0, 0, -1, 64]))
    heads = d.node("Transpose", heads, perm=[0, 2, 1, 3])
    if kind == "heads":
        return d.model(heads)
    a, b = d.results(2, "Split", heads, axis=-1, num_outputs=2)
    turned = d.node("Concat", d.node("Neg", b), a, axis=-1)
    cosine, sine = (d.data((rows, 64)) for _ in range(2))
    return d.model(d.node("Add", d.node("Mul", heads, cosine), d.node("Mul", turned, sine)))


@family(1, dtypes=["float32"])
def rounding(d: Drawing) -> onnx.ModelProto:
    """Quantising and its reverse, alone."""
    shape, kind = d.any_shape(), d.pick("Quantize", "Dequantize", "DynamicQuantize")
    if kind == "DynamicQuantize":
        return d.model(*d.results(3, "DynamicQuantizeLinear", d.data(shape)))
    each = d.pick((), (shape[1],))
    codes = d.rng.integers(256, size=shape, dtype=np.uint8)
    scale, zero = np.full(each, 0.02, np.float32), np.full(each, 128, np.uint8)
    x = d.data(shape) if kind == "Quantize" else d.input(codes)
    return d.model(d.node(f"{kind}Linear", x, d.constant(scale), d.constant(zero)))
