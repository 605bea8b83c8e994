"""Any knobs give right answers, at sizes that span several tiles, blocks and tasks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.channel_orders import channels
from tests.compiler.fuzz.scale import compiles
from tests.compiler.fuzz.trial import draw_options
from tests.support import Weight, check, node_model, parse, random
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.knobs import SPACES


def size(rng, low, high):
    return int(rng.integers(low, high + 1))


def convolution(rng):
    rank, groups = size(rng, 1, 2), int(rng.choice([1, 1, 2]))
    kernel = [int(rng.choice([1, 3, 3, 3, 5, 7])) for _ in range(rank)]
    channels, filters = size(rng, 16, 70), size(rng, 16, 70)
    image = [size(rng, 14, 400 if rank == 1 else 36) for _ in range(rank)]
    return node_model(
        "Conv",
        random(size(rng, 1, 2), groups * channels, *image),
        Weight(random(groups * filters, channels, *kernel)),
        Weight(random(groups * filters)),
        group=groups,
        strides=[int(rng.choice([1, 1, 1, 2]))] * rank,
        dilations=[int(rng.choice([1, 1, 2]))] * rank,
        pads=[size(rng, 0, 3) for _ in range(2 * rank)],
        symbolic=rng.random() < 0.5,
    )


def product(rng):
    rows, depth, columns = int(rng.choice([1, 2, 3, 7, 301])), size(rng, 1, 1300), size(rng, 1, 150)
    model = parse(
        f"g (float[n, {depth}] x) => (y) {{ p = MatMul(x, w)  y = Gelu(p) }}",
        w=random(depth, columns) / 30,
    )
    return model, {"x": random(rows, depth)}


def attention(rng):
    queries, keys, depth = size(rng, 1, 130), size(rng, 1, 130), size(rng, 2, 70)
    model = parse(
        f"""g (float[3, q, {depth}] query, float[3, k, {depth}] key, float[3, k, 20] value)
              => (y) {{
            turned = Transpose<perm=[0, 2, 1]>(key)  scores = MatMul(query, turned)
            weights = Softmax(scores)  y = MatMul(weights, value) }}"""
    )
    shapes = {"query": (queries, depth), "key": (keys, depth), "value": (keys, 20)}
    return model, {name: random(3, *shape) for name, shape in shapes.items()}


def recurrence(rng):
    units, batch = size(rng, 1, 90), int(rng.choice([1, 2, 9]))
    weights = (Weight(random(2, 4 * units, width) / 9) for width in (12, units))
    attributes = {"hidden_size": units, "direction": "bidirectional"}
    return node_model("LSTM", random(11, batch, 12), *weights, **attributes)


@pytest.mark.parametrize("make", [convolution, product, attention, recurrence])
@compiles(3)
@given(seed=st.integers(0, 2**32))
@channels("last")
def test_any_knobs_give_the_answers_of_ort(make, seed):
    rng = np.random.default_rng(seed)
    (model, feeds), options = make(rng), draw_options(rng)
    calls = check(model, feeds, **options).report().calls
    knobs = {
        workload: {name: int(rng.choice(values)) for name, values in SPACES[family].items()}
        for workload in sorted({call.workload for call in calls} - {""})
        for family in workload.split()[:1]
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning_log, "knobs_for", lambda *_: knobs)
        assert check(model, feeds, **options).report().tuned_kernels > 0
