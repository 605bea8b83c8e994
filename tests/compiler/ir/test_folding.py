"""Small tensors are evaluated at compile time, to the values that a run would give."""

import re

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.compiler.fuzz.scale import examples
from tests.compiler.ir.evaluation import evaluate
from tests.support import check, cpu_session, parse
from tvm_ep.compiler.frontend.lowering import lower_partition, symbols_in
from tvm_ep.compiler.settings import Settings

STEPS = (
    *(f"y = {name}(a, b)" for name in ("Add", "Sub", "Mul", "Min", "Max")),
    *(f"y = {name}(a, divisors)" for name in ("Div", "Mod", "Mod<fmod=1>")),
    *(f"y = {name}(a)" for name in ("Neg", "Abs", "Sign")),
    *(f"c = {name}(a, b) y = Where(c, b, divisors)" for name in ("Less", "Equal", "LessOrEqual")),
    *(f"c = Reduce{name}(a) y = Add(c, b)" for name in ("Sum", "Max", "Min")),
    "c = Cast<to=9>(a) d = Not(c) y = Cast<to=7>(d)",
)


@examples(60)
@given(st.data(), st.lists(st.integers(0, 7), min_size=2, max_size=2))
def test_arithmetic_on_a_shape_folds_to_the_right_sizes(data, shape):
    names, lines = ["t0", "offsets"], ["t0 = Shape(x)"]
    for number in range(1, 4):
        words = {"a": names[0], "b": data.draw(st.sampled_from(names))}
        words |= {word: f"{word}{number}" for word in "cd"} | {"y": f"t{number}"}
        step = data.draw(st.sampled_from(STEPS))
        lines.append(re.sub(r"\b[abcdy]\b", lambda m, words=words: words[m[0]], step))
        names.insert(0, words["y"])
    text = f"g (float[n, m] x) => (int64[2] t3) {{ {' '.join(lines)} }}"
    model = parse(text, offsets=np.array([-4, 3]), divisors=np.array([2, 3]))
    graph = lower_partition(model, None, Settings())
    assume(not any(symbol.low < 0 for symbol in symbols_in(graph.outputs[0])))  # too long to fold
    values = dict(zip(graph.inputs[0].shape, shape, strict=True))
    (expected,) = cpu_session(model).run(None, {"x": np.zeros(shape, "float32")})
    assert [evaluate(size, values) for size in graph.outputs[0].content] == expected.tolist()


def test_a_cast_that_wraps_around_is_not_folded_away():
    model = parse("""g (int64[2] x) => (bool[2] y) {
        narrow = Cast<to=6>(x)  wide = Cast<to=7>(narrow)  y = Equal(x, wide) }""")
    check(model, {"x": np.array([5, 2**40 + 5])})


def test_a_product_of_sums_does_not_grow_without_bound():
    model = parse(
        "g (int64[16] a, int64[16] b) => (int64[1] y) { s = Add(a, b) y = ReduceProd(s) }"
    )
    check(model, {"a": np.arange(16) % 2, "b": np.ones(16, "int64")})
