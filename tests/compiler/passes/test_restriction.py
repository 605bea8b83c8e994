import numpy as np
import pytest

from tests.support import check, parse, random

WIDTH = 16

LAYER = """
g (float[b, s, 16] x) => (y) {{
    q = MatMul(x, wq)
    {attention}
    mixed = Add(context, x)
    normal = LayerNormalization(mixed, gain)
    rows = Reshape(normal, as_rows)
    wide = Gemm(rows, w)
    active = Relu(wide)
    shape = Shape(x)
    h = Reshape(active, shape)
    {pick}
}}"""
SPELT_OUT = """
    xt = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, xt)
    p = Softmax(scores)
    context = MatMul(p, x)"""
FUSED = "context = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, x, x)"
INDICES = {"first": 0, "second": 1, "last": -1}
LISTS = {"minus_one": [-1], "end": [2**63 - 1], "one": [1], "as_rows": [-1, WIDTH]}


def layer(attention, pick):
    weights = {name: random(WIDTH, WIDTH) / 4 for name in ("wq", "w")} | {"gain": random(WIDTH)}
    text = LAYER.format(attention=attention, pick=pick)
    return parse(text, opset=23, **weights, **INDICES, **LISTS)


def flops_by_weights(session):
    return sum(call.flops for call in session.report().calls if "n=16 k=16" in call.workload)


@pytest.mark.parametrize(
    ("attention", "pick", "rows"),
    [
        (SPELT_OUT, "y = Gather<axis = 1>(h, first)", 1),
        (SPELT_OUT, "y = Slice(h, minus_one, end, one)", 1),
        (FUSED, "y = Gather<axis = 1>(h, last)", 1),
        (FUSED, "a = Gather<axis = 1>(h, first) c = Gather<axis = 1>(h, second) y = Mul(a, c)", 2),
        (FUSED, "a = Gather<axis = 1>(h, first) c = Gather<axis = 1>(h, last) y = Mul(a, c)", 30),
    ],
    ids=["first", "slice", "last", "two", "far apart"],
)
def test_only_the_rows_that_are_read_are_computed(attention, pick, rows):
    runs = {"x": random(1, 2, WIDTH)}, {"x": random(3, 30, WIDTH)}
    session = check(layer(attention, pick), *runs, profile="1")
    assert flops_by_weights(session) == 2 * (3 * rows * 2 * WIDTH**2)
    assert session.report().compiles + session.report().cache_hits == 1


def test_a_slice_of_an_empty_sequence_stays_empty():
    text = "g (float[b, s, 16] x) => (y) { h = MatMul(x, w) y = Slice(h, minus_one, end, one) }"
    model = parse(text, w=random(WIDTH, WIDTH), **LISTS)
    check(model, {"x": random(2, 5, WIDTH)}, {"x": np.zeros((2, 0, WIDTH), "f")})


def test_the_sequence_may_come_first_and_be_flattened():
    text = """g (float[s, b, 16] x) => (y) {
        rows = Reshape(x, as_rows)
        product = Gemm(rows, w)
        shape = Shape(x)
        h = Reshape(product, shape)
        y = Gather(h, last)
    }"""
    model = parse(text, w=random(WIDTH, WIDTH), last=-1, as_rows=[-1, WIDTH])
    session = check(model, {"x": random(9, 3, WIDTH)}, profile="1")
    assert flops_by_weights(session) == 3 * 2 * WIDTH**2
