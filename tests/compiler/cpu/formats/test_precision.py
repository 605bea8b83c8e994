"""`matmul_precision` is a ceiling on each product's error, whatever its rows hold."""

import numpy as np
import pytest

import tvm_ep
from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.numerics import DISTRIBUTIONS, draw
from tests.provider.models import session_options
from tests.support import Weight, cpu_session, node_model, parse, random, tvm_session
from tvm_ep.runtime.tuning import tuning_log

CEILINGS = {"high": 1e-3, "medium": 1e-2}


def error(got, want, axis=None):
    return np.max(abs(got - want).max(axis) / abs(want).max(axis))


def product(depth, columns=96):
    w = random(depth, columns)
    return parse(f"g (float[n, {depth}] x) => (y) {{ y = MatMul(x, w) }}", w=w), w


@pytest.mark.parametrize(
    ("precision", "target"),
    [("high", ""), ("medium", ""), ("high", AVX2), ("high", SSE2)],
)
def test_every_kind_of_row_stays_within_the_ceiling_and_apart_from_the_others(precision, target):
    model, w = product(4099)
    session = tvm_session(model, matmul_precision=precision, target=target)

    def run(x):
        return session.run(None, {"x": x})[0]

    x = random(20, 4099)
    x[1] *= 1e30
    x[2] *= 1e-30
    x[3, 7], x[4, -1] = 1e3, -1e8
    x[5] = np.sign(w[:, 0]) * 3  # the sums are as large as they can be
    x[6] = w[:, 1]
    x[7, 300:] = 0
    y = run(x)
    assert 1e-5 < error(y, x.astype("float64") @ w, axis=1) < CEILINGS[precision]

    x[10], x[11, 9], x[12, 4098], x[13, 500] = 0, np.nan, np.inf, -np.inf
    special = run(x)
    np.testing.assert_array_equal(special[:10], y[:10])
    assert not special[10].any()
    assert np.isnan(special[11]).all()
    for row, place in ((12, 4098), (13, 500)):
        is_clear = abs(w[place]) > 1e-2  # a weight that rounds to 0 turns an infinity into NaN
        np.testing.assert_array_equal(special[row][is_clear], (x[row, place] * w[place])[is_clear])
        assert not np.isfinite(special[row]).any()


def recurrence():
    weights = (Weight(random(2, 3 * 64, width) / 9) for width in (100, 64))
    return node_model("GRU", random(5, 2, 100), *weights, hidden_size=64, direction="bidirectional")


def convolution(op_type, channels, shape, **attributes):
    image = [13] * 2 if len(shape) == 4 else [99]
    return node_model(
        op_type, abs(random(2, channels, *image)), Weight(random(*shape)), **attributes
    )


LAYERS = {
    "strided": lambda: convolution("Conv", 65, (64, 65, 3, 3), strides=[2, 2], pads=[1] * 4),
    "grouped": lambda: convolution("Conv", 130, (192, 65, 1, 1), group=2),
    "transposed": lambda: convolution("ConvTranspose", 64, (64, 48, 4, 4), strides=[2, 2]),
    "winograd": lambda: convolution("Conv", 128, (128, 128, 3, 3), pads=[1] * 4),
    "long winograd": lambda: convolution("Conv", 128, (128, 128, 5), pads=[2, 2]),
    "recurrence": recurrence,
}


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "high") for name in LAYERS), ("grouped", "medium"), ("recurrence", "medium")],
)
def test_a_layer_is_narrowed_within_the_ceiling(name, precision):
    model, feeds = LAYERS[name]()
    (got,) = tvm_session(model, matmul_precision=precision).run(None, feeds)
    assert 1e-5 < error(got, cpu_session(model).run(None, feeds)[0]) < CEILINGS[precision]


def with_uneven_channels(x, w):
    """Changes both in place. Their channels run along the first axis."""
    x[7], w[7] = 1000, w[7] * 1e-3
    x[9], w[9] = x[9] * 1e8, 0
    x[11], w[11] = x[11] * 1e-6, w[11] * 1e6
    x[13], w[13] = 0, w[13] * 1e9
    x[15] *= 1e5
    w[15] *= np.where(random(*w[15].shape) > 0, 1e-5, 0)
    x[17] *= 1e-5
    w[17] *= np.where(random(*w[17].shape) > 1, 1e5, 1)


def uneven(op_type, x_shape, w_shape, by_channel, **attributes):
    x, w = random(*x_shape), random(*w_shape)
    with_uneven_channels(*by_channel(x, w))
    return node_model(op_type, x, Weight(w), **attributes)


