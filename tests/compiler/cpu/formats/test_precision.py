"""`matmul_precision` is a ceiling on each product's error, whatever its rows hold."""

import numpy as np
import pytest

import tvm_ep
from tests.compiler.fuzz.trial import AVX2, SSE2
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


def test_rows_are_rounded_once_for_all_the_products_that_read_them():
    weights = {name: random(128, 96) for name in "abc"}
    text = "g (float[n, 128] x) => (q, k, v) { q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) }"
    session = tvm_session(parse(text, **weights), matmul_precision="high", weight_dtype="float16")
    assert len(session.report().calls) == 4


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
