"""The attention operators that ORT's transformer optimiser puts into BERT, GPT-2 and their kin."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_ep.compiler.frontend.ops.heads import (
    bias_reader,
    join_heads,
    split_heads,
    split_qkv,
    usual_scale,
)
from tvm_ep.compiler.frontend.ops.linear import mat_mul
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.quantised import mat_mul_integer
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.attention import attend
from tvm_ep.compiler.ir.expr import TRUE, Expr, below, const, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    as_float16,
    cast,
    check,
    compute,
    crop,
    pointwise,
    reshape,
)

_DTYPES = ("float32", "float16")
_LOWEST = float(np.finfo("float32").min)


def _mask_reader(mask: Tensor, batch: Size, length: Size, total: Size) -> Callable[[Shape], Expr]:
    """Whether a key is open to a query, by the index of their score."""
    supported_if(mask.rank in (1, 2, 3), f"a mask of rank {mask.rank} is not supported")
    if mask.rank == 3:
        expect_shape(mask, (batch, length, total), "the mask")
        return lambda index: mask[index[0], index[2], index[3]] > 0
    if mask.rank == 2:
        rows, columns = sizes().broadcast(mask.shape, (batch, total))
        sizes().same(rows, batch, "the batch sizes of the mask and the input")
        sizes().same(columns, total, "the lengths of the mask and the keys")
        if sizes().is_broadcast(mask.shape[1], total):
            return lambda _: TRUE  # ORT ignores a mask that would hide all keys or none
        sizes().same(mask.shape[0], batch, "the batch sizes of the mask and the input")
        return lambda index: mask[index[0], index[3]] > 0
    # Each sequence's end; then its start, or else offsets that only other providers use.
    count = mask.shape[0]
    is_known = (count - batch) * (count - 2 * batch) * (count - 3 * batch - 2)
    sizes().same(is_known, 0, "the size of the mask and all that the batch allows")
    has_starts = below(batch, count) & below(count, 2 * batch + 1)

    def is_open(index: Shape) -> Expr:
        sequence, key = index[0], const(0, "int64") + index[3]
        end, start = (mask[i].astype("int64") for i in (sequence, count - batch + sequence))
        return (key < end) & (key >= where(has_starts, start, 0))

    return is_open


def _masked_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Size,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Tensor:
    """Attention whose masks are added, so a query that may see nothing still gets an average."""
    (batch, heads, length, depth), total = queries.shape, keys.shape[2]
    expect_shape(keys, (batch, heads, total, depth), "K")
    expect_shape(values, (batch, heads, total, values.shape[3]), "V")
    penalties = None
    if mask:
        is_open = _mask_reader(mask, batch, length, total)
        shape = batch, 1, length if mask.rank == 3 else 1, total
        hidden = const(mask_filter_value, "float32")
        penalties = compute(shape, lambda *index: where(is_open(index), 0, hidden))
    if bias:
        read_bias = bias_reader(bias, queries)
        sizes().same(bias.shape[3], total, "the lengths of attention_bias and the keys")

    def score(product: Expr, index: Shape) -> Expr:
        scaled = product * (scale or usual_scale(queries))
        added = penalties[index] if penalties else None
        if unidirectional:  # the last query sees all keys, even if there are more of those
            is_ahead = below(past + index[2], index[3]) & below(index[2], length - 1)
            added = where(is_ahead, _LOWEST, added or const(0, "float32"))
        if bias:
            added = added + read_bias(index) if added else read_bias(index)
        return scaled + added if added else scaled

    return join_heads(attend(queries, keys, values, score))


@lowers("com.microsoft.MultiHeadAttention", dtypes=_DTYPES)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qkv_bias: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor]:
    supported_if(not any(others), "a shared buffer and cache_indirection are not supported")
    supported_if(q.rank == 3 and k and v and k.rank < 5, "packed Q, K and V are not supported")
    assert k and v
    expect(k.rank == v.rank and bool(past_keys) == bool(past_values), "K and V do not go together")
    if qkv_bias:
        value_width = v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]
        expect(qkv_bias.rank == 1, "the bias is not a vector")
        offsets = split_qkv(qkv_bias, (q.shape[2], q.shape[2], value_width))
        # Keys and values that come by head are from a cache, and have had theirs.
        q, k, v = (
            arithmetic("add", x, offset) if x.rank == 3 else x
            for x, offset in zip((q, k, v), offsets, strict=True)
        )
    queries, keys, values = (split_heads(x, num_heads) for x in (q, k, v))
    past: Size = 0
    if past_keys and past_values:
        expect(k.rank == 3 and past_keys.rank == 4, "a past does not go with K and V by head")
        past = past_keys.shape[2]
        keys, values = concat(past_keys, keys, axis=2), concat(past_values, values, axis=2)
    y = _masked_attention(
        *(queries, keys, values, mask, bias, past),
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return [y, keys, values]


def _self_attention(
    packed: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Any,
) -> list[Tensor]:
    """Attention of a projected input. Its past and present hold the keys, and then the values."""
    supported_if(not do_rotary, "do_rotary is not supported")
    supported_if(not past_present_share_buffer, "past_present_share_buffer is not supported")
    expect(packed.rank == 3 and len(qkv_hidden_sizes) in (0, 3), "it needs an input of rank 3")
    widths = tuple(qkv_hidden_sizes) or (packed.shape[2] // 3,) * 3
    queries, keys, values = (split_heads(x, num_heads) for x in split_qkv(packed, widths))
    if mask and mask.rank == 1:
        check(mask, lambda position: position < 0, "mask_index holds {value}, which is negative")
    new_cache = []
    if widths[1] == widths[2]:
        new_cache = [concat(*(reshape(x, (1, *x.shape)) for x in (keys, values)), axis=0)]
    if past:
        expect(past.rank == 5 and bool(new_cache), "the past does not fit K and V")
        new_cache = [concat(past, new_cache[0], axis=3)]
        keys, values = (
            reshape(crop(new_cache[0], 0, i, 1), new_cache[0].shape[1:]) for i in (0, 1)
        )
    y = _masked_attention(
        queries, keys, values, mask, bias, past.shape[3] if past else 0, **masking
    )
    return [y, *new_cache]


def _biased(projected: Tensor, bias: Tensor) -> Tensor:
    expect_shape(bias, projected.shape[-1:], "the bias")
    return arithmetic("add", projected, cast(bias, "float32"))


@lowers("com.microsoft.Attention", dtypes=_DTYPES)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    qkv_bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    past_length: Tensor | None = None,  # only for a shared buffer
    **attributes: Any,
) -> list[Tensor]:
    expect(weights.rank == 2, "the weights are not a matrix")
    packed = mat_mul(x, weights)
    packed = _biased(packed, qkv_bias) if qkv_bias else packed
    return _self_attention(packed, mask, past, bias, **attributes)


@lowers("com.microsoft.QAttention", dtypes=("uint8", "int8"), widens=False)
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    qkv_bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    expect(weights.rank == 2 and weight_scale.rank < 2, "the weights or their scales are misshapen")
    sizes().same(x_scale.size, 1, "the size of input_scale and 1")
    sums = mat_mul_integer(x, weights, x_zero, weight_zero)
    scales = (cast(each, "float32") for each in (reshape(x_scale, ()), weight_scale))
    real = pointwise(lambda total, a, b: total.astype("float32") * (a * b), sums, *scales)
    packed = _biased(real, qkv_bias)
    results = _self_attention(packed, mask, past and cast(past, "float32"), None, **attributes)
    return list(map(as_float16, results)) if qkv_bias.dtype == "float16" else results