def uneven_recurrence():
    x, w, state, r = (
        random(4, 3, 70),
        random(2, 256, 70) / 9,
        random(2, 3, 64),
        random(2, 256, 64) / 9,
    )
    with_uneven_channels(x.T, w.T)
    state[1, :, 5], r[1, :, 5] = 1e4, r[1, :, 5] * 1e-4
    operands = x, Weight(w), Weight(r), None, None, state
    return node_model("LSTM", *operands, hidden_size=64, direction="bidirectional")


UNEVEN = {
    "matrix": lambda: uneven("MatMul", (20, 300), (300, 96), lambda x, w: (x.T, w)),
    "one of a stack": lambda: uneven(
        "MatMul", (3, 9, 128), (3, 128, 96), lambda x, w: (x[1].T, w[1])
    ),
    "shared rows": lambda: uneven(
        "MatMul", (9, 128), (3, 128, 96), lambda x, w: (x.T, w.swapaxes(0, 1))
    ),
    "one of the groups": lambda: uneven(
        "Conv",
        (1, 130, 9, 9),
        (192, 65, 3, 3),
        lambda x, w: (x[0, 65:], w[96:].swapaxes(0, 1)),
        group=2,
        strides=[2, 2],
    ),
    "transposed": lambda: uneven(
        "ConvTranspose",
        (1, 128, 9, 9),
        (128, 48, 4, 4),
        lambda x, w: (x[0, 64:], w[64:]),
        group=2,
        strides=[2, 2],
    ),
    "recurrence": uneven_recurrence,
}


@pytest.mark.parametrize(
    ("name", "precision", "target"),
    [
        *((name, "high", "") for name in UNEVEN),
        ("matrix", "medium", ""),
        ("matrix", "medium", AVX2),
    ],
)
def test_huge_channels_with_tiny_weights_and_the_reverse_keep_the_ceiling(name, precision, target):
    model, feeds = UNEVEN[name]()
    (got,) = tvm_session(model, matmul_precision=precision, target=target).run(None, feeds)
    assert 1e-5 < error(got, cpu_session(model).run(None, feeds)[0]) < CEILINGS[precision]


@pytest.mark.parametrize("precision", CEILINGS)
def test_the_error_is_bounded_by_the_largest_terms_even_under_cancellation(precision):
    half = draw("outlier_channels", 150, 96)
    w = np.concatenate([half, -half])
    model = parse("g (float[n, 300] x) => (y) { y = MatMul(x, w) }", w=w)
    session = tvm_session(model, matmul_precision=precision)
    for name in DISTRIBUTIONS:
        x = np.tile(draw(name, 12, 150), 2) * random(12, 300, low=0.999, high=1.001)
        (y,) = session.run(None, {"x": x})
        largest_terms = abs(x.astype("float64")) @ abs(w).max(1, keepdims=True)
        assert (abs(y - x.astype("float64") @ w) <= CEILINGS[precision] * largest_terms).all()


@pytest.mark.parametrize(
    ("precision", "knobs"),
    [
        ("highest", {"gemm float32 m=? n=96 k=128": {"operands": 1}, "layer y": {"precision": 2}}),
        ("medium", {"layer y": {"precision": 0}}),
    ],
)
def test_a_tuning_record_can_only_widen(precision, knobs, monkeypatch):
    monkeypatch.setattr(tuning_log, "knobs_for", lambda *_, **__: knobs)
    (model, w), x = product(128), random(3, 128)
    (y,) = tvm_session(model, matmul_precision=precision).run(None, {"x": x})
    assert error(y, x @ w) < 1e-5


@pytest.mark.parametrize("trust", [True, False])
def test_a_context_model_keeps_its_precision_and_the_cache_keeps_them_apart(trust, tmp_path):
    (model, _), feeds, path = product(128), {"x": random(3, 128)}, tmp_path / "m_ctx.onnx"
    options = session_options({"ep.context_enable": 1, "ep.context_file_path": path})
    high = {"matmul_precision": "High"}
    tvm_ep.InferenceSession(model.SerializeToString(), options, provider_options=high)
    (stored,) = tvm_session(path, trust_context=trust).run(None, feeds)
    np.testing.assert_array_equal(stored, tvm_session(model, **high).run(None, feeds)[0])
    assert (stored != tvm_session(model).run(None, feeds)[0]).any()
