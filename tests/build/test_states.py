"""A state that is bound in place is right across partitions wherever it is right in ORT."""

import itertools

import onnxruntime
import pytest

from benchmarks.closeness import assert_close
from tests.support import parse, random, run_in_place, tvm_session

WRITE = "new_s = Add(s, h)"
CASES = {
    "a later partition reads it": ([WRITE, "g = Erf(h)  t = Mul(s, g)  y = MatMul(t, w)"], "Erf"),
    "a node of ORT's reads it": ([WRITE, "y = Erf(s)"], "Erf"),
    "a node of ORT's reads it after a partition": ([WRITE, "y = Max(s, h)"], "Max"),
    "it is read through a view of ORT's": (
        [WRITE, "v = Flatten(s)  g = Erf(h)  t = Mul(v, g)  y = MatMul(t, w)"],
        "Erf,Flatten",
    ),
    "a node of ORT's writes it": (["new_s = Erf(x)", "t = Mul(s, h)  y = MatMul(t, w)"], "Erf"),
    "a partition needs what ORT writes": (
        ["new_s = Erf(x)  z = MatMul(new_s, w)", "y = MatMul(s, h)"],
        "Erf",
    ),
    "ORT has both the reader and the writer": (
        ["new_s = Erf(x)  z = MatMul(new_s, h)", "y = Erf(s)"],
        "Erf",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bound_state_is_right_wherever_ort_is(case):
    parts, excluded = CASES[case]
    feeds, compared = {"s": random(16, 16), "x": random(16, 16)}, 0
    for order in itertools.permutations(parts):
        body = "p = MatMul(x, w)  h = Tanh(p)  " + "  ".join(order)
        outputs = "y, new_s, z" if "z =" in body else "y, new_s, h"
        text = f"g (float[16, 16] s, float[16, 16] x) => ({outputs}) {{ {body} }}"
        model = parse(text, w=random(16, 16))
        theirs = onnxruntime.InferenceSession(model.SerializeToString())
        ours = tvm_session(model, fallback=True, exclude_ops=excluded)
        expected = theirs.run(None, feeds)
        in_ort, in_ours = (
            run_in_place(session, {k: v.copy() for k, v in feeds.items()}, new_s="s")
            for session in (theirs, ours)
        )
        assert any(node.provider == "tvm" for node in ours.report().nodes)
        if (in_ort["y"] == expected[0]).all():
            compared += 1
            for (name, got), want in zip(in_ours.items(), expected, strict=True):
                assert_close(got, want, name=name)
    assert compared


def test_a_state_waits_for_the_checks_of_a_later_partition():
    body = f"h = MatMul(x, x)  {WRITE}  g = Erf(h)  e = Gather(g, ids)  y = Tanh(e)"
    text = f"g (float[16, 16] s, float[16, 16] x, int64[2] ids) => (y, new_s) {{ {body} }}"
    session = tvm_session(parse(text), fallback=True, exclude_ops="Erf")
    state = random(16, 16)
    feeds = {
        "s": state.copy(),
        "x": random(16, 16),
        "ids": random(2, dtype="int64", low=16, high=17),
    }
    with pytest.raises(Exception, match="out of range"):
        run_in_place(session, feeds, new_s="s")
    assert session.report().partitions == 2
    assert_close(feeds["s"], state, exact=True)
