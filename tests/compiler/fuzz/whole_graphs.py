"""Random graphs that make passes meet: shared values, views, scatters, states and several outputs.

Each value is computed as the graph is drawn, in float64 and with a bound on every element's error,
for a few sets of inputs that are mostly not Gaussian.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from tests.compiler.fuzz import bounds
from tests.compiler.fuzz.bounds import ONE_ROUNDING, Bounded, moving, rising, summing
from tests.compiler.fuzz.sketch import RejectedError, type_code
from tests.numerics import DISTRIBUTIONS, draw
from tests.support import IR_VERSION

RUNS = 5  # The first has Gaussian inputs, the second whole numbers, and the others a mixture.
_MOST_ELEMENTS = 60_000
_SIZES = (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 35, 64, 67)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    runs: tuple[Bounded, ...]

    @property
    def shape(self):
        return self.runs[0].value.shape

    @property
    def rank(self):
        return len(self.shape)


class WholeGraph:
    def __init__(self, rng):
        self.rng = rng
        self.graph = onnx.GraphProto(name="whole")
        self.feeds = [{} for _ in range(RUNS)]
        self.inputs, self.values, self.outputs = [], [], []
        self.indices = []  # the names of the inputs that a run checks
        self._has_free_sizes, self._has_whole_weights = self.chance(0.4), self.chance(0.3)
        self._names = 0

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def below(self, end):
        return int(self.rng.integers(end))

    def _new_name(self):
        self._names += 1
        return f"t{self._names}"

    def _declare(self, arrays):
        name, is_free = self._new_name(), self._has_free_sizes and arrays[0].dtype.kind == "f"
        dims = [f"n{n}" if is_free and self.chance(0.4) else n for n in arrays[0].shape]
        self.graph.input.append(
            helper.make_tensor_value_info(name, type_code(arrays[0].dtype), dims)
        )
        for feeds, array in zip(self.feeds, arrays, strict=True):
            feeds[name] = array
        return name

    def input(self, shape):
        require(math.prod(shape) <= _MOST_ELEMENTS)
        names = ["normal", "whole", *(self.pick(*DISTRIBUTIONS) for _ in range(RUNS - 2))]
        arrays = [draw(name, *shape, rng=self.rng) for name in names]
        self.inputs.append(Value(self._declare(arrays), tuple(map(Bounded.exact, arrays))))
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def constant(self, array):
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), self._new_name()))
        return self.graph.initializer[-1].name

    def index(self, array):
        """The name of an integer tensor, which is mostly an input."""
        if self.chance(0.3):
            return self.constant(array)
        self.indices.append(self._declare([array] * RUNS))
        return self.indices[-1]

    def weight(self, shape, terms=1):
        require(math.prod(shape) <= _MOST_ELEMENTS)
        name = self.pick("normal", "normal", "normal", "sparse", "mask", "outlier_channels")
        array = draw("whole" if self._has_whole_weights else name, *shape, rng=self.rng)
        if not self._has_whole_weights:
            array = np.asarray(array / np.float32(math.sqrt(terms)))
        return Value(self.constant(array), (Bounded.exact(array),) * RUNS)

    def operand(self, shape, terms=1):
        """A value of that shape that is there already, or else a new weight or input."""
        known = [value for value in self.values if value.shape == tuple(shape)]
        if known and self.chance(0.7):
            return self.pick(*known)
        return self.weight(shape, terms) if self.chance(0.6) else self.input(shape)

    def node(self, op_type, *names, **attributes):
        name = self._new_name()
        self.graph.node.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def add(self, op_type, rule, *operands, **attributes):
        """Adds a node. `rule` is given the operands that are values, and none of the names."""
        values = [each for each in operands if isinstance(each, Value)]
        with np.errstate(all="ignore"):
            runs = tuple(map(rule, *(value.runs for value in values)))
        require(0 < runs[0].value.size <= _MOST_ELEMENTS)
        names = [each.name if isinstance(each, Value) else each for each in operands]
        self.values.append(Value(self.node(op_type, *names, **attributes), runs))
        return self.values[-1]

    def model(self):
        """Without what no output needs."""
        needed, nodes = {value.name for value in self.outputs}, []
        for node in reversed(self.graph.node):
            if node.name in needed:
                nodes.insert(0, node)
                needed.update(node.input)
        graph = helper.make_graph(
            nodes,
            "whole",
            [info for info in self.graph.input if info.name in needed],
            [onnx.ValueInfoProto(name=value.name) for value in self.outputs],
            [tensor for tensor in self.graph.initializer if tensor.name in needed],
        )
        imports = [helper.make_opsetid("", 24)]
        return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def require(condition):
    if not condition:
        raise RejectedError


def _along(axis, part):
    return (*[slice(None)] * axis, part)


# Views


def transpose(g, x, order=None):
    order = order or g.rng.permutation(x.rank).tolist()
    return g.add("Transpose", moving(lambda a: a.transpose(order)), x, perm=order)


def reshape(g, x):
    axis, shape = g.below(x.rank), list(x.shape)
    if axis and g.chance():
        shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
    else:
        factor = g.pick(*(n for n in (1, 2, 3, 4, 8) if shape[axis] % n == 0))
        shape[axis : axis + 1] = [factor, shape[axis] // factor][:: g.pick(1, -1)]
    require(len(shape) <= 4)
    return g.add("Reshape", moving(lambda a: a.reshape(shape)), x, g.constant(shape))


def crop(g, x):
    axis, stride = g.below(x.rank), g.pick(1, 1, 1, 2, -1)
    start = g.below(x.shape[axis])
    end = -1000 if stride < 0 else start + 1 + g.below(x.shape[axis])
    limits = (g.constant([number]) for number in (start, end, axis, stride))
    return g.add("Slice", moving(lambda a: a[_along(axis, slice(start, end, stride))]), x, *limits)


def concatenate(g, x):
    axis, parts = g.below(x.rank), [x, g.operand(x.shape)][:: g.pick(1, -1)]
    return g.add("Concat", moving(lambda *arrays: np.concatenate(arrays, axis)), *parts, axis=axis)


def pad(g, x):
    widths = g.rng.integers(0, 3, (x.rank, 2)) * (g.rng.random((x.rank, 1)) < 0.5)
    return g.add("Pad", moving(lambda a: np.pad(a, widths)), x, g.constant(widths.T.ravel()))


def gather(g, x):
    axis = g.below(x.rank)
    picks = g.rng.integers(-x.shape[axis], x.shape[axis], g.pick(1, 3, x.shape[axis]))
    return g.add("Gather", moving(lambda a: a.take(picks, axis)), x, g.index(picks), axis=axis)


def late_gather(g, x):
    """Its indices depend on another value, so their check comes late in the run."""
    source, picks = g.pick(*g.values), g.rng.integers(0, x.shape[0], 3)
    largest = g.node("ReduceMax", source.name, keepdims=0)
    zero = g.node("Cast", g.node("Less", largest, largest), to=onnx.TensorProto.INT64)
    return g.add("Gather", moving(lambda a: a[picks]), x, g.node("Add", g.index(picks), zero))


# Scatters


def _scatter(place, adds):
    def function(data, updates):
        result = data.copy()
        result[place] = result[place] + updates if adds else updates
        return result

    return summing(function, ONE_ROUNDING) if adds else moving(function)


def scatter(g, x):
    axis, reduction = g.below(x.rank), g.pick("none", "none", "add")
    op_type = g.pick("ScatterND", "ScatterND", "ScatterElements", "TensorScatter")
    axis = 0 if op_type == "ScatterND" else axis
    rows = g.rng.permutation(x.shape[axis])[: g.pick(1, 2, 5)]
    shape = (*x.shape[:axis], len(rows), *x.shape[axis + 1 :])
    if op_type == "TensorScatter":
        require(axis > 0)
        start = g.below(x.shape[axis] - len(rows) + 1)
        rule = _scatter(_along(axis, slice(start, start + len(rows))), adds=False)
        starts = g.index(np.full(x.shape[0], start))
        return g.add(op_type, rule, x, g.operand(shape), starts, axis=axis)
    rule = _scatter(_along(axis, rows), reduction == "add")
    if op_type == "ScatterND":
        return g.add(
            op_type, rule, x, g.index(rows[:, None]), g.operand(shape), reduction=reduction
        )
    places = np.broadcast_to(rows.reshape(-1, *[1] * (x.rank - axis - 1)), shape).copy()
    return g.add(
        op_type, rule, x, g.index(places), g.operand(shape), axis=axis, reduction=reduction
    )


def scatter_between_transposes(g, x):
    order = g.rng.permutation(x.rank).tolist()
    return transpose(g, scatter(g, transpose(g, x, order)), np.argsort(order).tolist())


# Arithmetic

_UNARY = {
    "Relu": rising(lambda a: np.maximum(a, 0)),
    "Tanh": rising(np.tanh, 2e-6, least=3e-7),  # ORT's is no closer, where it is the fallback.
    "Sigmoid": rising(lambda a: 1 / (1 + np.exp(-a)), 2e-6, least=3e-7),
    "Neg": bounds.negated,
    "Abs": lambda x: Bounded(np.abs(x.value), x.error),
    "Identity": lambda x: x,
}
_BINARY = {
    "Add": summing(np.add, ONE_ROUNDING),
    "Sub": lambda a, b: summing(np.add, ONE_ROUNDING)(a, bounds.negated(b)),
    "Mul": summing(np.multiply, ONE_ROUNDING),
    "Max": rising(np.maximum),
}


def unary(g, x):
    op_type = g.pick(*_UNARY)
    return g.add(op_type, _UNARY[op_type], x)


def binary(g, x):
    op_type = g.pick(*_BINARY)
    shape = x.shape if g.chance(0.6) else [g.pick(1, n) for n in x.shape[g.below(x.rank + 1) :]]
    return g.add(op_type, _BINARY[op_type], *[x, g.operand(shape)][:: g.pick(1, -1)])


def reduction(g, x):
    axis, keeps = g.below(x.rank), x.rank == 1 or g.chance(0.7)
    op_type, rule = g.pick(
        ("ReduceSum", summing(lambda a: a.sum(axis, keepdims=keeps))),
        ("ReduceMean", summing(lambda a: a.mean(axis, keepdims=keeps), keeps_whole=False)),
        ("ReduceMax", rising(lambda a: a.max(axis, keepdims=keeps))),
    )
    y = g.add(op_type, rule, x, g.constant([axis]), keepdims=int(keeps))
    return g.add("Sub", _BINARY["Sub"], x, y) if keeps and g.chance() else y


def running_sum(g, x):
    axis = g.below(x.rank)
    return g.add("CumSum", summing(lambda a: a.cumsum(axis)), x, g.constant(axis))


def softmax(g, x, axis=None):
    axis = g.below(x.rank) if axis is None else axis
    return g.add("Softmax", lambda a: bounds.softmax(a, axis), x, axis=axis)


def matmul(g, x):
    require(x.rank >= 2)
    stack, (rows, columns) = x.shape[:-2] if g.chance(0.3) else (), x.shape[-2:]
    if g.chance(0.6):
        pair = x, g.operand((*stack, columns, g.pick(columns, rows, g.pick(*_SIZES))), columns)
    else:
        pair = g.operand((*stack, g.pick(rows, columns, g.pick(*_SIZES)), rows), rows), x
    return g.add("MatMul", summing(np.matmul), *pair)


def gram(g, x):
    require(x.rank == 2)
    rule, flipped = g.pick((lambda a, b: a.T @ b, "transA"), (lambda a, b: a @ b.T, "transB"))
    return g.add("Gemm", summing(rule), x, g.operand(x.shape), **{flipped: 1})


def quantised_matmul(g, x):
    scale, zero, unit = np.float32(0.03), np.uint8(g.pick(0, 128, 77)), np.float32(0.004)
    levels = g.rng.integers(-63, 64, (x.shape[-1], g.pick(*_SIZES))).astype(np.int8)
    require(x.rank >= 2 and levels.size <= _MOST_ELEMENTS)
    parameters = g.constant(scale), g.constant(zero)
    left = g.node("DequantizeLinear", g.node("QuantizeLinear", x.name, *parameters), *parameters)
    right = g.node("DequantizeLinear", g.constant(levels), g.constant(unit), g.constant(np.int8(0)))
    with np.errstate(all="ignore"):
        rounded = tuple(bounds.quantised(run, float(scale), int(zero)) for run in x.runs)
    weights = (Bounded.exact(levels * float(unit)),) * RUNS
    rule = summing(np.matmul, keeps_whole=False)
    return g.add("MatMul", rule, Value(left, rounded), Value(right, weights))


def attention(g, x):
    require(x.rank >= 3)
    shape = (*x.shape[:-2], g.pick(x.shape[-2], g.pick(*_SIZES)), x.shape[-1])
    keys, values = (g.operand(shape) for _ in range(2))
    if g.chance(0.3):
        keys, values = scatter(g, keys), scatter(g, values)
    swapped = transpose(g, keys, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = g.add("MatMul", summing(np.matmul), x, swapped)
    if g.chance():
        scores = g.add("Add", _BINARY["Add"], scores, g.operand(scores.shape[-g.pick(1, 2) :]))
    return g.add("MatMul", summing(np.matmul), softmax(g, scores, x.rank - 1), values)


def _windows(image, size, stride, padding, fill=0.0):
    """With the axes [batch, channel, row, column, tap's row, tap's column]."""
    padded = np.pad(image, [(0, 0), (0, 0), *[(padding, padding)] * 2], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def _window_of(g, x, sizes):
    require(x.rank == 4)
    size, stride = g.pick(*sizes), g.pick(1, 1, 1, 2)
    padding = g.pick(0, size // 2, size // 2) if size > 2 else 0
    require(min(x.shape[2:]) + 2 * padding >= size)
    attributes = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
    return (size, stride, padding), attributes


def convolution(g, x):
    window, attributes = _window_of(g, x, (1, 3, 3, 3, 5))
    size, channels = window[0], x.shape[1]
    if g.chance(0.25):
        shape, groups, formula = (channels, 1, size, size), channels, "ncyxij,coij->ncyx"
    else:
        shape, groups = (g.pick(channels, g.pick(*_SIZES)), channels, size, size), 1
        formula = "ncyxij,fcij->nfyx"
    rule = summing(lambda a, w: np.einsum(formula, _windows(a, *window), w, optimize=True))
    weights = g.weight(shape, math.prod(shape[1:]))
    return g.add("Conv", rule, x, weights, group=groups, **attributes)


def pool(g, x):
    window, attributes = _window_of(g, x, (2, 3))
    if g.chance():
        rule = rising(lambda a: _windows(a, *window, fill=-np.inf).max((4, 5)))
        return g.add("MaxPool", rule, x, **attributes)
    rule = summing(lambda a: _windows(a, *window).mean((4, 5)), keeps_whole=False)
    return g.add("AveragePool", rule, x, count_include_pad=1, **attributes)


def new_state(g, _):
    """An output that has an input's shape, and so can be bound to it."""
    state = g.pick(*g.inputs)
    require(state.rank)
    g.outputs.append(g.pick(scatter, scatter_between_transposes, binary, binary, unary)(g, state))
    return g.outputs[-1]


