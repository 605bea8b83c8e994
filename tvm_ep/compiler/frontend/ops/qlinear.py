"""ORT's own operators on 8-bit levels. Each is an ordinary one, between two conversions."""

from typing import Any

from tvm_ep.compiler.frontend.ops.elementwise import leaky_relu
from tvm_ep.compiler.frontend.ops.linear import as_matrices, mat_mul, without_added_axes
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.normalisation import softmax
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape
from tvm_ep.compiler.frontend.ops.pooling import average_pool, global_average_pool, max_pool
from tvm_ep.compiler.frontend.ops.quantised import (
    BYTES,
    as_levels,
    dynamic_quantize_linear,
    mat_mul_integer,
    quantised_conv,
    real,
    real_bias,
    real_matrices,
)
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import Expr, apply, where
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.tensors import arithmetic, cast, move_axis, pointwise, precomputed

_AS_IN_OPSET = 17


def _register_binary(name: str) -> None:
    @lowers(f"com.microsoft.QLinear{name}", dtypes=BYTES)
    def lower(*operands: Any) -> Tensor:
        result = arithmetic(name.lower(), real(*operands[:3]), real(*operands[3:6]))
        return _like(operands[0], result, *operands[6:])


_register_binary("Add")
_register_binary("Mul")


def _like(x: Tensor, result: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return as_levels(result, scale, zero, x.dtype)


@lowers("com.microsoft.QLinearLeakyRelu", dtypes=BYTES)
def q_leaky_relu(*operands: Any, alpha: float = 0.01) -> Tensor:
    y = pointwise(lambda x: leaky_relu(x, alpha=alpha), real(*operands[:3]))
    return _like(operands[0], y, *operands[3:])


@lowers("com.microsoft.QLinearSigmoid", dtypes=BYTES)
def q_sigmoid(*operands: Any) -> Tensor:
    y = pointwise(lambda x: apply("sigmoid", x), real(*operands[:3]))
    return _like(operands[0], y, *operands[3:])


@lowers("com.microsoft.QLinearSoftmax", dtypes=BYTES)
def q_softmax(*operands: Any, **attributes: int) -> Tensor:
    y = softmax(real(*operands[:3]), axis=attributes.get("axis", -1), opset=attributes["opset"])
    return _like(operands[0], y, *operands[3:])


@lowers("com.microsoft.QLinearWhere", dtypes=("bool",))
def q_where(condition: Tensor, *operands: Any) -> Tensor:
    y = pointwise(where, condition, real(*operands[:3]), real(*operands[3:6]))
    return _like(operands[0], y, *operands[6:])


@lowers("com.microsoft.QLinearConcat")
def q_concat(scale: Tensor, zero: Tensor, *operands: Any, axis: int) -> Tensor:
    pieces = (real(*operands[first : first + 3]) for first in range(0, len(operands), 3))
    return concat(*(as_levels(piece, scale, zero, zero.dtype) for piece in pieces), axis=axis)


def _pooled(pool: Any, operands: tuple[Any, ...], channels_last: int, **attributes: Any) -> Tensor:
    x = move_axis(operands[0], -1, 1) if channels_last else operands[0]
    y = _like(x, pool(real(x, *operands[1:3]), **attributes), *operands[3:])
    return move_axis(y, 1, -1) if channels_last else y


@lowers("com.microsoft.QLinearGlobalAveragePool", dtypes=BYTES)
def q_global_average_pool(*operands: Any, channels_last: int = 0) -> Tensor:
    return _pooled(global_average_pool, operands, channels_last)


@lowers("com.microsoft.QLinearAveragePool", dtypes=BYTES)
def q_average_pool(*operands: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
    attributes |= {"opset": _AS_IN_OPSET, "counts_overhang": True}
    return _pooled(average_pool, operands, channels_last, **attributes)


@lowers("com.microsoft.QLinearConv", dtypes=BYTES)
def q_conv(x: Tensor, *operands: Tensor, channels_last: int = 0, **attributes: Any) -> Tensor:
    """QLinearConv as ORT saves it in an optimised model, where the channels may be last."""
    y = quantised_conv(move_axis(x, -1, 1) if channels_last else x, *operands, **attributes)
    return move_axis(y, 1, -1) if channels_last else y


@lowers("com.microsoft.NhwcMaxPool", dtypes=BYTES)
def max_pool_with_channels_last(x: Tensor, **attributes: Any) -> Tensor:
    return move_axis(max_pool(move_axis(x, -1, 1), **attributes)[0], 1, -1)


@lowers("com.microsoft.QGemm", dtypes=BYTES)
def q_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    expect(a.rank == b.rank == 2, "an operand is not a matrix")
    a_scale = precomputed(lambda each: each * alpha, a_scale)
    a, b = move_axis(a, 0, transA), move_axis(b, 0, transB)
    y = product = mat_mul(*real_matrices(a, a_scale, a_zero, b, b_scale, b_zero))
    if c:
        y = arithmetic("add", product, real_bias(c, a_scale, b_scale))
        expect_shape(y, product.shape, "the sum with C")
    return _like(a, y, scale, zero) if scale else y


@lowers("com.microsoft.MatMulIntegerToFloat", dtypes=BYTES)
def mat_mul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """An exact product, scaled. Both scales broadcast, so either vector goes by column."""
    expect(a_scale.dtype == "float32", "its scales are not float32")
    sums = mat_mul_integer(*as_matrices(a, b), a_zero, b_zero)
    early, late = _around_the_bias(a_scale, b_scale, b) if bias else ([a_scale, b_scale], [])
    y = cast(sums, "float32")
    if early:
        y = arithmetic("mul", y, precomputed(Expr.__mul__, *early) if early[1:] else early[0])
    if bias:
        y = arithmetic("add", y, bias)
    for scale in late:
        y = arithmetic("mul", y, scale)
    expect_shape(y, sums.shape, "the scaled product")
    return without_added_axes(y, a, b)


def _around_the_bias(
    a_scale: Tensor, b_scale: Tensor, b: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """The scales that ORT applies before it adds the bias, and those that it applies after.

    Its kernel takes one number and one scale for each column. ORT's optimiser may have swapped the
    two, so they are told apart by their shapes.
    """

    def is_one_along(scale: Tensor, axis: int) -> bool:
        return sizes().are_equal(scale.shape[axis], 1)

    def is_number(scale: Tensor) -> bool:
        return scale.rank == 0 or (scale.rank == 1 and is_one_along(scale, 0))

    if is_number(a_scale):
        is_swapped = b_scale.rank > 1 and not is_one_along(b_scale, -2)
    else:
        is_swapped = a_scale.rank == 1 or not is_one_along(a_scale, -1)
    if is_swapped:
        a_scale, b_scale = b_scale, a_scale
    is_by_column = b_scale.rank <= 1 or (b_scale.rank == b.rank and is_one_along(b_scale, -2))
    early: list[Tensor] = []
    late: list[Tensor] = []
    (early if is_number(a_scale) else late).append(a_scale)
    (early if is_by_column else late).append(b_scale)
    return early, late


@lowers("com.microsoft.DynamicQuantizeMatMul", dtypes=("float32",))
def dynamic_quantize_mat_mul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, scale, zero = current().once((a, "dynamic"), lambda: dynamic_quantize_linear(a))
    return mat_mul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)
