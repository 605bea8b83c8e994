"""Kernels with fewer items than tasks are split further, and still give ORT's answers."""

import numpy as np
import pytest

from benchmarks.many_cores import trace
from tests.support import Weight, check, node_model, parse, random

THREADS = 32


def widest_round(model, feeds, **options):
    """Checks the answers. Returns the number of rounds, and the tasks of the widest."""
    session = check(model, feeds, feeds, threads=THREADS, **options)
    run = trace(session, feeds, THREADS)
    return len(run.rounds), run.round_sizes.max()


@pytest.mark.parametrize(
    ("op_type", "gates", "batch", "attributes"),
    [("LSTM", 4, 1, {}), ("GRU", 3, 2, {"direction": "bidirectional"})],
)
def test_a_team_shares_a_sequence(op_type, gates, batch, attributes):
    directions, units, times = 1 + bool(attributes), 250, 30
    weights = (Weight(random(directions, gates * units, n) / 16) for n in (8, units))
    lengths = np.array([times - 1, times][:batch], np.int32)
    model, feeds = node_model(
        op_type,
        *(random(times, batch, 8), *weights, None, lengths, random(directions, batch, units)),
        outputs=2,
        hidden_size=units,
        **attributes,
    )
    rounds, tasks = widest_round(model, feeds)
    assert rounds > times and tasks > directions * batch


@pytest.mark.parametrize("window", [-1, 1200])
def test_a_team_shares_a_long_cache(window):
    past = [random(2, 1, 1500, 32) for _ in range(2)]
    lengths = np.array([1499, 40], np.int32), np.array(1500, np.int32)
    model, feeds = node_model(
        "GroupQueryAttention",
        *(random(2, 1, 96), random(2, 1, 32), random(2, 1, 32), *past, *lengths),
        outputs=3,
        num_heads=3,
        kv_num_heads=1,
        local_window_size=window,
        smooth_softmax=1,
        domain="com.microsoft",
    )
    assert widest_round(model, feeds)[0] >= 4


def test_a_team_keeps_the_meaning_of_masks():
    model = parse(
        """g (float[3, n, 32] q, float[3, 32, t] k, float[3, t, 32] v, float[3, 1, t] mask) => (y) {
            s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  is_nan = IsNaN(p)
            w = Where(is_nan, zero, p)  y = MatMul(w, v) }""",
        zero=np.float32(0),
    )
    mask = np.zeros((3, 1, 1100), np.float32)
    mask[0, :, :800] = mask[1] = -np.inf
    feeds = {"q": random(3, 2, 32) / 4, "k": random(3, 32, 1100), "v": random(3, 1100, 32)}
    rounds, tasks = widest_round(model, feeds | {"mask": mask})
    assert rounds == 4 and tasks > 3


@pytest.mark.parametrize("columns", [70, 128])
def test_one_row_by_a_few_deep_panels_is_cut_along_its_depth(columns):
    text = "g (float[n, 3001] x) => (y, z) { p = MatMul(x, w)  y = Tanh(p)  z = MatMul(x, w) }"
    model = parse(text, w=random(3001, columns) / 55)
    assert widest_round(model, {"x": random(1, 3001)})[1] > 2
    check(model, {"x": random(2, 3001)}, {"x": random(0, 3001)}, threads=THREADS)


def test_one_row_of_bytes_is_cut_exactly():
    left, right = random(1, 9000, dtype="uint8", high=256), random(9000, 64, dtype="int8")
    model, feeds = node_model("MatMulInteger", left, Weight(right))
    assert widest_round(model, feeds)[1] > 4
