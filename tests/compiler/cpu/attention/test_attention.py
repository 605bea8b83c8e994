import numpy as np
import pytest

from benchmarks.closeness import assert_close
from tests.compiler.fuzz.trial import AVX2
from tests.support import check, cpu_session, node_model, parse, random, strategies, tvm_session

MASKED = """
g (float[1, 2, s, 20] q, float[1, 2, t, 20] k, float[1, 2, t, 20] v, {kind}[s, t] mask)
  => (float[1, 2, s, 20] y) {{
    kt = Transpose<perm = [0, 1, 3, 2]>(k)
    products = MatMul(q, kt)
    scaled = Div(products, root)
    scores = {masking}
    p = Softmax(scores)
    y = MatMul(p, v)
}}"""
LOWEST = np.finfo("float32").min


def masked_model(hidden):
    """With None, the mask selects. Otherwise it is added, and holds that number where it hides."""
    if hidden is None:
        text = MASKED.format(kind="bool", masking="Where(mask, scaled, lowest)")
    else:
        text = MASKED.format(kind="float", masking="Add(scaled, mask)")
    return parse(text, root=np.float32(4), lowest=LOWEST)


def masked_feeds(is_open, hidden):
    queries, keys = is_open.shape
    feeds = {name: random(1, 2, queries if name == "q" else keys, 20) for name in "qkv"}
    return feeds | {"mask": is_open if hidden is None else np.where(is_open, 0, hidden).astype("f")}


@pytest.mark.parametrize("hidden", [None, -10000, -np.inf])
def test_keys_that_a_mask_hides_are_skipped_only_where_that_changes_nothing(hidden):
    causal = np.tri(70, 100, 10, dtype=bool)
    left_padded = causal & (np.arange(100) >= 20)  # its first rows see nothing
    with_a_late_key = causal | (np.arange(100) == 98) & (np.arange(70) == 3)[:, None]
    masks = causal, left_padded, with_a_late_key, causal[:3], causal[:1, :37], causal[:, :0]
    runs = [masked_feeds(mask, hidden) for mask in masks]
    for name, value in (("k", np.nan), ("v", np.nan), ("v", np.inf), ("k", 1e6), ("q", np.nan)):
        runs.append(masked_feeds(causal, hidden))
        runs[-1][name][0, 1, -1, 0] = value
    session = check(masked_model(hidden), *runs)
    assert "skipped keys" in strategies(session)
    assert len(session.report().calls) == 1


@pytest.mark.parametrize("queries", [2, 30])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_padding_beyond_the_valid_keys_is_never_read(queries, is_causal):
    q, k, v = random(2, 4, queries, 8), random(2, 2, 50, 8), random(2, 2, 50, 8)
    valid = np.array([33, 0])
    model, feeds = node_model(
        "Attention", q, k, v, None, None, None, valid, is_causal=is_causal, opset=24
    )
    session = check(model, feeds)
    (expected,) = session.run(None, feeds)
    for cache in (k, v):
        cache[0, :, 33:] = cache[1] = np.nan
    assert_close(session.run(None, feeds)[0], expected, exact=True)


@pytest.mark.parametrize("target", ["", AVX2])
def test_heads_that_repeat_a_key_head_are_computed_together(target):
    model = parse(
        """g (float[b, 6, s, 24] q, float[b, 2, 1, 24, t] k, float[b, 2, 1, t, 24] v) => (y) {
            wide_k = Expand(k, repeats)
            wide_v = Expand(v, repeats)
            kt = Reshape(wide_k, key_shape)
            values = Reshape(wide_v, value_shape)
            scores = MatMul(q, kt)
            p = Softmax(scores)
            y = MatMul(p, values)
        }""",
        repeats=np.array([1, 1, 3, 1, 1]),
        key_shape=np.array([0, 6, 24, -1]),
        value_shape=np.array([0, 6, -1, 24]),
    )
    runs = [
        {"q": random(2, 6, s, 24), "k": random(2, 2, 1, 24, t), "v": random(2, 2, 1, t, 24)}
        for s, t in ((1, 150), (4, 7), (19, 33))
    ]
    check(model, *runs, target=target)


