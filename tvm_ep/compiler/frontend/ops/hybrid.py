"""The layers of hybrid chat models, which keep a state of fixed size in the place of a cache."""

import functools
import math

from tvm_ep.compiler.frontend.ops.elementwise import softplus, swish
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.normalisation import rms_normalization
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import Expr, apply, const, fma, reduce
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.linear_attention import LinearAttention
from tvm_ep.compiler.ir.sizes import Axis, Size, minimum, product, unravel
from tvm_ep.compiler.ir.tensors import (
    as_float16,
    cast,
    compute,
    crop,
    in_row_major,
    move_axis,
    pointwise,
    reshape,
)

_DTYPES = ("float32", "float16")
_MOST_UNROLLED_TAPS = 8
_ONLY_FOR_CUDA = {
    "input_channel_offset": 0,
    "input_channels": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "state_update_capacity": 0,
}
"""Attributes of CausalConvWithState, with the defaults that ORT fills in."""


def _per_head(x: Tensor, heads: Size, what: str) -> Size:
    """The features that each head has of the last axis."""
    features = x.shape[-1] // heads
    sizes().same(features * heads, x.shape[-1], f"the width of {what} and whole heads")
    return features


def _in_type(x: Tensor, dtype: str) -> Tensor:
    return as_float16(x) if dtype == "float16" else x


@lowers("LinearAttention", "com.microsoft.LinearAttention", dtypes=_DTYPES, widens=False)
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 0,  # only a hint
    state_window: int = 0,
) -> list[Tensor]:
    """There is a state for each head of V. Neighbours share a head of Q or K if those are fewer."""
    supported_if(not state_window, "a window of states is not supported")
    expect(q.rank == k.rank == v.rank == 3, "Q, K or V does not have rank 3")
    heads, (batch, length, _) = kv_num_heads, q.shape
    expect(min(q_num_heads, heads) > 0, "a number of heads is not positive")
    expect(q_num_heads % heads == 0 or heads % q_num_heads == 0, "the heads form no whole groups")
    depth, width = _per_head(q, q_num_heads, "Q"), _per_head(v, heads, "V")
    sizes().require(depth, 1, "the heads of Q are empty")
    key_heads = _per_head(k, depth, "K")
    sizes().same(
        heads // key_heads * key_heads, heads, "kv_num_heads and whole groups of K's heads"
    )
    sizes().require(key_heads, 1, "K is empty")
    for x, what in ((k, "K"), (v, "V")):
        expect_shape(x, (batch, length, x.shape[2]), what)
    state = Tensor((batch, heads, depth, width), "float32")
    if past:
        expect_shape(past, state.shape, "past_state")

    members = max(q_num_heads // heads, 1)
    head, time, member, row, column = map(Axis, (batch * heads, length, members, depth, width))
    sequence, number = unravel(head, (batch, heads))
    query_head = (number * members + member) // max(heads // q_num_heads, 1)
    key_head, token = number // (heads // key_heads), (sequence, time)
    factor = rate = None
    if update_rule.startswith("gated"):
        factor = _factors(decay, batch, length, heads, depth)[(*token, number, row)]
    if update_rule.endswith("delta"):
        rate = _rates(beta, batch, length, heads, (*token, number))
    y = Tensor((batch, length, heads, members, width), "float32")
    y.order = tuple(range(y.rank))
    element = sequence, number, row, column
    current().add(
        LinearAttention(
            state[element],
            past[element].astype("float32") if past else const(0, "float32"),
            *(head, time, member, row, column),
            queries=cast(q, "float32")[(*token, query_head * depth + row)],
            keys=cast(k, "float32")[(*token, key_head * depth + row)],
            values=Row(cast(v, "float32")[(*token, number * width + column)], column),
            decay=factor,
            rate=rate,
            scale=scale or 1 / math.sqrt(sizes().fixed(depth, "the head size")),
            output=y[(*token, number, member, column)],
        )
    )
    y = reshape(y, (batch, length, heads * members * width))
    return [_in_type(y, q.dtype), cast(state, (past or q).dtype)]


def _factors(decay: Tensor | None, batch: Size, length: Size, heads: int, depth: Size) -> Tensor:
    """exp(decay) as [batch, time, head, row], where the last size is 1 if a head has one decay."""
    expect(decay is not None and decay.rank == 3, "the update rule needs a decay of rank 3")
    assert decay is not None
    rows = 1 if sizes().usually_equal(decay.shape[2:], [heads]) else depth
    expect_shape(decay, (batch, length, heads * rows), "decay")
    factors = pointwise(lambda x: apply("exp", x.astype("float32")), decay)
    return reshape(factors, (batch, length, heads, rows))


def _rates(
    beta: Tensor | None, batch: Size, length: Size, heads: int, at: tuple[Size, ...]
) -> Expr:
    """The element of beta at a sequence, a time and a head. All heads may share one."""
    expect(beta is not None and beta.rank == 3, "the update rule needs a beta of rank 3")
    assert beta is not None
    count = beta.shape[2]
    expect_shape(beta, (batch, length, count), "beta")
    sizes().same((count - 1) * (count - heads), 0, "the width of beta and 1 or kv_num_heads")
    return cast(beta, "float32")[(*at[:2], minimum(at[2], count - 1))]


@lowers("CausalConvWithState", "com.microsoft.CausalConvWithState", dtypes=_DTYPES, widens=False)
def causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
    **attributes: int,
) -> list[Tensor]:
    """A depthwise convolution over time, whose state holds the inputs before the first."""
    for name, value in sorted(attributes.items()):
        supported_if(value == _ONLY_FOR_CUDA.get(name), f"the attribute {name} is not supported")
    supported_if(ndim == 1 and not state_window, "it has several axes, or a window of states")
    expect(x.rank == 3 or (x.rank > 3 and bool(channels_last)), "the input does not have rank 3")
    expect(w.rank == 3 and dilation > 0, "the weight does not have rank 3, or dilation is below 1")
    taps = sizes().fixed(w.shape[2], "the kernel's size")
    expect(taps > 0, "the kernel is empty")
    time_axis, history = 1 if channels_last else 2, (taps - 1) * dilation
    state_shape = (*x.shape[:time_axis], history, *x.shape[time_axis + 1 :])
    past = past or compute(state_shape, lambda *_: const(0, x.dtype))
    expect_shape(past, state_shape, "past_state")

    # Both results read the joined inputs and not the old state, so the new one may replace it.
    joined = concat(past, x, axis=time_axis)
    present = crop(joined, time_axis, x.shape[time_axis], history)
    by_time = move_axis(joined, time_axis, 1)
    batch, length, channels = x.shape[0], x.shape[time_axis], product(by_time.shape[2:])
    rows = reshape(by_time, (batch, history + length, channels))
    expect_shape(w, (channels, 1, taps), "the weight")
    if bias:
        expect_shape(bias, (channels,), "the bias")
    by_tap = in_row_major(cast(move_axis(w, 0, 2), "float32"))

    def element(sequence: Size, time: Size, channel: Size) -> Expr:
        def factors(tap: Size) -> tuple[Expr, Expr]:
            value = rows[sequence, time + tap * dilation, channel].astype("float32")
            return value, by_tap[0, tap, channel]

        total = bias[channel].astype("float32") if bias else const(0, "float32")
        if taps > _MOST_UNROLLED_TAPS:
            total += reduce("add", [taps], lambda tap: Expr.__mul__(*factors(tap)))
        else:
            total = functools.reduce(lambda y, tap: fma(*factors(tap), y), range(taps), total)
        return total if activation == "none" else swish(total)

    y = compute((batch, length, channels), element)
    return [
        _in_type(reshape(y, x.shape) if channels_last else move_axis(y, 1, 2), x.dtype),
        present,
    ]


