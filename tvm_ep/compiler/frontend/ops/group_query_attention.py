"""ORT's GroupQueryAttention: one layer of a chat model, with its cache of keys and values."""

from collections.abc import Callable
from typing import Any

from tvm_ep.compiler.frontend.ops.caches import CacheLevels, SlidingCache, WholeCache
from tvm_ep.compiler.frontend.ops.heads import (
    bias_reader,
    join_heads,
    soft_capped,
    split_heads,
    split_qkv,
    usual_scale,
)
from tvm_ep.compiler.frontend.ops.operands import as_sizes, expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.ops.rotation import RowOfAngles, looked_up, rotate
from tvm_ep.compiler.ir.attention import Pieced, attend
from tvm_ep.compiler.ir.expr import Expr, as_index, below, clamp, const, guarded
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, maximum, minimum
from tvm_ep.compiler.ir.tensors import as_float16, cast, check, compute, replaced, reshape

_EPSILONS = {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}  # of inputs that are refused


@lowers("com.microsoft.GroupQueryAttention", dtypes=("float32", "float16"), widens=False)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    masked: Callable[[Expr, Size, Size, Size], Expr] | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    """`masked` is no attribute. It changes a score by its head, query and key."""
    supported_if(not any(others), "its inputs after v_scale are not supported")
    unknown = sorted(attributes.keys() - {"qk_output"} - _EPSILONS)
    supported_if(not unknown, f"the attribute {', '.join(unknown)} is not supported")
    expect(bool(past_keys) == bool(past_values), "past_key and past_value go together")
    queries, keys, values = _by_head(q, k, v, num_heads, kv_num_heads)
    batch, _, length, _ = queries.shape
    added = keys.shape[2]  # 0 in a layer that reads another's cache
    if past_keys and not sliding_window_cache:
        sizes().same(added * (added - length), 0, "the lengths of Q and of a K that is not empty")
    else:
        sizes().same(added, length, "the lengths of Q and K")

    room = past_keys.shape[2] if past_keys else 0
    total = _total_length(total_sequence_length, length)
    longest = capacity = maximum(room, total)
    if sliding_window_cache:
        expect(local_window_size > 0 and causal == 1, "a sliding cache needs a causal window")
        sizes().require(room, local_window_size, "the cache is smaller than local_window_size")
    else:
        sizes().require(room + added, total, "total_sequence_length exceeds the past and input")
    read_bias = bias and bias_reader(bias, queries)
    expect(not do_rotary or bool(cos and sin), "do_rotary needs cos_cache and sin_cache")
    for name, table, axis in (
        ("cos_cache", cos if do_rotary else None, 0),
        ("attention_bias", bias, 3),
    ):
        if table:
            sizes().require(table.shape[axis], total, f"{name} is shorter than the sequence")
            longest = minimum(longest, table.shape[axis])
    has_past = minimum(total - length, 1)  # a first prompt ignores whatever the cache holds
    valid = _valid_lengths(seqlens_k, batch, maximum(has_past * length, 1), longest)

    def past(sequence: Size) -> Size:
        return maximum(has_past * (valid(sequence) - length), 0)

    def kept(sequence: Size) -> Size:
        """The rows of the cache that come before the new ones."""
        if added == length:
            return past(sequence)
        return maximum(past(sequence), valid(sequence) * (1 - minimum(added, 1)))

    if do_rotary and cos and sin:
        row_of = _angle_rows(positions, cos, (batch, length), past, has_past)
        queries, keys = (rotate(x, cos, sin, row_of, rotary_interleaved) for x in (queries, keys))
    cache: WholeCache | SlidingCache = WholeCache(capacity, kept)
    if sliding_window_cache:
        cache = SlidingCache(room, past, valid, local_window_size)
    is_quantised = (k_quant_type, v_quant_type) != ("NONE", "NONE")
    if is_quantised:
        is_usual = past_keys and q.dtype == "float32" and kv_cache_bit_width == 8
        supported_if(is_usual, "a quantised cache needs a past of 8 bits, and float32 queries")
        expect(k_quant_type == v_quant_type, "k_quant_type and v_quant_type differ")
        key_levels = CacheLevels.of(key_scale, k_quant_type, keys, "k_scale")
        value_levels = CacheLevels.of(value_scale, v_quant_type, values, "v_scale")
        queries, keys, values = (
            key_levels.scaled(queries),
            key_levels.rounded(keys),
            value_levels.rounded(values),
        )
    else:
        supported_if(not key_scale and not value_scale, "it has scales for a cache of floats")
        keys, values = cast(keys, q.dtype), cast(values, q.dtype)
    every_key, keys = _appended(cache, past_keys, keys)
    every_value, values = _appended(cache, past_values, values)

    def score(product: Expr, index: Shape) -> Expr:
        capped = soft_capped(product * (scale or usual_scale(queries)), softcap)
        position = cache.first_position(index[0]) + index[3]
        if masked:
            return masked(capped, index[1], past(index[0]) + index[2], position)
        return capped + read_bias(replaced(index, 3, position)) if read_bias else capped

    has_sink = bool(sinks) or smooth_softmax == 1

    def visible(sequence: Size, position: Size) -> tuple[Size, Size]:
        end = past(sequence) + (position + 1 if causal else length)
        if softcap or has_sink or q.dtype == "float16":
            end = minimum(end, valid(sequence))  # here ORT's window stops where the padding starts
        first = maximum(end - local_window_size, 0) if local_window_size >= 0 else 0
        offset = cache.first_position(sequence)
        return maximum(first - offset, 0), maximum(minimum(end, valid(sequence)) - offset, 0)

    def sink(head: Size) -> Expr:
        return sinks[head].astype("float32") if sinks else const(0, "float32")

    if sinks:
        expect_shape(sinks, (num_heads,), "head_sink")
    seen = minimum(total, local_window_size + length) if local_window_size >= 0 else total
    any_sink = sink if has_sink else None
    y = attend(
        queries, every_key, every_value, score, visible=visible, sink=any_sink, usual_keys=seen
    )
    y = value_levels.scaled(y) if is_quantised else y
    return [as_float16(join_heads(y)) if q.dtype == "float16" else join_heads(y), keys, values]


