"""The planner shares bytes only between tensors that are never alive together."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.fuzz.scale import examples
from tests.compiler.ir.evaluation import M, N, evaluate
from tests.support import check, parse, random
from tvm_ep.compiler.passes.memory import Lifetime, plan_memory

byte_counts = st.integers(0, 500) | st.sampled_from((4 * N, 8 * N, N * M, 4 * M + 64))
tensors = st.tuples(byte_counts, st.integers(0, 15), st.integers(0, 6), st.booleans())


@examples(200)
@given(st.lists(tensors, max_size=25), st.integers(0, 100), st.integers(0, 100))
def test_tensors_that_are_alive_together_never_overlap(tensors, n, m):
    lives = [
        Lifetime(number, size, first, first + length, is_scratch)
        for number, (size, first, length, is_scratch) in enumerate(tensors)
    ]
    places, start = {}, 0
    for slot in plan_memory(lives):
        for life in slot.tenants:
            places[life] = range(start, start + evaluate(life.bytes, {N: n, M: m}))
        start += max(evaluate(size, {N: n, M: m}) for size in slot.sizes)
    assert places.keys() == set(lives)
    for a, b in itertools.combinations(lives, 2):
        if a.first <= b.last and b.first <= a.last:
            assert set(places[a]).isdisjoint(places[b])


def test_a_chain_needs_two_buffers_however_long_it_is():
    slots = plan_memory([Lifetime(step, 4 * N, step, step + 1) for step in range(50)])
    assert len(slots) == 2


def test_a_deep_model_reuses_its_arena(executor):
    layers = " ".join(f"t{i + 1} = MatMul(t{i}, w)" for i in range(12))
    model = parse(f"g (float[n, 32] t0) => (t12) {{ {layers} }}", w=random(32, 32) / 6)
    report = check(model, {"t0": random(500, 32)}, executor=executor).report()
    assert report.arena_bytes < report.bytes_without_reuse / 3