def test_a_static_count_of_queries_shows_the_shared_heads():
    model, feeds = node_model(
        "Attention", random(1, 8, 1, 16), random(1, 2, 40, 16), random(1, 2, 40, 16), opset=23
    )
    session = tvm_session(model)
    session.run(None, feeds)
    assert [call.workload for call in session.report().calls] == [
        "attention float32 queries=4 keys=40 k=16 v=16"
    ]


@pytest.mark.skipif(not AVX2, reason="elsewhere 16 bits are no faster, and are not used")
@pytest.mark.parametrize(
    ("target", "form"), [("", {"is_causal": 1, "left_window_size": 150}), (AVX2, {})]
)
def test_long_sequences_in_16_bits(target, form):
    def draw(length):
        return {f"x{i}": random(1, 1, length, 64) for i in range(3)}

    model = node_model("Attention", *draw(1).values(), opset=25, symbolic=True, **form)[0]
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[3].dim_value = 64
    exact = tvm_session(model, target=target)
    alone, shared = (
        tvm_session(model, threads=n, target=target, matmul_precision="high") for n in (1, 2)
    )

    def error(feeds):
        expected, actual, again = (s.run(None, feeds)[0] for s in (exact, alone, shared))
        assert_close(again, actual, exact=True)
        return np.abs(actual - expected).max() / np.abs(expected).max()

    assert error(draw(20)) < 1e-6  # where rounding would not pay
    q, k, v = (feeds := draw(500)).values()
    assert 1e-5 < error(feeds) < 1e-3
    with_outliers = q.copy(), k.copy(), v.copy()
    with_outliers[1][0, 0, 0] *= 4  # a key that takes most of some queries' weight
    with_outliers[2][0, 0, :, 5] *= 1000
    for operands in (with_outliers, (q * 1e-30, k * 1e30, v * 1e30), (q * 0, k, v * 1e-30)):
        assert error(dict(zip(feeds, operands, strict=True))) < 1e-3
    q[0, 0, 3, 0], k[0, 0, 490, 1], v[0, 0, 300, 2] = np.inf, np.nan, np.inf
    expected, actual = (s.run(None, feeds)[0] for s in (exact, alone))
    assert not np.isfinite(actual[0, 0, 3]).any()
    assert not np.isfinite(actual[0, 0, 490:]).any()
    assert not np.isfinite(actual[0, 0, 300:450, 2]).any()
    assert np.isfinite(actual[..., 3:][np.isfinite(expected[..., 3:])]).all()


def hidden_by(kind):
    """A model of attention, the feeds of its mask, and the keys that the first 300 queries miss."""
    valid = np.broadcast_to(np.arange(512) < 300, (512, 512))
    arguments, attributes = {
        "added": ([np.where(valid, 0, -1e9).astype("f")], {}),
        "selected on the left": ([valid[:, ::-1].copy()], {}),
        "causal": ([], {"is_causal": 1}),
    }[kind]
    operands = (random(1, 1, 512, 64) for _ in range(3))
    hidden = np.s_[:212] if "left" in kind else np.s_[300:]
    return *node_model("Attention", *operands, *arguments, opset=23, **attributes), hidden


@pytest.mark.skipif(not AVX2, reason="elsewhere 16 bits are no faster, and are not used")
@pytest.mark.parametrize("kind", ["added", "selected on the left", "causal"])
def test_in_16_bits_neither_hidden_keys_nor_uneven_channels_break_the_ceiling(kind):
    model, feeds, hidden = hidden_by(kind)
    reference, session = cpu_session(model), tvm_session(model, matmul_precision="high")

    def error(q=1, k=1, v=1):
        scaled = feeds | {f"x{i}": feeds[f"x{i}"] * factor for i, factor in enumerate((q, k, v))}
        expected, actual = (s.run(None, scaled)[0][0, 0, :300] for s in (reference, session))
        return np.abs(actual - expected).max() / np.abs(expected).max()

    assert 1e-5 < error() < 1e-3
    for size in (3, 30, 1e4):
        by_key, by_channel = np.ones((512, 1), "f"), np.ones(64, "f")
        by_key[hidden] = by_channel[5] = size
        assert error(v=by_key) < 1e-3
        assert error(k=by_key) < 1e-3
        assert error(q=by_channel, k=1 / by_channel) < 1e-3
        assert error(q=1 / by_channel, k=by_channel) < 1e-3
