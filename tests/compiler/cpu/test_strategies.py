"""A tuning record may ask for any strategy that the backend lists, and the report names it."""

import pytest

from tests.support import Weight, check, node_model, parse, random, strategies
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.knobs import STRATEGIES


def masked_attention():
    text = """g (float[2, 40, 8] q, float[2, 8, 50] k, float[2, 50, 8] v, float[50] mask) => (y) {
        products = MatMul(q, k)  scores = Add(products, mask)
        weights = Softmax(scores)  y = MatMul(weights, v) }"""
    shapes = {"q": (2, 40, 8), "k": (2, 8, 50), "v": (2, 50, 8), "mask": (50,)}
    return parse(text), {name: random(*shape) for name, shape in shapes.items()}


def convolution(op_type, filters, **attributes):
    return node_model(op_type, random(1, 32, 12, 13), Weight(random(*filters)), **attributes)


# A model, the knob, and the strategies that its values must lead to between them.
CASES = {
    "transposition": (
        lambda: node_model("Transpose", random(40, 50)),
        "strategy",
        {"squares", "vectors"},
    ),
    "concatenation": (
        lambda: node_model("Concat", random(2, 900), random(2, 700), axis=1),
        "strategy",
        {"boxes", "vectors"},
    ),
    "reduction": (
        lambda: node_model("ReduceSum", random(40, 300), [0]),
        "strategy",
        {"column reductions", "vectors"},
    ),
    "pool": (
        lambda: node_model("MaxPool", random(1, 2, 9, 40), kernel_shape=[3, 3], pads=[1] * 4),
        "strategy",
        {"sliding window", "vectors"},
    ),
    "product": (
        lambda: node_model("MatMul", random(5, 70), random(70, 9)),
        "strategy",
        {"packed", "streamed", "vectors"},
    ),
    "attention": (masked_attention, "strategy", {"all keys", "skipped keys"}),
    "convolution": (lambda: convolution("Conv", (24, 32, 2, 2)), "planes", {"packed", "planes"}),
    "depthwise": (
        lambda: convolution("Conv", (32, 1, 3, 3), group=32),
        "planes",
        {"depthwise", "planes"},
    ),
    "transposed": (
        lambda: convolution("ConvTranspose", (32, 16, 4, 4), strides=[2, 2]),
        "planes",
        {"packed", "planes"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_listed_strategy_can_be_chosen_and_is_right(name, monkeypatch):
    make, knob, expected = CASES[name]
    model, feeds = make()
    (partition,) = check(model, feeds)._provider.partitions
    listed = {
        (call.workload, value)
        for call in partition.latest_run()[0].calls
        for each in call.candidates
        if each.knob == knob
        for value in each.values
    }
    seen = set()
    for workload, value in listed:
        knobs = {workload: {knob: value}}
        monkeypatch.setattr(tuning_log, "knobs_for", lambda *_, knobs=knobs: knobs)
        session = check(model, feeds)
        assert workload in {call.workload for call in session.report().calls}
        seen.update(strategies(session))
    assert seen >= expected


def test_the_numbers_that_logs_hold_keep_their_meaning():
    assert STRATEGIES[:14] == (
        *("packed", "streamed", "dot products", "scaled rows"),
        *("vectors", "boxes", "short rows", "squares", "column reductions", "sliding window"),
        *("all keys", "skipped keys", "selection", "threshold"),
    )
