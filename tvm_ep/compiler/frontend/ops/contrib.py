"""ORT's own fused operators, which models that its tools have optimised contain."""

from tvm_ep.compiler.frontend.ops.elementwise import gelu, swish
from tvm_ep.compiler.frontend.ops.indexing import gather
from tvm_ep.compiler.frontend.ops.linear import mat_mul
from tvm_ep.compiler.frontend.ops.normalisation import layer_normalization, rms_normalization
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import elementwise, lowers
from tvm_ep.compiler.ir.expr import Expr, const
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    as_float16,
    cast,
    check,
    compute,
    crop,
    filled,
    move_axis,
    reduced,
    reshape,
)


@elementwise("com.microsoft.Gelu")
@elementwise("com.microsoft.BiasGelu")
def bias_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x + bias if bias else x)


@elementwise("com.microsoft.FastGelu")
def fast_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x + bias if bias else x, approximate="tanh")


@elementwise("com.microsoft.QuickGelu")
def quick_gelu(x: Expr, *, alpha: float = 1.702) -> Expr:
    return swish(x, alpha=alpha)


@elementwise("com.microsoft.ScaledSiLU")
def scaled_silu(x: Expr, scale: Expr | None = None, *, alpha: float = 1.0) -> Expr:
    return swish(x * (scale or alpha))


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None, outputs: tuple[bool, ...]) -> Tensor:
    supported_if(not any(outputs[1:3]), "its outputs for training are not supported")
    if x.rank == skip.rank == 3 and not sizes().usually_equal(x.shape[:1], skip.shape[:1]):
        # ORT goes through the skip's sequences again and again, however many there are.
        given = skip
        sizes().require(given.shape[0], 1, "the skip is empty")
        shape = x.shape[0], *given.shape[1:]
        skip = compute(shape, lambda number, *at: given[(number % given.shape[0], *at)])
    total = arithmetic("add", x, skip)
    total = arithmetic("add", total, bias) if bias else total
    expect_shape(total, x.shape, "the sum with the skip and the bias")
    return total


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: tuple[bool, ...],
) -> list[Tensor]:
    total = _with_skip(x, skip, bias, outputs)
    return [*layer_normalization(total, gamma, beta, epsilon=epsilon), total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: tuple[bool, ...],
) -> list[Tensor]:
    total = _with_skip(x, skip, bias, outputs)
    # The second and third outputs are for training, and nobody reads them here.
    return [rms_normalization(total, gamma, epsilon=epsilon), total, total, total]


def _rows_of(table: Tensor, ids: Tensor) -> Tensor:
    expect(table.rank == 2, "an embedding is not a matrix")
    check(ids, lambda index: index < 0, "index {value} is out of range")
    return cast(gather(table, ids), "float32")


@lowers("com.microsoft.EmbedLayerNormalization", dtypes=("int32",), widens=False)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Tensor]:
    expect(ids.rank == 2, "input_ids is not a matrix")
    expect(bool(segment_ids) == bool(segments), "segment_ids and segment_embedding go together")
    if position_ids:
        by_place = _rows_of(places, position_ids)
    else:
        sizes().require(
            places.shape[0], ids.shape[1], "the input is longer than position_embedding"
        )
        by_place = cast(crop(places, 0, 0, ids.shape[1]), "float32")
    total = arithmetic("add", _rows_of(words, ids), by_place)
    if segment_ids and segments:
        expect_shape(segment_ids, ids.shape, "segment_ids")
        total = arithmetic("add", total, _rows_of(segments, segment_ids))
    expect_shape(total, (*ids.shape, words.shape[1]), "the sum of the embeddings")
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    if mask:
        expect_shape(mask, ids.shape, "the mask")
        ones = reduced("add", mask, [1], lambda flag: flag.equals(1).astype("int32"))
        lengths = reshape(ones, ids.shape[:1])
    else:
        lengths = compute(ids.shape[:1], lambda _: const(0, "int32"))
    y, total = (as_float16(x) if words.dtype == "float16" else x for x in (y, total))
    return [y, lengths, total]


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_mat_mul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def operand(x: Tensor, is_transposed: int, has_rows_first: int) -> Tensor:
        x = move_axis(x, 0, -2) if has_rows_first else x
        return move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    y = mat_mul(operand(a, transA, transBatchA), operand(b, transB, transBatchB))
    return y if alpha == 1 else arithmetic("mul", y, filled(alpha, y.dtype))
