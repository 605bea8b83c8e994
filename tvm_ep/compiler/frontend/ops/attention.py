"""Attention and RotaryEmbedding. The passes fuse the former like any other spelling of it."""

import math

from tvm_ep.compiler.frontend.ops.indexing import gather
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.attention import softmax
from tvm_ep.compiler.ir.expr import Expr, apply, below, const, guarded, lift, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.sizes import Shape, Size
from tvm_ep.compiler.ir.tensors import (
    broadcast_reader,
    check,
    compute,
    move_axis,
    pointwise,
    reduced,
    reshape,
)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """As [batch, head, position, feature]."""
    if x.rank == 4:
        return x
    expect(x.rank == 3 and heads > 0, "an input of rank 3 needs its number of heads")
    width = x.shape[2] // heads
    sizes().same(width * heads, x.shape[2], "the hidden size and whole heads")
    return move_axis(reshape(x, (*x.shape[:2], heads, width)), 1, 2)


def _join_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return reshape(move_axis(x, 1, 2), (batch, length, heads * width))


@lowers("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    valid_keys: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    queries = _split_heads(q, q_num_heads)
    keys, values = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    expect(bool(past_key) == bool(past_value), "past_key and past_value go together")
    expect(not (past_key and valid_keys), "nonpad_kv_seqlen cannot go with a past")
    if past_key and past_value:
        keys, values = concat(past_key, keys, axis=2), concat(past_value, values, axis=2)
    (batch, heads, length, depth), (_, groups, total, _) = queries.shape, keys.shape
    expect_shape(keys, (batch, groups, total, depth), "K")
    expect_shape(values, (batch, groups, total, values.shape[3]), "V")
    sizes().same(heads // groups * groups, heads, "the query heads and whole groups")
    shape = batch, heads, length, total

    def grouped(x: Tensor, matrices: Tensor) -> Tensor:
        by_group = reshape(x, (batch, groups, heads // groups, *x.shape[2:]))
        y = matmul(by_group, reshape(matrices, (batch, groups, 1, *matrices.shape[2:])))
        return reshape(y, (*shape[:3], y.shape[-1]))

    factor = 1 / math.sqrt(sizes().fixed(depth, "the head size")) if scale is None else scale
    scaled = pointwise(lambda x: x * factor, grouped(queries, move_axis(keys, 2, 3)))
    capped = (
        pointwise(lambda x: apply("tanh", x / softcap) * softcap, scaled) if softcap > 0 else scaled
    )
    window = left_window_size, 0 if is_causal else right_window_size
    past = past_key.shape[2] if past_key else 0
    bias = _bias(shape, q.dtype, mask, valid_keys, past, window)
    biased = pointwise(Expr.__add__, capped, bias) if bias else capped
    weights = softmax(biased)
    if bias:  # a query that may see nothing gives zeros
        most_open = reduced("max", bias, [3])
        weights = pointwise(lambda p, b: where(b.equals(-math.inf), 0, p), weights, most_open)
    y = grouped(weights, values)
    shown = (scaled, capped, biased, weights)[qk_matmul_output_mode]
    return [y if q.rank == 4 else _join_heads(y), keys, values, shown]


def _bias(
    shape: Shape,
    dtype: str,
    mask: Tensor | None,
    valid_keys: Tensor | None,
    past: Size,
    window: tuple[int, int],
) -> Tensor | None:
    """What is added to the scores. `window` is how far back and ahead a query sees, or -1."""
    if not mask and not valid_keys and window == (-1, -1):
        return None
    batch, _, length, total = shape
    hidden = const(-math.inf, dtype)
    outer: tuple[Size, ...] = (batch if valid_keys else 1, 1, length)
    if valid_keys:
        expect_shape(valid_keys, (batch,), "nonpad_kv_seqlen")
        check(valid_keys, lambda n: (n < 0) | (n > total), "nonpad_kv_seqlen holds {value}")
    if mask:
        expect(0 < mask.rank <= 4, "the mask's rank is not from 1 to 4")
        sizes().require(total, mask.shape[-1], "the mask is longer than the keys")
        for actual, full in zip(sizes().broadcast(shape[:3], mask.shape[:-1]), shape, strict=False):
            sizes().same(actual, full, "the sizes of the mask and the scores")
        outer = sizes().broadcast(outer, mask.shape[:-1])
        read = broadcast_reader(mask, (*outer, mask.shape[-1]))

    def element(image: Size, head: Size, query: Size, key: Size) -> Expr:
        value = const(0, dtype)
        if mask:
            given = read((image, head, query, key))
            given = where(given, value, hidden) if mask.dtype == "bool" else given.astype(dtype)
            value = guarded(below(key, mask.shape[-1]), given, hidden)
        ahead = lift(key - query) - (valid_keys[image] - length if valid_keys else past)
        for limit, distance in zip(window, (-ahead, ahead), strict=True):
            value = where(distance > limit, hidden, value) if limit >= 0 else value
        return where(valid_keys[image] > key, value, hidden) if valid_keys else value

    return compute((*outer, total), element)


@lowers("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    by_head = _split_heads(x, num_heads)
    batch, _, length, width = by_head.shape
    half = (rotary_embedding_dim or width) // 2
    sizes().require(width, 2 * half, "rotary_embedding_dim is larger than a head")
    if positions:
        check(positions, lambda position: position < 0, "position {value} is negative")
        cos, sin = gather(cos, positions), gather(sin, positions)
    for table in (cos, sin):
        expect_shape(table, (batch, length, half), "a cache of angles")

    def element(image: Size, head: Size, position: Size, i: Size) -> Expr:
        def rotated(pair: Size, partner: Size, sign: Expr | int) -> Expr:
            own, other = (by_head[image, head, position, j] for j in (i, partner))
            return own * cos[image, position, pair] + other * sin[image, position, pair] * sign

        if interleaved:
            value = rotated(i // 2, i + 1 - 2 * (i % 2), lift(2 * (i % 2) - 1, x.dtype))
        else:
            value = guarded(
                below(i, half), rotated(i, i + half, -1), rotated(i - half, i - half, 1)
            )
        return guarded(below(i, 2 * half), value, by_head[image, head, position, i])

    y = compute(by_head.shape, element)
    return y if x.rank == 4 else _join_heads(y)