_OPERATIONS = {
    transpose: 4,
    reshape: 3,
    crop: 2,
    concatenate: 1,
    pad: 1,
    gather: 1,
    late_gather: 1,
    scatter: 3,
    scatter_between_transposes: 1,
    unary: 3,
    binary: 6,
    reduction: 2,
    running_sum: 0.5,
    softmax: 1,
    matmul: 5,
    gram: 2,
    quantised_matmul: 1,
    attention: 1.5,
    convolution: 6,
    pool: 2,
    new_state: 3,
}
"""How often each is tried."""


def draw_graph(rng):
    g = WholeGraph(rng)
    size = g.pick(*_SIZES[4:])
    g.input(
        g.pick(
            (size, size),
            (g.pick(*_SIZES), size),
            (g.pick(1, 2, 3), g.pick(*_SIZES), size),
            (g.pick(1, 1, 2), g.pick(*_SIZES[:10]), g.pick(4, 9, 16, 23), g.pick(4, 9, 16, 23)),
        )
    )
    odds = np.array(list(_OPERATIONS.values())) / sum(_OPERATIONS.values())
    remaining, last = 3 + g.below(8), g.values[0]
    while remaining:
        x = last if g.chance(0.55) else g.pick(*g.values)
        try:
            require(x.rank)
            last = rng.choice(list(_OPERATIONS), p=odds)(g, x)
            remaining -= 1
        except RejectedError:
            continue
    read = {name for node in g.graph.node for name in node.input}
    results = [x for x in g.values if x not in g.inputs and x not in g.outputs]
    g.outputs += [x for x in results if x.name not in read or g.chance(0.15)]
    rng.shuffle(g.outputs)
    return g
