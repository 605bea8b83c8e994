"""Generators of random nodes. Each applies an operator to `x`, and makes its other operands."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.compiler.fuzz.sketch import RUNS, RejectedError, fixed, per_run, type_code

FLOAT = ("float32",)
FLOATS = ("float32",) * 4 + ("float64", "float16")
NUMBERS = (*FLOATS, "int32", "int64", "int8", "uint8")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
ANY = (*FLOATS, "bool", "int64", "int32", "int16", "uint8")
BYTES = ("uint8", "int8")
LARGEST = np.iinfo("int64").max


@dataclass(frozen=True)
class Generator:
    apply: Callable
    dtypes: tuple
    ranks: tuple
    fixed_axes: tuple  # those of x that may not change from run to run
    least_size: int
    is_smooth: bool  # a rounding error in x cannot make a large one in the result

    def takes(self, x):
        is_large_enough = all(size.min() >= self.least_size for size in x.shape)
        return x.dtype in self.dtypes and x.rank in self.ranks and is_large_enough

    def subject(self, s):
        shape = s.sizes(s.pick(*self.ranks), self.least_size)
        for axis in self.fixed_axes:
            shape[axis] = s.count()
        return s.input(shape, s.pick(*self.dtypes))


FAMILIES = defaultdict(list)


def generates(family, dtypes=FLOATS, ranks=(1, 2, 3, 4), fixed_axes=(), least=0, smooth=True):
    def register(function):
        FAMILIES[family].append(Generator(function, dtypes, ranks, fixed_axes, least, smooth))
        return function

    return register


def broadcastable(s, shape):
    """Drops leading axes, and makes others 1: always, or only in some runs."""

    def shrink(size):
        if s.is_symbolic and s.chance(0.1):
            return np.where(s.rng.random(RUNS) < 0.5, 1, size)
        return 1 if s.chance(0.25) else size

    return [shrink(size) for size in shape[s.integer(0, len(shape)) * s.chance(0.4) :]]


def partner(s, x, **limits):
    """An earlier result of the same shape, or a new operand that broadcasts."""
    alike = [y for y in s.results if y.dtype == x.dtype and np.array_equal(y.shape, x.shape)]
    if alike and not limits and s.chance():
        return s.pick(*alike)
    return s.operand(broadcastable(s, x.shape), x.dtype, **limits)


def up_to(s, size, low=0):
    """A size from `low` to `size`, which is fixed or changes from run to run."""
    if s.is_symbolic and s.chance():
        return np.array([s.integer(low, limit) for limit in per_run(size)])
    return s.integer(low, per_run(size).min())


# Elementwise


@generates("elementwise", ranks=(0, 1, 2, 3, 4))
def activation(s, x):
    names = """Relu LeakyRelu Sigmoid Tanh Erf Gelu Elu Selu Celu HardSigmoid HardSwish Softplus
        Softsign Mish Abs Neg Sin Cos Atan Asinh Swish"""
    alpha, approximate = s.sometimes(s.pick(0.25, 1.5)), s.pick("none", "tanh")
    return s.add(s.pick(*names.split()), x, alpha=alpha, approximate=approximate)


@generates("elementwise", NUMBERS, smooth=False)
def unary(s, x):
    names = """Exp Log Sqrt Reciprocal Floor Ceil Round Sign Abs Neg Tan Sinh Cosh Asin Acos Acosh
        Atanh ThresholdedRelu Shrink IsNaN IsInf Relu"""
    return s.add(s.pick(*names.split()), x, lambd=1.5, bias=1.0)


@generates("elementwise", NUMBERS + INTEGERS, ranks=(0, 1, 2, 3, 4))
def binary(s, x):
    pair = (x, partner(s, x))[:: s.pick(1, -1)]
    return s.add(s.pick("Add", "Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean"), *pair)


@generates("elementwise", NUMBERS + INTEGERS, smooth=False)
def quotient(s, x):
    is_negative = s.chance() and not x.dtype.startswith("u")
    divisor = partner(s, x, low=-9, high=-1) if is_negative else partner(s, x, low=1, high=9)
    fmod = int(x.dtype in FLOATS or s.chance())
    return s.add(s.pick("Div", "Mod"), x, divisor, fmod=fmod)


@generates("elementwise", (*FLOATS, "int32", "int64"), smooth=False)
def power(s, x):
    if s.chance():
        return s.add("Pow", x, np.array(s.pick(0, 1, 2, 3, 5, 0.5), x.dtype))
    dtype = s.pick(x.dtype, "int64", "int32")
    return s.add("Pow", x, s.operand(broadcastable(s, x.shape), dtype, 0, 4))


@generates("elementwise", NUMBERS + INTEGERS, smooth=False)
def choice(s, x):
    name = s.pick("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
    condition = s.add(name, x, partner(s, x))
    condition = s.add(s.pick("And", "Or", "Xor"), condition, partner(s, condition))
    return s.add("Where", condition, x, partner(s, x))


@generates("elementwise", INTEGERS, smooth=False)
def bits(s, x):
    name = s.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
    return s.add(name, x, partner(s, x, low=0, high=8), direction=s.pick("LEFT", "RIGHT"))


@generates("elementwise", NUMBERS)
def clip(s, x):
    if s.opset < 11 and "float" not in x.dtype:
        raise RejectedError("the bounds are float attributes")
    low, high = (s.sometimes(s.numbers((), x.dtype), 0.8) for _ in range(2))
    return s.add("Clip", x, min=low, max=high)


@generates("elementwise")
def parametric_relu(s, x):
    return s.add("PRelu", x, partner(s, x))


@generates("elementwise", ANY + INTEGERS, smooth=False)
def cast(s, x):
    to = s.pick(*ANY, *INTEGERS)
    is_undefined = x.dtype in FLOATS and to.startswith("u")
    return s.add("Cast", s.add("Abs", x) if is_undefined else x, to=type_code(to))


# Movement


@generates("movement", ANY, ranks=(2, 3, 4, 5))
def transpose(s, x):
    return s.add("Transpose", x, perm=s.sometimes(s.rng.permutation(x.rank).tolist(), 0.9))


@generates("movement", ANY)
def reshape(s, x):
    shape, axis = x.shape, s.integer(0, x.rank - 1)
    if s.chance():
        shape[axis : axis + 2] = [np.prod(shape[axis : axis + 2], axis=0)]
    else:
        factor = s.pick(*(n for n in range(1, 9) if not any(shape[axis] % n)))
        shape[axis : axis + 1] = [shape[axis] // factor, factor][:: s.pick(1, -1)]
    if s.chance(0.2):
        shape.reverse()
    elif s.chance():
        shape[:axis] = [0] * axis
    if s.chance():
        shape[s.integer(0, len(shape) - 1)] = -1
    return s.add("Reshape", x, shape, allowzero=int(s.chance(0.1)))


@generates("movement", ANY, ranks=(2, 3, 4))
def reshape_by_own_shape(s, x):
    chosen = s.add("Gather", s.add("Shape", x), [axis % x.rank for axis in s.axes(x.rank)])
    pieces = (chosen, s.constant(np.array([-1])))[:: s.pick(1, -1)]
    return s.add("Reshape", x, s.add("Concat", *pieces, axis=0))


@generates("movement", ANY)
def change_rank(s, x):
    ones = [axis for axis, size in enumerate(x.shape) if all(size == 1)]
    if ones:
        return s.add("Squeeze", x, axes=ones[: s.integer(1, len(ones))])
    name = s.pick("Flatten", "Unsqueeze")
    return s.add(name, x, axis=s.integer(-x.rank, x.rank), axes=[s.axis(x.rank + 1)])


@generates("movement", ANY)
def slice_(s, x):
    def position():
        if s.is_symbolic and s.chance(0.15):
            return np.array([s.pick(s.integer(-9, 9), LARGEST, -LARGEST - 1) for _ in range(RUNS)])
        return s.pick(s.integer(-9, 9), s.integer(-3, 3), LARGEST, -LARGEST - 1, 2**31 - 1)

    axes = s.axes(x.rank)
    steps = [s.pick(1, 1, 1, 2, 3, -1, -2, LARGEST) for _ in axes]
    starts = [s.integer(0, 2) if step > 0 and s.chance() else position() for step in steps]
    ends = [s.pick(-1, 99) if step > 0 and s.chance() else position() for step in steps]
    return s.add("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


@generates("movement", ANY)
def pad(s, x):
    mode = s.pick("constant", "constant", "edge", "reflect", "wrap")
    axes = s.sometimes(s.axes(x.rank)) if s.opset >= 18 else None
    count = 2 * (len(axes) if axes else x.rank)
    pads = [s.pick(0, 0, 0, 1, 2, s.integer(-2, 5), up_to(s, 2)) for _ in range(count)]
    filler = s.sometimes(s.numbers((), x.dtype))
    return s.add("Pad", x, pads=pads, constant_value=filler, value=1.5, axes=axes, mode=mode)


@generates("movement", ANY)
def concat(s, x):
    axis = s.axis(x.rank)

    def piece():
        shape = x.shape
        shape[axis] = s.size()
        return s.operand(shape, x.dtype)

    def fits(y):
        others = (np.delete(np.reshape(each.shape, (-1, RUNS)), axis, 0) for each in (x, y))
        return (y.dtype, y.rank) == (x.dtype, x.rank) and np.array_equal(*others)

    known = [x, *filter(fits, s.results)]
    pieces = [s.pick(*known) if s.chance() else piece() for _ in range(s.integer(0, 3))]
    pieces.insert(s.integer(0, len(pieces)), x)
    return s.add("Concat", *pieces, axis=axis)


@generates("movement", ANY)
def split(s, x):
    axis = s.axis(x.rank)
    if s.chance():
        count = s.integer(2, 3)
        return s.pick(*s.add("Split", x, outputs=count, axis=axis, num_outputs=count))
    first = up_to(s, x.shape[axis])
    return s.pick(*s.add("Split", x, outputs=2, axis=axis, split=[first, x.shape[axis] - first]))


@generates("movement", ANY, ranks=(0, 1, 2, 3))
def expand(s, x):
    shape = [s.size() if all(size == 1) else s.pick(1, size) for size in x.shape]
    return s.add("Expand", x, s.sizes(s.integer(0, 1)) + shape)


@generates("movement", ANY)
def tile(s, x):
    return s.add("Tile", x, [s.pick(1, 1, 2, up_to(s, 3)) for _ in x.shape])


@generates("movement", ANY, ranks=(2, 3))
def trilu(s, x):
    return s.add("Trilu", x, s.sometimes(s.operand((), "int64")), upper=s.integer(0, 1))


@generates("movement", ranks=(4,))
def depth_and_space(s, x):
    if s.chance():
        x = s.add("Tile", x, [1, 4, 1, 1])
        return s.add("DepthToSpace", x, blocksize=2, mode=s.pick("DCR", "CRD"))
    return s.add("SpaceToDepth", s.add("Tile", x, [1, 1, 2, 2]), blocksize=2)


@generates("movement", ("int64", "int32"), ranks=(0,), smooth=False)
def range_(s, x):
    return s.add(
        "Range", x, s.operand((), x.dtype), s.operand((), x.dtype, *s.pick((1, 4), (-3, 0)))
    )


@generates("movement", ANY, ranks=(2, 3), smooth=False)
def arithmetic_on_sizes(s, x):
    shape = s.add("Shape", x)
    for _ in range(s.integer(1, 3)):
        name = s.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        shape = s.add(name, shape, [s.pick(1, 2, 3, -2) for _ in x.shape])
    is_small = s.add(s.pick("Less", "Equal"), shape, np.array(3))
    shape = s.add("Where", is_small, np.array(2), s.add("Abs", shape))
    return s.add("ConstantOfShape", shape)


# Indexing


def indices_into(s, size, shape):
    return s.operand(shape, s.pick("int64", "int64", "int32"), -size, size)


@generates("indexing", ANY)
def gather(s, x):
    axis = s.axis(x.rank)
    return s.add("Gather", x, indices_into(s, x.shape[axis], s.sizes(s.integer(0, 2))), axis=axis)


@generates("indexing", ANY)
def by_elements(s, x):
    axis = s.axis(x.rank)
    shape = [s.pick(size, size, up_to(s, size)) for size in x.shape]
    shape[axis] = s.size()
    indices = indices_into(s, x.shape[axis], shape)
    if s.chance():
        return s.add("GatherElements", x, indices, axis=axis)
    reduction = s.pick("none", "add", "mul", "max", "min")
    updates = s.operand(shape, x.dtype)
    return s.add("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


@generates("indexing", ANY, least=1)
def by_tuples(s, x):
    is_gather = s.chance()
    batch = s.integer(0, x.rank - 1) if is_gather and s.opset >= 12 else 0
    depth = s.integer(1, x.rank - batch)
    outer = x.shape[:batch] + s.sizes(s.integer(0, 2))
    limit = np.min(x.shape[batch : batch + depth], axis=0)
    indices = s.operand([*outer, depth], "int64", -limit, limit)
    if is_gather:
        return s.add("GatherND", x, indices, batch_dims=batch)
    updates = s.operand(outer + x.shape[depth:], x.dtype)
    return s.add("ScatterND", x, indices, updates, reduction=s.pick("none", "add", "mul", "max"))


@generates("indexing", ("int64",), ranks=(0, 1, 2), smooth=False)
def one_hot(s, x):
    values = s.operand([2], s.pick("float32", "int64"))
    return s.add("OneHot", x, np.array(s.count()), values, axis=s.axis(x.rank + 1))


@generates("indexing", ANY, ranks=(2, 3), least=1)
def reverse_sequence(s, x):
    time = s.integer(0, 1)
    lengths = s.input([x.shape[1 - time]], "int64", 1, x.shape[time] + 1)
    return s.add("ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)


# Reductions and normalisations


@generates("reduction", NUMBERS)
def reduce(s, x):
    name = "Reduce" + s.pick("Sum", "Sum", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare")
    axes, noop = s.sometimes(s.axes(x.rank), 0.9), int(s.chance(0.2))
    return s.add(name, x, axes=axes, keepdims=s.integer(0, 1), noop_with_empty_axes=noop)


@generates("reduction", smooth=False)
def reduce_steeply(s, x):
    name = s.pick("ReduceProd", "ReduceLogSumExp", "ReduceLogSum")
    x = s.add("Abs", x) if name == "ReduceLogSum" else x
    return s.add(name, x, axes=s.axes(x.rank), keepdims=s.integer(0, 1))


@generates("reduction", NUMBERS, smooth=False)
def position(s, x):
    keepdims, last = s.integers(2, 0, 1)
    name = s.pick("ArgMax", "ArgMin", "Hardmax")
    return s.add(name, x, axis=s.axis(x.rank), keepdims=keepdims, select_last_index=last)


@generates("reduction", NUMBERS, smooth=False)
def top_k(s, x):
    axis = s.axis(x.rank)
    k = s.integer(0, x.shape[axis].min())
    return s.add("TopK", x, outputs=2, K=[k], k=k, axis=axis, largest=s.integer(0, 1))[0]


@generates("reduction", NUMBERS)
def cumulative_sum(s, x):
    exclusive, reverse = s.integers(2, 0, 1)
    return s.add("CumSum", x, np.array(s.axis(x.rank)), exclusive=exclusive, reverse=reverse)


@generates("reduction", FLOAT, ranks=(2, 3), fixed_axes=(1,), least=1, smooth=False)
def fourier_transform(s, x):
    signal, inverse = s.add("Unsqueeze", x, axes=[-1]), s.integer(0, 1)
    length, onesided = np.array(s.pick(1, 2, 4, 8)), (1 - inverse) * s.integer(0, 1)
    return s.add("DFT", signal, length, axis=np.array(1), inverse=inverse, onesided=onesided)


@generates("normalisation")
def softmax(s, x):
    return s.add(s.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=s.pick(-1, s.axis(x.rank)))


@generates("normalisation", least=1)
def layer_norm(s, x):
    axis = s.pick(-1, s.axis(x.rank))
    operands = [s.operand(x.shape[axis:], x.dtype) for _ in range(s.integer(1, 2))]
    name = "LayerNormalization" if operands[1:] or s.chance() else "RMSNormalization"
    return s.add(name, x, *operands, axis=axis, epsilon=0.01)


@generates("normalisation", ranks=(3, 4, 5), fixed_axes=(1,), least=1)
def channel_norm(s, x):
    name = s.pick("BatchNormalization", "InstanceNormalization", "GroupNormalization")
    count = 4 if name == "BatchNormalization" else 2
    operands = [s.operand(x.shape[1:2], x.dtype, 0.5, 2) for _ in range(count)]
    groups = s.pick(*(n for n in range(1, 6) if not any(x.shape[1] % n)))
    return s.add(name, x, *operands, epsilon=0.01, num_groups=groups)


@generates("normalisation", ranks=(4,), least=1, smooth=False)
def other_norm(s, x):
    name = s.pick("LRN", "LpNormalization")
    return s.add(name, x, size=s.pick(1, 3, 5), alpha=0.1, axis=s.axis(4), p=s.integer(1, 2))


# Windows


def window(s, rank):
    auto_pad = s.pick(*["NOTSET"] * 4, "SAME_UPPER", "SAME_LOWER", "VALID")
    kernel = s.pick([3] * rank, [1] * rank, s.integers(rank, 1, 4), s.integers(rank, 1, 3))
    pads = [s.pick(taps // 2, s.integer(0, taps - 1)) for taps in kernel * 2]
    return {
        "auto_pad": auto_pad,
        "kernel_shape": kernel,
        "pads": s.sometimes(pads, 0.8) if auto_pad == "NOTSET" else None,
        "strides": s.sometimes(s.integers(rank, 1, 3)),
        "dilations": s.sometimes(s.integers(rank, 1, 2), 0.3),
    }


def filters(s, x):
    """The number of groups, and the channels and the filters of each."""
    channels = fixed(x.shape[1])
    groups = s.pick(1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    return groups, channels // groups, s.count() if groups == 1 else s.pick(1, 1, 2, 3)


IMAGES = {"ranks": (3, 4, 4, 4, 5), "fixed_axes": (1,), "least": 1}


@generates("convolution", **IMAGES)
def conv(s, x):
    attributes, (groups, channels, each) = window(s, x.rank - 2), filters(s, x)
    w = s.operand([groups * each, channels, *attributes["kernel_shape"]], x.dtype, -0.3, 0.3)
    bias = s.sometimes(s.operand([groups * each], x.dtype))
    return s.add("Conv", x, w, bias, group=groups, **attributes)


@generates("convolution", **IMAGES)
def conv_transpose(s, x):
    attributes, (groups, channels, each) = window(s, x.rank - 2), filters(s, x)
    strides = attributes["strides"] or [1] * (x.rank - 2)
    attributes["output_padding"] = s.sometimes([s.integer(0, n - 1) for n in strides], 0.4)
    if s.chance(0.15):
        sizes = zip(x.shape[2:], strides, strict=True)
        attributes["output_shape"] = [fixed(size) * n + s.integer(-1, 1) for size, n in sizes]
    w = s.operand([groups * channels, each, *attributes["kernel_shape"]], x.dtype, -0.3, 0.3)
    bias = s.sometimes(s.operand([groups * each], x.dtype))
    return s.add("ConvTranspose", x, w, bias, group=groups, **attributes)


@generates("pooling", (*FLOATS, "uint8"), **IMAGES)
def pool(s, x):
    ceil_mode, with_pad = s.integers(2, 0, 1)
    attributes = window(s, x.rank - 2) | {"ceil_mode": ceil_mode, "count_include_pad": with_pad}
    name = s.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    return s.add(name, x, p=s.integer(1, 3), **attributes)


@generates("pooling", (*FLOATS, "int8"), smooth=False, **IMAGES)
def max_pool_with_indices(s, x):
    attributes = window(s, x.rank - 2) | {"ceil_mode": s.integer(0, 1)}
    return s.add("MaxPool", x, outputs=2, storage_order=s.integer(0, 1), **attributes)[0]


@generates("pooling", **IMAGES)
def global_pool(s, x):
    return s.add(s.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), x)


@generates("resize", (*FLOATS, "uint8"), ranks=(2, 3, 4, 4, 4, 5), least=1)
def resize(s, x):
    mode = s.pick("nearest", "nearest", "linear", "linear", "cubic")
    kept = x.rank - (3 if x.rank == 5 else 2) if mode != "nearest" or s.chance() else 0
    transformations = """half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric
        tf_crop_and_resize"""
    named = {
        "coordinate_transformation_mode": s.pick(*transformations.split()),
        "nearest_mode": s.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": s.pick(-0.75, -0.5),
        "exclude_outside": int(mode == "cubic" and s.chance()),
        "antialias": int(mode != "nearest" and s.chance(0.25)),
        "extrapolation_value": 9.0,
    }
    count = x.rank - kept
    if named["coordinate_transformation_mode"] == "tf_crop_and_resize":
        starts, ends = s.rng.uniform(-0.2, 0.4, count), s.rng.uniform(0.6, 1.2, count)
        named["roi"] = np.float32([*[0] * kept, *starts, *[1] * kept, *ends])
    if s.chance():
        scales = [s.pick(0.5, 0.6, 0.75, 1, 1.3, 1.5, 2, 2, 3) for _ in range(count)]
        named["scales"] = np.float32([1] * kept + scales)
    else:
        named["sizes"] = x.shape[:kept] + s.sizes(count, 1)
    if s.opset < 13:
        named = {"roi": np.float32([]), "scales": np.float32([])} | named
    return s.add("Resize", x, mode=mode, **named)


@generates("resize", ranks=(4, 4, 5), least=1)
def grid_sample(s, x):
    grid = s.operand([x.shape[0], *s.sizes(x.rank - 2, 1), x.rank - 2], x.dtype)
    mode = s.pick("nearest", "linear" if s.opset >= 20 else "bilinear")
    padding = s.pick("zeros", "border", "reflection")
    return s.add("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=s.pick(0, 1))


# Products


def right_operand_shape(s, x):
    if s.chance(0.15):
        return [x.shape[-1]]
    stack = broadcastable(s, x.shape[:-2]) if s.chance() else []
    return [*stack, x.shape[-1], s.size()]


@generates("matmul", (*FLOATS, "int32", "int64"))
def mat_mul(s, x):
    if x.rank > 1 and s.chance(0.3):
        shape = [*broadcastable(s, x.shape[:-2]), s.size(), x.shape[-2]]
        return s.add("MatMul", s.operand(shape, x.dtype), x)
    return s.add("MatMul", x, s.operand(right_operand_shape(s, x), x.dtype))


@generates("matmul", ranks=(2,), least=1)
def gemm(s, x):
    flip_a, flip_b = s.integers(2, 0, 1)
    rows, inner = x.shape[:: -1 if flip_a else 1]
    columns = s.size()
    b = s.operand([inner, columns][:: -1 if flip_b else 1], x.dtype)
    c = s.sometimes(s.operand(broadcastable(s, [rows, columns]), x.dtype), 0.8)
    factors = {"alpha": s.pick(1.0, -0.5), "beta": s.pick(1.0, 0.0, 2.0)}
    return s.add("Gemm", x, b, c, transA=flip_a, transB=flip_b, **factors)


@generates("matmul", (*FLOATS, "int64"), least=1)
def einsum(s, x):
    extents = dict(zip("aBcdeF", x.shape + s.sizes(2, 1), strict=False))
    labels = list(extents)
    terms = ["".join(labels[: x.rank])]
    terms += ["".join(s.rng.choice(labels, s.integer(1, 3))) for _ in range(s.integer(0, 2))]
    others = [s.operand([extents[label] for label in term], x.dtype) for term in terms[1:]]
    used = sorted(set("".join(terms)))
    wanted = "".join(s.rng.permutation(used)[: s.integer(0, len(used))])
    equation = ",".join(terms) + (f"->{wanted}" if s.chance(0.8) else "")
    if s.chance(0.3) and "a" in wanted and all(term.count("a") <= 1 for term in terms):
        equation = equation.replace("a", "...")
    return s.add("Einsum", x, *others, equation=equation)


@generates("attention", FLOAT, ranks=(3, 4), least=1)
def spelt_out_attention(s, x):
    stack, keys = broadcastable(s, x.shape[:-2]), s.size(1)
    k = s.input([*stack, keys, x.shape[-1]])
    order = [*range(k.rank - 2), k.rank - 1, k.rank - 2]
    scores = s.add("MatMul", x, s.add("Transpose", k, perm=order))
    scores = s.add("Mul", scores, np.float32(0.25))
    scores = s.add("Add", scores, partner(s, scores)) if s.chance() else scores
    return s.add("MatMul", s.add("Softmax", scores, axis=-1), s.input([*stack, keys, s.size(1)]))


@generates("attention", (*FLOAT * 4, "float16"), ranks=(4,), fixed_axes=(1, 3), least=1)
def attention(s, x):
    batch, heads, length, depth = x.shape
    groups = s.pick(*(n for n in range(1, 7) if fixed(heads) % n == 0))
    keys, width, past = s.size(1), s.count(), s.sometimes(s.size(), 0.4)
    k, v = (s.input([batch, groups, keys, n], x.dtype) for n in (depth, width))
    named = {"is_causal": s.integer(0, 1), "scale": s.sometimes(0.3), "softcap": s.sometimes(2.0)}
    if past is not None:
        named["past_key"] = s.input([batch, groups, past, depth], x.dtype)
        named["past_value"] = s.input([batch, groups, past, width], x.dtype)
    if s.chance():
        outer = s.pick([], [1, 1], [batch, 1], [batch, heads], [heads])
        shape = [*outer, length, keys + (0 if past is None else past)]
        named["attn_mask"] = s.input(shape, s.pick(x.dtype, "bool"))
    if s.chance():
        x, k, v = (
            s.add("Reshape", s.add("Transpose", each, perm=[0, 2, 1, 3]), [0, 0, -1])
            for each in (x, k, v)
        )
        named |= {"q_num_heads": fixed(heads), "kv_num_heads": groups}
    if past is None:
        return s.add("Attention", x, k, v, **named)
    mode = s.integer(0, 3)
    return s.add("Attention", x, k, v, outputs=s.pick(3, 4), qk_matmul_output_mode=mode, **named)[0]


@generates("attention", ranks=(4,), fixed_axes=(3,), least=1)
def rotary_embedding(s, x):
    batch, _, length, half = x.shape
    x, rotated = s.add("Concat", x, x, axis=3), s.integer(1, fixed(half))
    positions = s.sometimes(s.input([batch, length], "int64", 0, 70))
    tables = (
        s.operand([*([70] if positions else [batch, length]), rotated], x.dtype) for _ in "cs"
    )
    named = {"interleaved": s.integer(0, 1), "rotary_embedding_dim": 2 * rotated}
    return s.add("RotaryEmbedding", x, *tables, positions, num_heads=fixed(x.shape[1]), **named)


# Quantised


def scale(s, shape=()):
    """A power of two, so that every way to round gives the same codes."""
    return s.constant(np.float32(2.0 ** s.rng.integers(-6, -3, list(map(fixed, shape)))))


@generates("quantised", FLOAT, smooth=False)
def quantise_and_back(s, x):
    axis, dtype = s.axis(x.rank), s.pick(*BYTES, "int16", "uint16")
    shape, block = s.pick([], [x.shape[axis]]), None
    if s.opset >= 21 and s.chance(0.3):
        shape, block = x.shape, s.integer(2, 4)
        shape[axis] = -(-shape[axis] // block)
    operands = s.operand(shape, "float32", 0.005, 0.1), s.sometimes(s.operand(shape, dtype), 0.8)
    coded = s.add("QuantizeLinear", x, *operands, axis=axis, block_size=block)
    return s.add("DequantizeLinear", coded, *operands, axis=axis, block_size=block)


@generates("quantised", FLOAT, smooth=False)
def dynamic_quantise(s, x):
    return s.add("DynamicQuantizeLinear", x, outputs=3)[0]


def codes(s, shape):
    """Without VNNI, ORT saturates on int8 weights past 64."""
    return s.operand(shape, "int8", -64, 64) if s.chance() else s.operand(shape, "uint8")


@generates("quantised", BYTES, smooth=False)
def quantised_mat_mul(s, x):
    if not all(array.size for array in x.arrays):
        raise RejectedError("ORT leaves a sum of no terms uninitialised")
    w = codes(s, right_operand_shape(s, x))
    by_column = w.shape[-1:] if w.rank == 2 and s.chance() else []
    x_zero, w_zero = s.operand((), x.dtype), s.operand(by_column, w.dtype)
    if s.chance(0.3):
        return s.add("MatMulInteger", x, w, s.sometimes(x_zero), s.sometimes(w_zero))
    left, right = (x, scale(s), x_zero), (w, scale(s, by_column), w_zero)
    if s.chance():
        return s.add("QLinearMatMul", *left, *right, np.float32(0.5), s.operand((), x.dtype))
    return s.add("MatMul", *(s.add("DequantizeLinear", *each, axis=-1) for each in (left, right)))


@generates("quantised", BYTES, smooth=False, **IMAGES)
def quantised_conv(s, x):
    attributes, (groups, channels, each) = window(s, x.rank - 2), filters(s, x)
    attributes["group"], count = groups, groups * each
    w = codes(s, [count, channels, *attributes["kernel_shape"]])
    x_zero, w_zero = s.operand((), x.dtype), s.operand((), w.dtype)
    if s.chance(0.3) and (x.dtype, w.dtype) != ("int8", "uint8"):  # ORT may saturate on those
        return s.add("ConvInteger", x, w, s.sometimes(x_zero), s.sometimes(w_zero), **attributes)
    left, by_filter = (x, scale(s), x_zero), s.pick([], [count])
    if s.chance():
        result = np.float32(0.5), s.operand((), x.dtype), s.sometimes(s.operand([count], "int32"))
        return s.add("QLinearConv", *left, w, scale(s, by_filter), w_zero, *result, **attributes)
    right = w, scale(s, by_filter), s.operand(by_filter, w.dtype)
    real = [s.add("DequantizeLinear", *operands, axis=0) for operands in (left, right)]
    return s.add("Conv", *real, s.sometimes(s.operand([count])), **attributes)


# Recurrent

_BOUNDED = ("Tanh", "Sigmoid", "Softsign", "HardSigmoid", "ScaledTanh")
_UNBOUNDED = ("Relu", "LeakyRelu", "Elu", "Softplus", "Affine", "ThresholdedRelu")


@generates("recurrent", FLOAT, ranks=(3,), fixed_axes=(2,), least=1)
def recurrent(s, x):
    name, gates, functions = s.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = s.pick("forward", "reverse", "bidirectional")
    (steps, batch, features), units = x.shape, s.count()
    directions = 2 if direction == "bidirectional" else 1

    def weights(*shape):
        return s.operand([directions, *shape], x.dtype, -0.2, 0.2)

    named = {
        "B": s.sometimes(weights(2 * gates * units), 0.8),
        "sequence_lens": s.sometimes(s.input([batch], "int32", int(s.chance(0.7)), steps + 1)),
        "initial_h": s.sometimes(weights(batch, units)),
        "initial_c": s.sometimes(weights(batch, units)),
        "P": s.sometimes(weights(3 * units)),
        "clip": s.sometimes(0.4, 0.3),
        "linear_before_reset": s.integer(0, 1),
        "input_forget": int(s.chance(0.2)),
    }
    if s.chance(0.4):
        choices = _BOUNDED + _UNBOUNDED if steps.max() < 7 else _BOUNDED
        count = directions * functions
        named["activations"] = [s.pick(*choices) for _ in range(count)]
        if s.chance(0.7):
            named["activation_alpha"] = s.rng.uniform(0.1, 0.9, count).tolist()
            named["activation_beta"] = s.rng.uniform(0.1, 0.9, count).tolist()
    operands = x, weights(gates * units, features), weights(gates * units, units)
    named |= {"hidden_size": units, "direction": direction}
    return s.pick(*s.add(name, *operands, outputs=3 if name == "LSTM" else 2, **named))


def single_operator(s, family):
    """Every result of its last node is an output."""
    generator = s.pick(*FAMILIES[family])
    generator.apply(s, generator.subject(s))
    if not s.graph.node:
        raise RejectedError("it made no node")
    return list(s.graph.node[-1].output)
