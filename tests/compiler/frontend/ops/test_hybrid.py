"""The layers of hybrid chat models, each against a NumPy model and against ORT."""

import numpy as np
import pytest

from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.compiler.refusals import assert_refused
from tests.support import (
    Weight,
    assert_close,
    check,
    node_model,
    random,
    run_in_place,
    tvm_session,
)

ORT = {"domain": "com.microsoft"}


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype("float64")))


def assert_gives(model, feeds, *expected, session=None, **options):
    session = session or check(model, feeds, **options)
    for got, want in zip(session.run(None, feeds), expected, strict=True):
        assert_close(got, want.astype(got.dtype))
    return session


def with_free(model, **axes):
    """Each keyword names the size of those axes, in each input of the rank that it comes with."""
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        for name, (axis, *ranks) in axes.items():
            if len(dims) in ranks:
                dims[axis].dim_param = name
    return model


def attention_case(rule, heads, sizes, batch, length, by_row=False, dtype="float32", **node):
    """A model, its feeds, and its two results. `heads` are those of Q, of K and of V."""
    (many, few, states), (depth, width) = heads, sizes
    q, v = random(batch, length, many, depth), random(batch, length, states, width)
    k = random(batch, length, few, depth) / np.float32(np.sqrt(depth))
    past, beta = random(batch, states, depth, width), random(batch, length, states, 1, low=0)
    decay = -random(batch, length, states, depth if by_row else 1, low=0)
    q, k, v, past, decay, beta = (x.astype(dtype) for x in (q, k, v, past, decay, beta))
    packed = [x.reshape(batch, length, np.prod(x.shape[2:])) for x in (q, k, v, decay, beta)]
    operands = *packed[:3], past, packed[3] if "gated" in rule else None
    model, feeds = node_model(
        "LinearAttention",
        *(*operands, packed[4] if "delta" in rule else None),
        **{"outputs": 2, "q_num_heads": many, "kv_num_heads": states, "update_rule": rule, **node},
    )
    widest = max(many, states)
    state, y = past.astype("float64"), np.zeros((batch, length, widest, width))
    for time in range(length):
        key, news = k[:, time].repeat(states // few, 1), v[:, time]
        if "gated" in rule:
            state = state * np.exp(decay[:, time, :, :, None].astype("float64"))
        if "delta" in rule:
            news = beta[:, time] * (news - np.einsum("bhd,bhdw->bhw", key, state))
        state = state + key[..., None] * news[:, :, None].astype("float64")
        query, shared = q[:, time].repeat(widest // many, 1), state.repeat(widest // states, 1)
        y[:, time] = np.einsum("bhd,bhdw->bhw", query, shared) * node.get("scale", depth**-0.5)
    model = with_free(model, batch=(0, 3, 4), length=(1, 3))
    return model, feeds, y.reshape(batch, length, widest * width), state


@pytest.mark.parametrize(
    ("rule", "heads", "sizes", "by_row", "target"),
    [
        ("gated_delta", (2, 2, 2), (32, 128), False, ""),
        ("gated_delta", (2, 1, 4), (7, 83), True, AVX2),
        ("delta", (6, 2, 2), (16, 5), False, ""),
        ("gated", (1, 3, 3), (9, 70), True, ""),
        ("gated", (2, 1, 1), (1, 1), False, SSE2),
        ("linear", (3, 3, 3), (20, 33), False, AVX2),
    ],
)
def test_linear_attention_serves_any_batch_and_length(rule, heads, sizes, by_row, target):
    session = None
    for batch, length in ((2, 19), (1, 1), (3, 0)):
        case = attention_case(rule, heads, sizes, batch, length, by_row, **ORT)
        session = assert_gives(*case, session=session, target=target)
    assert session.report().compiles + session.report().cache_hits == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_onnxs_own_linear_attention(dtype):
    case = attention_case("gated_delta", (4, 2, 2), (8, 24), 2, 5, dtype=dtype, scale=0.5, opset=27)
    assert_gives(*case, session=tvm_session(case[0]))


def test_linear_attention_starts_from_zeros_and_its_heads_may_share_a_rate():
    operands = *(random(2, 3, 16) / 4 for _ in range(3)), None, None, random(2, 3, 1, low=0)
    form = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "delta", "outputs": 2}
    check(*node_model("LinearAttention", *operands, **form, **ORT))


def test_a_linear_attentions_state_is_updated_in_place():
    model, feeds, y, state = attention_case("gated_delta", (2, 2, 2), (16, 80), 2, 3, **ORT)
    session = tvm_session(model)
    assert_close(run_in_place(session, feeds, y1="x3")["y0"], y.astype("float32"))
    assert_close(feeds["x3"], state.astype("float32"))
    assert is_in_place(session, "y1", "x3")


def is_in_place(session, output, state):
    entry = session._provider.partitions[0].compiled.entry
    outputs, inputs = ([port.name for port in ports] for ports in (entry.outputs, entry.inputs))
    return (outputs.index(output), inputs.index(state)) in entry.in_place


@pytest.mark.parametrize(
    ("name", "shape", "complaint"),
    [
        ("x3", (3, 2, 4, 4), "past_state"),
        ("x1", (2, 2, 8), "size of K"),
        ("x4", (2, 1, 2), "decay"),
    ],
)
def test_linear_attention_refuses_sizes_that_do_not_fit(name, shape, complaint):
    model, feeds, *_ = attention_case("gated_delta", (2, 2, 2), (4, 4), 2, 3, **ORT)
    assert_refused(model, feeds, {name: random(*shape)}, complaint)


def conv_case(batch, channels, length, taps, has_state=True, channels_last=0, **node):
    dilation, rng = node.get("dilation", 1), np.random.default_rng(0)
    w, bias = rng.standard_normal((channels, 1, taps), "f"), rng.standard_normal(channels, "f")
    x, past = random(batch, channels, length), random(batch, channels, (taps - 1) * dilation)
    joined = np.concatenate([past * has_state, x], 2).astype("float64")
    y = bias[:, None] + sum(
        w[:, :, tap] * joined[:, :, tap * dilation : tap * dilation + length] for tap in range(taps)
    )
    y = y * sigmoid(y) if node.get("activation") else y
    arrays = x, past, y, joined[:, :, length:]
    if channels_last:
        arrays, node = [each.swapaxes(1, 2).copy() for each in arrays], node | {"channels_last": 1}
    operands = arrays[0], Weight(w), Weight(bias), arrays[1] if has_state else None
    model, feeds = node_model("CausalConvWithState", *operands, outputs=2, **node)
    with_free(model, batch=(0, 3)).graph.input[0].type.tensor_type.shape.dim[
        2 - channels_last
    ].dim_param = "length"
    return model, feeds, *arrays[2:]


@pytest.mark.parametrize(
    ("taps", "form"),
    [
        (4, {"activation": "silu", **ORT}),
        (3, {"dilation": 2, "channels_last": 1, **ORT}),
        (11, {"has_state": False, **ORT}),
        (1, ORT),
        (4, {"activation": "swish", "opset": 27}),
    ],
)
def test_a_causal_convolution_serves_inputs_shorter_than_its_state(taps, form):
    session = None
    for batch, length in ((2, 21), (1, 1), (3, 2)):
        session = assert_gives(*conv_case(batch, 37, length, taps, **form), session=session)
    assert session.report().compiles + session.report().cache_hits == 1


def test_a_causal_convolutions_state_is_updated_in_place():
    model, feeds, y, state = conv_case(2, 37, 1, 4, **ORT)
    session = tvm_session(model)
    assert_close(run_in_place(session, feeds, y1="x3")["y0"], y.astype("float32"))
    assert_close(feeds["x3"], state.astype("float32"), exact=True)
    assert is_in_place(session, "y1", "x3")
    assert_refused(model, feeds, {"x3": random(3, 37, 3)}, "past_state")


def test_the_gate_of_linear_attention_does_not_overflow():
    a, b, bias, scale = random(2, 3, 5) * 100, random(2, 3, 5) * 9, random(5), -random(5, low=0)
    model, feeds = node_model("LinearAttentionGate", a, bias, scale, b, outputs=2, **ORT)
    assert_gives(model, feeds, scale * np.logaddexp(0, (a + bias).astype("float64")), sigmoid(b))


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_a_gated_norm_takes_each_head_alone(activation):
    x, scale, gate = random(2, 3, 5, 7), random(7), random(2, 3, 35)
    y = x / np.sqrt((x.astype("float64") ** 2).mean(-1, keepdims=True) + 1e-3) * scale
    y = y.reshape(gate.shape) * sigmoid(gate) * (gate if activation == "silu" else 1)
    form = {"activation": activation, "epsilon": 1e-3, "symbolic": True, **ORT}
    model, feeds = node_model("GatedRMSNorm", x.reshape(gate.shape), scale, gate, **form)
    assert_gives(model, feeds, y)
    assert_refused(model, feeds, {"x1": random(6)}, "whole heads")


def test_a_gated_sum():
    x, y, gate = random(2, 3, 37), random(2, 3, 37), random(2, 3, 1)
    model, feeds = node_model("GatedAdd", x, y, gate, symbolic=True, **ORT)
    assert_gives(model, feeds, x + y * gate)
    assert_refused(model, feeds, {"x2": random(2, 3, 2)}, "the gate")


@pytest.mark.parametrize(
    ("sections", "form"),
    [
        ([0, 0, 0, 1, 1, 2, 2], {"mrope_section": [3, 2, 2], "scale": 1.5}),
        ([0, 1, 2, 0, 1, 0, 0], {"mrope_section": [4, 2, 1], "mrope_layout": 1, "interleaved": 1}),
    ],
)
def test_each_pair_turns_by_one_of_three_positions(sections, form):
    x, angles = random(2, 5, 3, 20), random(30, 7)
    positions = random(3, 2, 5, dtype="int64", low=0, high=30)
    turn = np.exp(1j * angles[np.moveaxis(positions[sections], 0, -1), np.arange(7)])[:, :, None]
    real, imaginary = (
        (np.s_[0:14:2], np.s_[1:14:2]) if "interleaved" in form else (np.s_[:7], np.s_[7:14])
    )
    y, turned = x.copy(), (x[..., real] + 1j * x[..., imaginary]) * turn * form.get("scale", 1)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    operands = x.reshape(2, 5, 60), positions, Weight(np.cos(angles)), Weight(np.sin(angles))
    form = form | {"num_heads": 3, "rotary_embedding_dim": 14, **ORT}
    model, feeds = node_model("MRotaryEmbedding", *operands, **form)
    assert_gives(model, feeds, y.reshape(2, 5, 60))
    assert_refused(model, feeds, {"x1": positions + 30}, "out of range")
