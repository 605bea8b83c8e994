"""`If` runs whole where it can. The bodies of the others run on TVM, and ORT drives them."""

import numpy as np
import pytest

from tests.compiler.refusals import assert_refused
from tests.support import check, parse, random, tvm_session

YES, NO = np.array(True), np.array(False)


def branches(then, otherwise, result="y", condition="c"):
    return f"""{result} = If({condition}) <
        then_branch = a () => (float[] {result}_a) {{ {result}_a = {then} }},
        else_branch = b () => (float[] {result}_b) {{ {result}_b = {otherwise} }}>"""


POSITIVE = "total = ReduceSum<keepdims=0>(x)  c = Greater(total, zero)"


@pytest.mark.parametrize("rows", ["3", "n"])
def test_a_condition_from_data_picks_a_side_that_reads_outer_values(rows, executor):
    body = f"{POSITIVE} h = Tanh(x) {branches('MatMul(h, w)', 'Neg(h)')}"
    model = parse(f"g (float[{rows}, 4] x) => (y) {{ {body} }}", zero=np.float32(0), w=random(4, 4))
    x = abs(random(3, 4))
    check(model, {"x": x}, {"x": -x}, {"x": x}, executor=executor)


def test_sides_that_usually_agree_in_shape_may_come_to_differ(executor):
    body = f"{POSITIVE} {branches('Add(x, z)', 'Neg(x)')}"
    model = parse(f"g (float[n] x, float[m] z) => (y) {{ {body} }}", zero=np.float32(0))
    runs = [(3, 1), (1, 1), (1, -1), (3, -1), (2, -1)]
    feeds = [{"x": np.full(n, sign, "f"), "z": random(3)} for n, sign in runs]
    check(model, *feeds, executor=executor)


def test_only_the_side_that_is_taken_can_fail(executor):
    body = f"{POSITIVE} {branches('MatMul(z, w)', 'Neg(x)')}"
    text = f"g (float[2] x, float[k] z) => (y) {{ {body} }}"
    model, x = parse(text, w=random(4, 2), zero=np.float32(0)), np.float32([1, 2])
    good = {"x": -x, "z": random(5)}
    assert_refused(model, good, {"x": x}, "inner dimensions", executor=executor)
    check(model, good, {"x": x, "z": random(4)}, executor=executor)


def test_a_bad_index_in_the_side_that_is_not_taken_is_no_error(executor):
    body = branches("Gather(x, i)", "Neg(z)")
    model = parse(f"g (bool c, float[4] x, int64[2] i, float[2] z) => (y) {{ {body} }}")
    good = {"c": NO, "x": random(4), "i": np.array([0, 9]), "z": random(2)}
    assert_refused(model, good, {"c": YES}, "index 9 is out of range", executor=executor)


def test_sides_of_different_ranks_leave_only_the_if_to_ort():
    body = f"{branches('MatMul(x, w)', 'ReduceSum<keepdims=0>(x)')} z = Tanh(y)"
    model = parse(f"g (bool c, float[n, 4] x) => (z) {{ {body} }}", w=random(4, 2))
    check(model, *({"c": c, "x": random(3, 4)} for c in (YES, NO, YES)), on_cpu=["If"])


def test_a_sequence_map_runs():
    model = parse(
        """g (seq(float[n]) xs) => (seq(float[n]) ys) {
            ys = SequenceMap(xs) <body = b (float[n] x) => (float[n] y) { y = Add(x, x) }> }"""
    )
    xs = [random(3), random(5)]
    (ys,) = tvm_session(model, fallback=True).run(None, {"xs": xs})
    assert [y.tolist() for y in ys] == [(x + x).tolist() for x in xs]


def test_a_condition_that_is_an_input_chooses_the_sizes_too(executor):
    body = f"{branches('MatMul(x, w)', 'Concat<axis=0>(x, z)')} out = Tanh(y)"
    model = parse(f"g (bool c, float[n, 4] x, float[m, 4] z) => (out) {{ {body} }}", w=random(4, 2))
    runs = [
        {"c": c, "x": random(n, 4), "z": random(2, 4)} for c, n in ((YES, 3), (NO, 1), (YES, 0))
    ]
    report = check(model, *runs, executor=executor).report()
    assert report.compiles + report.cache_hits == 1


def test_a_table_that_a_length_chooses_is_read_where_it_lies():
    sides = branches("Identity(long)", "Identity(short)", "table")
    body = f"""count = Size(i)  c = Greater(count, limit)  {sides}
        y = Gather(table, i)  j = Neg(i)  z = Gather(table, j)"""
    tables = {"long": random(9000, 8), "short": random(5000, 8)}
    model = parse(f"g (int64[n] i) => (y, z) {{ {body} }}", limit=np.int64(3), **tables)
    good = {"i": np.array([4999, 7])}
    check(model, good, {"i": np.array([1, 8999, 5000, 3])}, exact=True)
    report = assert_refused(model, good, {"i": np.array([5000])}, "out of range").report()
    assert report.arena_bytes < tables["short"].nbytes


@pytest.mark.parametrize("rows", ["3", "n"])
def test_a_condition_from_data_chooses_between_shapes(rows):
    body = f"{POSITIVE} {branches('MatMul(x, w)', 'Concat<axis=0>(x, x)')} out = Tanh(y)"
    model = parse(
        f"g (float[{rows}, 4] x) => (out) {{ {body} }}", zero=np.float32(0), w=random(4, 2)
    )
    x = abs(random(3, 4))
    report = check(model, {"x": x}, {"x": -x}, on_cpu=[]).report()
    assert (report.partitions, report.compiles + report.cache_hits) == (2, 1)
