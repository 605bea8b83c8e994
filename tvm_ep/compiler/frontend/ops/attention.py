"""ONNX's Attention."""

import math
from collections.abc import Callable

from tvm_ep.compiler.frontend.ops.heads import join_heads, soft_capped, split_heads, usual_scale
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.attention import attend, softmax
from tvm_ep.compiler.ir.expr import Expr, as_index, below, clamp, const, guarded, reduce, where
from tvm_ep.compiler.ir.graph import MOST_ELEMENTS, Tensor, sizes
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.sizes import Shape, Size, maximum, minimum
from tvm_ep.compiler.ir.tensors import (
    as_float16,
    broadcast_reader,
    cast,
    check,
    compute,
    move_axis,
    reshape,
)

Visible = Callable[[Size, Size], tuple[Size, Size]]


@lowers("Attention", widens=False)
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
    outputs: tuple[bool, ...],
) -> list[Tensor]:
    # Only the queries are widened: the keys and values may be a long cache.
    queries = split_heads(cast(q, "float32") if q.dtype == "float16" else q, q_num_heads)
    keys, values = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    expect(bool(past_key) == bool(past_value), "past_key and past_value go together")
    expect(not (past_key and valid_keys), "nonpad_kv_seqlen cannot go with a past")
    if past_key and past_value:
        keys, values = concat(past_key, keys, axis=2), concat(past_value, values, axis=2)
    (batch, heads, length, depth), (_, groups, total, _) = queries.shape, keys.shape
    expect_shape(keys, (batch, groups, total, depth), "K")
    expect_shape(values, (batch, groups, total, values.shape[3]), "V")
    sizes().same(heads // groups * groups, heads, "the query heads and whole groups")
    shape = batch, heads, length, total

    window = left_window_size, 0 if is_causal else right_window_size
    visible = _visible(shape, valid_keys, past_key.shape[2] if past_key else 0, window)
    bias = mask and _bias(shape, queries.dtype, mask)
    factor = usual_scale(queries) if scale is None else scale

    def within_sight(value: Expr, index: Shape) -> Expr:
        first, end = visible(index[0], index[2])
        is_seen = ~below(index[3], first) & below(index[3], end)
        return guarded(is_seen, value, -math.inf)

    def score(product: Expr, index: Shape) -> Expr:
        capped = soft_capped(product * factor, softcap)
        return capped + bias[index] if bias else capped

    def most_open(*row: Size) -> Expr:
        zero = const(0, queries.dtype)
        return reduce(
            "max", [total], lambda j: within_sight(bias[(*row, j)] if bias else zero, (*row, j))
        )

    openness = compute((batch, bias.shape[1] if bias else 1, length), most_open)

    def probability(weight: Expr, index: Shape) -> Expr:
        """The weight of a value, which is 0 for a query that may see nothing."""
        return where(openness[index[:3]].equals(-math.inf), 0, weight)

    weighting = probability if bias else lambda weight, _: weight
    y = attend(queries, keys, values, score, visible=visible, probability=weighting)
    results = [y if q.rank == 4 else join_heads(y), keys, values]
    if any(outputs[3:]):
        products = _products(queries, cast(keys, queries.dtype))
        biased = compute(shape, lambda *i: within_sight(score(products[i], i), i))
        weights = softmax(biased)
        shown: tuple[Callable[..., Expr], ...] = (
            lambda *i: products[i] * factor,
            lambda *i: soft_capped(products[i] * factor, softcap),
            lambda *i: biased[i],
            lambda *i: probability(weights[i], i),
        )
        results.append(compute(shape, shown[qk_matmul_output_mode]))
    return [as_float16(x) if q.dtype == "float16" and x.dtype == "float32" else x for x in results]


def _products(queries: Tensor, keys: Tensor) -> Tensor:
    (batch, heads, length, depth), (_, groups, total, _) = queries.shape, keys.shape
    by_group = reshape(queries, (batch, groups, heads // groups, length, depth))
    y = matmul(by_group, reshape(move_axis(keys, 2, 3), (batch, groups, 1, depth, total)))
    return reshape(y, (batch, heads, length, total))


def _visible(
    shape: Shape, valid_keys: Tensor | None, past: Size, window: tuple[int, int]
) -> Visible:
    """The range of keys that each query sees. `window` is how far back and ahead, or -1."""
    batch, _, length, total = shape
    back, ahead = (min(limit, MOST_ELEMENTS) for limit in window)
    if valid_keys:
        expect_shape(valid_keys, (batch,), "nonpad_kv_seqlen")
        check(valid_keys, lambda n: (n < 0) | (n > total), "nonpad_kv_seqlen holds {value}")

    def visible(sequence: Size, query: Size) -> tuple[Size, Size]:
        valid = as_index(clamp(valid_keys[sequence], 0, total)) if valid_keys else total
        position = query + (valid - length if valid_keys else past)
        first = maximum(position - back, 0) if back >= 0 else 0
        return first, minimum(maximum(position + ahead + 1, 0), valid) if ahead >= 0 else valid

    return visible


def _bias(shape: Shape, dtype: str, mask: Tensor) -> Tensor:
    """What a mask adds to the scores. It has their rank, and a size of 1 where it is broadcast."""
    expect(0 < mask.rank <= 4, "the mask's rank is not from 1 to 4")
    sizes().require(shape[3], mask.shape[-1], "the mask is longer than the keys")
    for actual, full in zip(sizes().broadcast(shape[:3], mask.shape[:-1]), shape, strict=False):
        sizes().same(actual, full, "the sizes of the mask and the scores")
    outer = sizes().broadcast((1, 1, 1), mask.shape[:-1])
    outer = tuple(
        1 if sizes().is_broadcast(n, full) else n for n, full in zip(outer, shape, strict=False)
    )
    read, hidden = broadcast_reader(mask, (*outer, mask.shape[-1])), const(-math.inf, dtype)

    def element(*index: Size) -> Expr:
        given = read(index)
        given = where(given, 0, hidden) if mask.dtype == "bool" else given.astype(dtype)
        return guarded(below(index[3], mask.shape[-1]), given, hidden)

    return compute((*outer, shape[3]), element)
