"""Normalisations and softmaxes. A variance is always taken around the mean, in a second pass."""

from collections.abc import Sequence

from tvm_ep.compiler.frontend.ops.operands import (
    as_axes,
    axis_of,
    expect,
    expect_shape,
    supported_if,
)
from tvm_ep.compiler.frontend.ops.reduction import mean, position_of
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.attention import softmax as softmax_of_rows
from tvm_ep.compiler.ir.expr import Expr, apply, below, fma, guarded, inside, reduce, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Size, maximum, product
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    as_float16,
    at_load,
    cast,
    compute,
    derived,
    filled,
    pad_end,
    pointwise,
    reduced,
    replaced,
    reshape,
)


def _square(x: Expr) -> Expr:
    return x * x


def _inverse_root(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return pointwise(lambda power: 1.0 / apply("sqrt", power + epsilon), mean(x, axes, _square))


def _centre(x: Tensor, axis: int) -> Tensor:
    """The mean from that axis on. It is taken around the first element, so equal ones give it."""
    inner, ones = x.shape[axis:], [1] * (x.rank - axis)
    count = maximum(product(inner), 1)
    # The terms shrink by a power of two, which is exact, so that their sum cannot overflow.
    shrink = 0.5 ** (1 + (count.bit_length() if isinstance(count, int) else 32))

    def element(*index: Size) -> Expr:
        first = guarded(below(0, product(inner)), x[index], 0) * shrink
        total = reduce("add", inner, lambda *at: fma(x[(*index[:axis], *at)], shrink, -first))
        return (first + total / count) * (1 / shrink)

    return compute((*x.shape[:axis], *ones), element)


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    result = pointwise(fma, x, scale, bias) if bias else arithmetic("mul", x, scale)
    expect_shape(result, x.shape, "the scaled input")
    return result


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    expect_shape(values, x.shape[1:2], "a per-channel operand")
    return reshape(cast(values, x.dtype), (values.shape[0], *[1] * (x.rank - 2)))


@lowers("LayerNormalization", widens=False)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    wide = "float64" if x.dtype == "float64" else "float32"
    values, axis = cast(x, wide), axis_of(axis, x.rank)
    centre = _centre(values, axis)
    deviation = arithmetic("sub", values, centre)
    factor = _inverse_root(deviation, range(axis, x.rank), epsilon)
    y = _affine(arithmetic("mul", deviation, factor), cast(scale, wide), bias and cast(bias, wide))
    rounded = as_float16(y) if x.dtype == "float16" else y
    return [rounded, cast(centre, "float32"), cast(factor, "float32")]


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    factor = _inverse_root(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return _affine(arithmetic("mul", x, factor), scale, None)


@lowers("BatchNormalization")
def batch_normalization(
    x: Tensor,
    *operands: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    supported_if(spatial and not training_mode, "only inference, by channel, is supported")
    scale, bias, centre, variance = (per_channel(each, x) for each in operands)
    padded = arithmetic("add", variance, filled(epsilon, x.dtype))
    spread = derived(pointwise(lambda value: apply("sqrt", value), padded), "sqrt", padded)
    return _affine(arithmetic("sub", x, centre), at_load(arithmetic("div", scale, spread)), bias)


def _by_groups(x: Tensor, members: Size, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Normalises groups of `members` channels, with a scale and a bias for each channel.

    Each channel is summed alone first, which suits either layout.
    """
    image = range(2, x.rank)
    count = maximum(members * product(x.shape[2:]), 1)

    def group_mean(sums: Tensor, index: Sequence[Size]) -> Expr:
        first = index[1] // members * members
        return reduce("add", [members], lambda i: sums[replaced(index, 1, first + i)]) / count

    sums = reduced("add", x, image)
    deviation = arithmetic("sub", x, compute(sums.shape, lambda *i: group_mean(sums, i)))
    squares = reduced("add", deviation, image, _square)
    factor = compute(sums.shape, lambda *i: 1.0 / apply("sqrt", group_mean(squares, i) + epsilon))
    return _affine(
        deviation, arithmetic("mul", factor, per_channel(scale, x)), per_channel(bias, x)
    )


def _repeated(values: Tensor, groups: Size, members: Size) -> Tensor:
    """A value for each group, as one for each channel."""
    expect_shape(values, (groups,), "a per-group operand")
    zeros = pad_end(reshape(filled(0, values.dtype), (1,)), (members,))
    spread = arithmetic("add", reshape(values, (groups, 1)), zeros)
    return at_load(reshape(spread, (spread.size,)))


@lowers("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    image, groups = x.source("reshape"), x.shape[1]
    if image and image.rank > 2 and image.shape[0] == x.shape[0] and isinstance(groups, int):
        members = image.shape[1] // max(groups, 1)
        if isinstance(members, int) and 0 < members * groups == image.shape[1]:
            # This is how PyTorch spells a group normalisation.
            scale, bias = (_repeated(each, groups, members) for each in (scale, bias))
            return reshape(_by_groups(image, members, scale, bias, epsilon), x.shape)
    return _by_groups(x, 1, scale, bias, epsilon)


@lowers("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    members = x.shape[1] // num_groups
    sizes().same(members * num_groups, x.shape[1], "the channels and whole groups")

    def by_channel(values: Tensor) -> Tensor:
        expect(values.rank == 1, "the scale or the bias is not a vector")
        if not sizes().usually_equal(values.shape, [num_groups if opset < 21 else x.shape[1]]):
            return _repeated(values, 1, x.shape[1])  # ORT broadcasts a single number
        return _repeated(values, num_groups, members) if opset < 21 else values

    return _by_groups(x, members, by_channel(scale), by_channel(bias), epsilon)


@lowers("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    chosen = as_axes(axes, x.rank)
    deviation = arithmetic("sub", x, mean(x, chosen))
    variance = mean(deviation, chosen, _square)
    return pointwise(lambda a, b: a / (apply("sqrt", b) + 1e-9), deviation, variance)


@lowers("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    expect(p in (1, 2), "p is neither 1 nor 2")
    total = reduced("add", x, [axis_of(axis, x.rank)], abs if p == 1 else _square)
    norm = total if p == 1 else pointwise(lambda value: apply("sqrt", value), total)
    return pointwise(lambda a, b: where(b.equals(0), 0, a / b), x, norm)


@lowers("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    def element(*index: Size) -> Expr:
        def neighbour(i: Size) -> Expr:
            at = replaced(index, 1, index[1] + i - (size - 1) // 2)
            return guarded(inside(at, x.shape), _square(x[at]), 0)

        base = fma(reduce("add", [size], neighbour), alpha / size, bias)
        return x[index] * apply("exp", apply("log", base) * -beta)

    return compute(x.shape, element)


def _as_rows(x: Tensor, axis: int | None, opset: int) -> tuple[Tensor, int]:
    """The tensor and the axis of a softmax. Before opset 13, all axes from `axis` on are one."""
    axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    return (x if opset >= 13 else reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), axis


def _below_peak(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """x less its maximum, and the sum of the exponentials of that."""
    shifted = arithmetic("sub", x, reduced("max", x, [axis]))
    return shifted, reduced("add", shifted, [axis], lambda value: apply("exp_nonpositive", value))


@lowers("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    rows, axis = _as_rows(x, axis, opset)
    if axis == rows.rank - 1:
        return reshape(softmax_of_rows(rows), x.shape)
    return pointwise(lambda a, total: apply("exp_nonpositive", a) / total, *_below_peak(rows, axis))


@lowers("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    shifted, total = _below_peak(*_as_rows(x, axis, opset))
    logarithm = pointwise(lambda value: apply("log", value), total)
    return reshape(arithmetic("sub", shifted, logarithm), x.shape)


@lowers("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    rows, axis = _as_rows(x, axis, opset)
    if not sizes().usually_at_least(rows.shape[axis], 1):
        return x
    best = position_of("max", rows, axis)
    return reshape(compute(rows.shape, lambda *i: best[i].equals(i[axis]).astype(x.dtype)), x.shape)