def _by_head(
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, groups: int
) -> list[Tensor]:
    """The new queries, keys and values, in float32."""
    expect(q.rank == 3 and bool(k) == bool(v), "it needs Q, K and V of rank 3, apart or packed")
    expect(groups > 0 and heads % groups == 0, "num_heads is no multiple of kv_num_heads")
    if k and v:
        expect(k.rank == 3, "K does not have rank 3")
        for x in (k, v):
            expect_shape(x, (q.shape[0], k.shape[1], q.shape[2] // heads * groups), "K or V")
        parts = [cast(x, "float32") for x in (q, k, v)]
    else:
        size = q.shape[2] // (heads + 2 * groups)
        parts = split_qkv(cast(q, "float32"), (heads * size, groups * size, groups * size))
    return list(map(split_heads, parts, (heads, groups, groups)))


def _total_length(given: Tensor, length: Size) -> Size:
    sizes().same(given.size, 1, "the size of total_sequence_length and 1")
    (total,) = as_sizes(given, "total_sequence_length")
    sizes().require(total, maximum(length, 1), "total_sequence_length is below the input's length")
    return total


def _valid_lengths(
    last: Tensor, batch: Size, shortest: Size, longest: Size
) -> Callable[[Size], Size]:
    """Reads each sequence's length after this run, from the position of its last token."""
    sizes().same(last.size, batch, "the size of seqlens_k and the batch")
    last = reshape(last, (batch,))

    def is_bad(position: Expr) -> Expr:
        return (position.astype("int64") < shortest - 1) | (position.astype("int64") >= longest)

    check(last, is_bad, "seqlens_k holds {value}, which does not fit the input and the cache")
    return lambda sequence: as_index(clamp(last[sequence].astype("int64") + 1, shortest, longest))


def _angle_rows(
    given: Tensor | None, cos: Tensor, shape: Shape, past: Callable[[Size], Size], has_past: Size
) -> RowOfAngles:
    expect(cos.rank == 2, "cos_cache is not a matrix")
    if given is None:
        return lambda sequence, position: (past(sequence) + position,)
    expect(given.rank == 2, "position_ids is not a matrix")
    sizes().same(given.shape[0], shape[0], "the batch sizes of position_ids and the input")
    sizes().require(given.shape[1], shape[1], "position_ids is shorter than the input")
    # A first prompt counts on from the first element.
    positions = compute(
        shape, lambda b, s: guarded(below(0, has_past), given[b, s], given[0, 0] + s)
    )
    return looked_up(positions, cos)


def _appended(
    cache: WholeCache | SlidingCache, old: Tensor | None, new: Tensor
) -> tuple[Tensor | Pieced, Tensor]:
    if old is None:
        return new, new
    supported_if(old.dtype == new.dtype, f"a cache of {old.dtype} is not supported here")
    expect(old.rank == 4, "a past does not have rank 4")
    expect_shape(old, replaced(new.shape, 2, old.shape[2]), "a past")
    return cache.append(old, new)