@lowers("com.microsoft.LinearAttentionGate", dtypes=_DTYPES)
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    """The decay of each head and, with `b`, its rate."""
    expect(a.rank > 0, "a is a scalar")
    expect_shape(dt_bias, a.shape[-1:], "dt_bias")
    expect_shape(decay_scale, a.shape[-1:], "decay_scale")
    decay = pointwise(lambda x, bias, scale: scale * softplus(x + bias), a, dt_bias, decay_scale)
    if not b:
        return [decay]
    expect_shape(b, a.shape, "b")
    return [decay, pointwise(lambda x: apply("sigmoid", x), b)]


@lowers("com.microsoft.GatedRMSNorm", dtypes=_DTYPES)
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Normalises each run of as many elements as the scale has, and multiplies it by a gate."""
    expect(x.rank > 0 and scale.rank == 1, "X is a scalar, or the scale is not a vector")
    expect_shape(gate, x.shape, "the gate")
    sizes().require(scale.size, 1, "the scale is empty")
    shape = (*x.shape[:-1], _per_head(x, scale.size, "X"), scale.size)
    normalised = rms_normalization(reshape(x, shape), scale, epsilon=epsilon)

    def gated(value: Expr, opening: Expr) -> Expr:
        return value * (apply("sigmoid", opening) if activation == "sigmoid" else swish(opening))

    return reshape(pointwise(gated, normalised, reshape(gate, shape)), x.shape)


@lowers("com.microsoft.GatedAdd", dtypes=_DTYPES)
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    supported_if(not gate_weight, "gate_weight is not supported")
    expect(x.rank > 0, "X is a scalar")
    expect_shape(y, x.shape, "Y")
    expect_shape(gate, (*x.shape[:-1], 1), "the gate")
    return pointwise(lambda a, b, factor: a + b * factor, x, y, gate)
