"""Cases that are bound by memory or by a function of each element."""

import math

import numpy as np
import onnx

from benchmarks.sweep.drawing import (
    FLOATS,
    NUMBERS,
    ROWS,
    WIDTHS,
    Drawing,
    affordable,
    family,
    require,
)

_OF_FLOATS = (
    *("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Erf", "Gelu", "Softplus", "Elu", "Sin"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Reciprocal", "Floor", "Round", "Abs"),
)


def _partner(d: Drawing, shape: tuple[int, ...]) -> str:
    """An operand that broadcasts to the shape."""
    last, second = (shape[-1],), (shape[1], *[1] * (len(shape) - 2))
    other = d.pick(shape, shape, (), last, second, (*shape[:-1], 1))
    value = np.asarray(np.abs(d.normal(*other)) + 1, d.dtype)
    return d.input(value) if other == shape or d.chance(0.4) else d.constant(value)


def _unary(d: Drawing, x: str) -> str:
    op_type = d.pick(*_OF_FLOATS) if d.dtype.kind == "f" else d.pick("Abs", "Neg", "Sign")
    return d.node(op_type, d.node("Abs", x) if op_type in ("Log", "Sqrt") else x)


@family(7, NUMBERS)
def elementwise(d: Drawing) -> onnx.ModelProto:
    x = d.data(shape := d.any_shape())
    kind = d.pick("unary", "unary", "binary", "binary", "chain", "compare", "Cast", "Pow")
    if kind == "unary":
        x = _unary(d, x)
    elif kind == "binary":
        x = d.node(d.pick("Add", "Add", "Mul", "Sub", "Div", "Max", "PRelu"), x, _partner(d, shape))
    elif kind == "chain":
        x = _unary(d, d.node("Add", d.node("Mul", x, _partner(d, shape)), _partner(d, shape)))
    elif kind == "compare":
        flags = d.node(d.pick("Less", "Greater", "Equal"), x, _partner(d, shape))
        x = d.node("Where", flags, x, d.number(0)) if d.chance(0.6) else flags
    elif kind == "Cast":
        to = d.pick("FLOAT", "FLOAT16", "INT32", "INT64", "BOOL", "DOUBLE")
        x = d.node("Cast", x, to=getattr(onnx.TensorProto, to))
    else:
        x = d.node("Pow", d.node("Abs", x), d.number(d.pick(2, 3, 0.5, 1.5)))
    return d.model(x)


@family(4)
def pool(d: Drawing) -> onnx.ModelProto:
    shape = d.image_shape(rank=d.pick(*[2] * 7, 1, 1, 3))
    x, rank = d.image(shape), len(shape) - 2
    if d.chance(0.2):
        return d.model(d.node(d.pick("GlobalAveragePool", "GlobalMaxPool"), x))
    size, stride, pad = d.pick(
        (2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (5, 1, 2), (4, 4, 0)
    )
    window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    op_type = d.pick("MaxPool", "MaxPool", "AveragePool")
    return d.model(d.node(op_type, x, ceil_mode=int(d.chance(0.15)), **window))


@family(5, NUMBERS)
def reduction(d: Drawing) -> onnx.ModelProto:
    x = d.data(shape := d.any_shape())
    axis = d.pick(len(shape) - 1, int(d.rng.integers(len(shape))))
    require(shape[axis] > 1)
    op_type = d.pick(
        *("ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"),
        *("ReduceLogSumExp", "ArgMax", "ArgMax", "CumSum", "TopK", "TopK"),
    )
    if op_type == "ArgMax":
        return d.model(d.node(op_type, x, axis=axis))
    if op_type == "CumSum":
        return d.model(d.node(op_type, x, d.constant(axis)))
    if op_type == "TopK":
        require((k := d.pick(1, 5, 10, 50, 100, 300, 1000)) < shape[axis])
        axis = 0 if shape[0] > k and d.chance(0.3) else axis
        if d.chance(0.25):
            d.feeds[x] = np.sort(d.feeds[x], axis)
        return d.model(*d.results(2, op_type, x, d.constant([k]), axis=axis))
    axes = d.pick([axis], [axis], [axis], list(range(axis, len(shape))))
    return d.model(d.node(op_type, x, d.constant(axes), keepdims=d.pick(0, 1)))


@family(5, (*FLOATS, "float64"))
def normalisation(d: Drawing) -> onnx.ModelProto:
    kind = d.pick(
        *("Softmax", "Softmax", "Softmax", "LogSoftmax", "Lp", "Layer", "Layer"),
        *("Batch", "Instance", "Group", "LRN"),
    )
    is_of_images = kind in ("Batch", "Instance", "Group", "LRN")
    shape = d.image_shape() if is_of_images else d.any_shape()
    x, axis = d.image(shape) if is_of_images else d.data(shape), d.pick(-1, -1, -1, 1)
    if kind == "LRN":
        return d.model(d.node(kind, x, size=5))
    if "Softmax" in kind or kind == "Lp":
        return d.model(d.node("LpNormalization" if kind == "Lp" else kind, x, axis=axis))
    width = shape[1 if is_of_images else -1]
    operands = [d.constant(np.abs(d.normal(width))) for _ in range(4 if kind == "Batch" else 2)]
    attributes = {"num_groups": math.gcd(width, d.pick(8, 32))} if kind == "Group" else {}
    return d.model(d.node(f"{kind}Normalization", x, *operands, **attributes))


@family(6, (*NUMBERS, "uint8"))
def movement(d: Drawing) -> onnx.ModelProto:
    x = d.data(shape := d.any_shape())
    rank, elements = len(shape), math.prod(shape)
    axis = int(d.rng.integers(1, rank))
    kind = d.pick(
        *["Transpose"] * 3, "Concat", "Split", "Slice", "Pad", "Tile", "blocks", "shuffle"
    )
    if kind == "Transpose":
        order = (
            d.rng.permutation(rank).tolist() if rank == 2 else [0, *d.rng.permutation(rank - 1) + 1]
        )
        require(order != sorted(order))
        return d.model(d.node(kind, x, perm=order))
    if kind == "Concat":
        affordable(elements=(count := d.pick(2, 2, 3, 4)) * elements)
        return d.model(d.node(kind, x, *(d.data(shape) for _ in range(count - 1)), axis=axis))
    if kind == "Split":
        require(shape[axis] % (count := d.pick(2, 3, 4)) == 0)
        return d.model(*d.results(count, kind, x, axis=axis, num_outputs=count))
    if kind == "Slice":
        require((size := shape[axis]) > 1)
        start, end, step = d.pick(
            (0, size // 2, 1), (1, size, 1), (0, size, 2), (-1, -size - 1, -1)
        )
        return d.model(d.node(kind, x, *(d.constant([n]) for n in (start, end, axis, step))))
    if kind == "Pad":
        pads = [0] * (rank - 2) + [d.pick(1, 3)] * 2
        require(min(shape[-2:]) > 3)
        mode = d.pick("constant", "constant", "reflect", "edge")
        return d.model(d.node(kind, x, d.constant(pads * 2), mode=mode))
    if kind == "Tile":
        affordable(elements=(count := d.pick(2, 4)) * elements)
        return d.model(
            d.node(kind, x, d.constant([count if i == axis else 1 for i in range(rank)]))
        )
    require(rank == 4 and shape[1] % 4 == 0)
    if kind == "shuffle":
        y = d.node("Reshape", x, d.constant([0, 2, shape[1] // 2, *shape[2:]]))
        y = d.node("Transpose", y, perm=[0, 2, 1, 3, 4])
        return d.model(d.node("Reshape", y, d.constant([0, *shape[1:]])))
    if shape[2] % 2 or shape[3] % 2 or d.chance(0.6):
        return d.model(d.node("DepthToSpace", x, blocksize=2, mode=d.pick("DCR", "CRD")))
    return d.model(d.node("SpaceToDepth", x, blocksize=2))


@family(3, NUMBERS)
def indexing(d: Drawing) -> onnx.ModelProto:
    kind = d.pick("lookup", "Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements")
    if kind == "lookup":
        table = d.normal(words := d.pick(512, 2000, 10000), d.pick(*WIDTHS))
        tokens = d.rng.integers(words, size=(d.pick(1, 8), d.pick(*ROWS)))
        affordable(elements=tokens.size * table.shape[1])
        return d.model(d.node("Gather", d.constant(table), d.input(tokens)))
    x = d.data(shape := d.any_shape())
    axis = int(d.rng.integers(1, len(shape)))
    count = max(1, shape[axis] // d.pick(1, 2, 8))
    chosen = d.rng.permutation(shape[axis])[:count]
    if kind == "Gather":
        return d.model(d.node(kind, x, d.input(chosen), axis=axis))
    if kind.endswith("ND"):
        places = d.rng.permutation(np.argwhere(np.ones(shape[:axis])))[: d.pick(16, 1000)]
        updates = [d.data((len(places), *shape[axis:]), ())] if kind == "ScatterND" else []
        return d.model(d.node(kind, x, d.input(places), *updates))
    part = (*shape[:axis], count, *shape[axis + 1 :])
    along = chosen.reshape(-1, *[1] * (len(shape) - axis - 1))
    places = (
        along + d.rng.integers(shape[axis], size=(*part[:axis], 1, *part[axis + 1 :]))
    ) % shape[axis]
    updates = [d.data(part, ())] if kind == "ScatterElements" else []
    return d.model(d.node(kind, x, d.input(places), *updates, axis=axis))


@family(3)
def resize(d: Drawing) -> onnx.ModelProto:
    x = d.image(shape := d.image_shape())
    if d.chance(0.15):
        grid = d.rng.uniform(-1, 1, (shape[0], *shape[2:], 2)).astype(d.dtype)
        return d.model(d.node("GridSample", x, d.input(grid)))
    mode = d.pick("nearest", "nearest", "linear", "linear", "linear", "cubic")
    corners = d.pick("asymmetric", "half_pixel", "align_corners")
    if d.chance(0.6):
        factor = d.pick(2, 2, 2, 4, 0.5)
        affordable(elements=math.prod(shape) * factor**2)
        operands = [d.constant(np.float32([1, 1, factor, factor]))]
    else:
        target = [*shape[:2], *d.image_shape()[2:]]
        affordable(elements=math.prod(target))
        operands = ["", d.constant(target)]
    y = d.node("Resize", x, "", *operands, mode=mode, coordinate_transformation_mode=corners)
    return d.model(y)
