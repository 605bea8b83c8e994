"""`Loop` and `Scan` inside the program, with both runners."""

import threading

import numpy as np
import onnxruntime
import pytest

from tests.compiler.refusals import assert_refused
from tests.support import check, parse, random, run_in_place, tvm_session

YES, NO, ONE = np.array(True), np.array(False), np.int64(1)


def compiled_once(session):
    return session.report().compiles + session.report().cache_hits == 1


def recurrence(rows="n", declared="[n, 4]"):
    return parse(
        f"""g (int64 trips, bool going, float[{rows}, 4] start, float[n, 4] x) => (y, last) {{
            outer = Tanh(x)
            last, all = Loop(trips, going, start) <body = b (int64 i, bool c, float{declared} h)
                                                   => (bool again, float[] next, float[] shown) {{
                again = Identity(c)  mixed = MatMul(h, w)  next = Add(mixed, outer)
                shown = Sigmoid(next) }}>
            y = Neg(all) }}""",
        w=random(4, 4) / 2,
    )


def feeds_of(trips, rows, going=YES, start=None):
    start = random(start or rows, 4)
    return {"trips": np.array(trips), "going": going, "start": start, "x": random(rows, 4)}


@pytest.mark.parametrize("declared", ["[n, 4]", "[]"])
def test_one_compile_serves_every_count_and_size(declared, executor):
    runs = feeds_of(3, 5), feeds_of(1, 1), feeds_of(40, 2)
    assert compiled_once(check(recurrence(declared=declared), *runs, executor=executor))


def test_a_loop_that_never_runs_gives_its_initial_values():
    check(recurrence(), feeds_of(2, 3), feeds_of(0, 3), feeds_of(-1, 3), feeds_of(2, 3, NO))


def test_a_carried_value_that_a_broadcast_widens_gets_a_variant():
    runs = feeds_of(3, 5), feeds_of(3, 5, start=1), feeds_of(1, 5, start=1)
    check(recurrence("m", "[]"), *runs)


def test_carried_values_may_swap_and_need_not_be_outputs(executor):
    text = """g (int64 trips, int64[n] p, int64[n] q) => (all) {
        x, y, z, all = Loop(trips, "", p, q, p)
            <body = b (int64 i, bool c, int64[n] a, int64[n] b, int64[n] kept)
                => (bool again, int64[n] a2, int64[n] b2, int64[n] same, int64[n] shown) {
            again = Identity(c)  a2 = Identity(b)  b2 = Add(a, b)  same = Identity(kept)
            scaled = Mul(kept, i)  shown = Add(a, scaled) }> }"""
    feeds = {"trips": np.array(30), "p": random(37, dtype="int64"), "q": random(37, dtype="int64")}
    check(parse(text), feeds, executor=executor)


HALVING = """g (float[n] x, float floor) => (y, count) {
    y, count = Loop("", yes, x, zero) <body = b (int64 i, bool c, float[n] h, int64 k)
                                                    => (bool again, float[n] next, int64 more) {
        next = Mul(h, half)  peak = ReduceMax<keepdims=0>(next)  again = Greater(peak, floor)
        more = Add(k, one) }> }"""


def halving():
    return parse(HALVING, yes=YES, zero=np.int64(0), one=ONE, half=np.float32(0.5))


def test_data_may_end_a_loop(executor):
    runs = ({"x": random(9, low=1, high=2) * top, "floor": np.array(1, "f")} for top in (1e6, 0.1))
    assert compiled_once(check(halving(), *runs, executor=executor))


def test_an_endless_loop_can_be_terminated(executor):
    session, options = tvm_session(halving(), executor=executor), onnxruntime.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        session.run(None, {"x": np.ones(3, "f"), "floor": np.array(-1, "f")}, options)
    assert session.run(None, {"x": np.float32([8]), "floor": np.array(1, "f")})[1] == 3


def test_loops_nest_and_hold_branches_and_run_long(executor):
    text = """g (int64 outer, int64 inner, float[3] x) => (y) {
        y = Loop(outer, "", x) <body = a (int64 i, bool c, float[3] h) => (bool d, float[3] next) {
            d = Identity(c)  rest = Mod(i, two)  odd = Cast<to=9>(rest)
            next = If(odd) <else_branch = e () => (float[3] less) { less = Sub(h, x) },
                then_branch = t () => (float[3] more) {
                    more = Loop(inner, "", h) <body = b (int64 j, bool p, float[3] k)
                                                              => (bool q, float[3] sum) {
                        q = Identity(p)  sum = Add(k, x) }> }> }> }"""
    x = np.float32([1, -2, 3])
    session = check(
        parse(text, two=np.int64(2)),
        {"outer": np.array(7), "inner": np.array(3), "x": x},
        executor=executor,
    )
    (y,) = session.run(None, {"outer": np.array(200_000), "inner": np.array(2), "x": x})
    np.testing.assert_array_equal(y, 100_001 * x)


def test_a_bad_index_ends_the_loop_and_leaves_a_bound_state_as_it_was(executor):
    text = """g (int64 trips, float[4, 20] table, float[20] state) => (new_state) {
        sum = Loop(trips, "", state) <body = b (int64 i, bool c, float[20] h)
                                                        => (bool again, float[20] next) {
            again = Identity(c)  row = Gather(table, i)  next = Add(h, row) }>
        new_state = Identity(sum) }"""
    good = {"trips": np.array(4), "table": random(4, 20), "state": random(20)}
    bad = {"trips": np.array(1 << 60)}
    session = assert_refused(parse(text), good, bad, "index 4 is out of range", executor=executor)
    before = good["state"].copy()
    with pytest.raises(Exception, match="out of range"):
        run_in_place(session, good | bad, new_state="state")
    np.testing.assert_array_equal(good["state"], before)


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_an_embedding_bag_takes_ragged_and_empty_bags(reduction, executor):
    """As PyTorch's TorchScript exporter writes it."""
    text = f"""g (int64[n] ids, int64[bags] offsets, float[n] shares) => (y) {{
        length = Shape(ids)  starts = Concat<axis=0>(offsets, length)  trips = Size(offsets)
        ends = Slice(starts, one, far)
        y = Loop(trips, yes) <body = b (int64 i, bool c) => (bool again, float[] bag) {{
            again = Cast<to=9>(yes)  s = Gather(starts, i)  e = Gather(ends, i)
            start = Unsqueeze(s, zero)  end = Unsqueeze(e, zero)
            own = Slice(ids, start, end, zero)  rows = Gather(table, own)
            part = Slice(shares, start, end, zero)  column = Unsqueeze(part, one)
            scaled = Mul(rows, column)  bag = {reduction}<keepdims=0>(scaled, zero) }}> }}"""
    model = parse(text, table=random(50, 37), yes=YES, zero=[0], one=[1], far=[2**63 - 1])

    def bags(count, *offsets):
        ids = random(count, dtype="int64", low=-50, high=50)
        return {"ids": ids, "offsets": np.int64(offsets), "shares": random(count)}

    runs = bags(9, 0, 2, 2, 8), bags(700, 0, 650, 700), bags(0, 0), bags(9, -4, 99, 3)
    assert compiled_once(check(model, *runs, executor=executor))
    assert_refused(model, runs[0], {"ids": np.full(9, 50)}, "index 50", executor=executor)


def test_a_scan_takes_its_axes_and_directions(executor):
    model = parse(
        """g (float[b, 4] start, float[b, t, 4] x, float[t] z) => (last, forwards, backwards) {
            outer = Tanh(start)
            last, forwards, backwards = Scan(start, x, z) <num_scan_inputs=2,
                scan_input_axes=[-2, 0], scan_input_directions=[0, 1],
                scan_output_axes=[1, -1], scan_output_directions=[0, 1],
                body = b (float[] h, float[] row, float[] k)
                                            => (float[] next, float[] p, float[] q) {
                mixed = Mul(h, outer)  next = Add(mixed, row)  p = Sigmoid(next)
                q = Mul(h, k) }> }"""
    )
    sizes = (2, 5), (1, 1), (3, 70)
    runs = [{"start": random(b, 4), "x": random(b, t, 4), "z": random(t)} for b, t in sizes]
    assert compiled_once(check(model, *runs, executor=executor))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "again = Identity(c)  next = Concat<axis=0>(h, x)  shown = Tanh(x)",
            "change their shapes",
        ),
        ("again = Less(i, two)  next = Tanh(h)  shown = Tanh(x)", "depends on its condition"),
    ],
)
def test_ort_drives_other_loops_whose_bodies_run_on_tvm(body, reason):
    text = f"""g (int64 trips, float[n] x) => (y, all) {{
        y, all = Loop(trips, "", x) <body = b (int64 i, bool c, float[] h)
                                => (bool again, float[] next, float[] shown) {{ {body} }}> }}"""
    session = tvm_session(model := parse(text, two=np.int64(2)), fallback=True)
    left = {node.op_type: node.reason for node in session.report().fallbacks}
    assert reason in left["Loop"]
    assert "Tanh" not in left
    check(model, {"trips": np.array(5), "x": random(3)}, on_cpu=left)


def test_a_branch_in_a_loop_may_choose_a_slice_to_reduce():
    text = """g (float[n, 5] x, int64[t] cuts) => (y) {
        trips = Size(cuts)
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool again, float[] sum) {
            again = Identity(c)  at = Gather(cuts, i)  cut = Unsqueeze(at, zero)
            is_early = Less(at, three)
            part = If(is_early) <then_branch = p () => (float[] a) { a = Slice(x, cut, far) },
                                 else_branch = q () => (float[] b) { b = Slice(x, zero, cut) }>
            sum = ReduceSum(part, zero) }> }"""
    model = parse(text, zero=[0], far=[2**63 - 1], three=np.int64(3))
    check(model, {"x": random(7, 5), "cuts": np.int64([1, 5, -2, 9, 3])})


def test_a_slice_at_the_iterations_number_has_a_known_length():
    text = """g (float[t, 4] x) => (y) {
        sizes = Shape(x)  trips = Gather(sizes, zero)
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool again, float[] out) {
            again = Identity(c)  start = Reshape(i, one)  end = Add(start, one)
            row = Slice(x, start, end)  out = MatMul(row, w) }> }"""
    model = parse(text, zero=np.int64(0), one=[1], w=random(4, 3))
    assert compiled_once(check(model, {"x": random(5, 4)}, {"x": random(1, 4)}))


def appending(item, joining="axis=0", before="", list_first=False):
    """As PyTorch's newer exporter writes an EmbeddingBag."""

    def pair(counter, items):
        return f"{items}, {counter}" if list_first else f"{counter}, {items}"

    text = f"""g (float[n, 5] rows, int64[bags] offsets) => (y, z) {{
        limit = Size(offsets)  any = Less(zero, limit)  empty = SequenceEmpty()
        length = Shape<end=1>(rows)  edges = Concat<axis=0>(offsets, length)
        {pair("last", "full")} = Loop("", any, {pair("zero", "empty")})
            <body = b (int64 turn, bool c, {pair("int64 i", "seq(float[?, 5]) items")})
                    => (bool again, {pair("int64 next", "seq(float[?, 5]) more")}) {{
            next = Add(i, one)  again = Less(next, limit)
            at = Reshape(i, flat)  after = Add(at, one)  beyond = Add(after, one)
            start = Slice(edges, at, after)  end = Slice(edges, after, beyond)
            bag = Slice(rows, start, end)  {before}  item = {item}
            more = SequenceInsert(items, item) }}>
        y = ConcatFromSequence<{joining}>(full)  z = Erf(rows) }}"""
    return parse(text, zero=np.int64(0), one=ONE, flat=[-1], first=[0])


BAGS = [
    {"rows": np.ones((9, 5), "f").cumsum(0) / 40, "offsets": np.int64([0, 2, 2, 7][:n])}
    for n in (4, 1)
]


@pytest.mark.parametrize("joining", ["axis=0", "axis=-1", "axis=1, new_axis=1"])
def test_a_loop_that_appends_to_a_list_runs_whole(joining):
    assert compiled_once(check(appending("ReduceSum(bag, first)", joining), *BAGS))


def test_a_loop_may_carry_its_list_before_its_counter():
    assert compiled_once(check(appending("ReduceSum(bag, first)", list_first=True), *BAGS))


def two_bags(between):
    """Two loops that start from one empty list, of which the second reads `later`."""

    def bag(rows, result):
        return f"""{result}_last, {result}_list = Loop("", any, zero, empty)
            <body = b (int64 turn, bool c, int64 i, seq(float[1, 5]) items)
                    => (bool again, int64 next, seq(float[1, 5]) more) {{
            next = Add(i, one)  again = Less(next, limit)  at = Reshape(i, flat)
            row = Gather({rows}, at)  item = Erf(row)  more = SequenceInsert(items, item) }}>
        {result} = ConcatFromSequence<axis=0>({result}_list)"""

    text = f"""g (float[n, 5] rows) => (z, w) {{
        shape = Shape(rows)  limit = Gather(shape, zero)  any = Less(zero, limit)
        empty = SequenceEmpty()  {bag("rows", "y")}  later = {between}(y)  {bag("later", "z")}
        w = Tanh(rows) }}"""
    return parse(text, zero=np.int64(0), one=ONE, flat=[-1])


def test_loops_may_start_from_one_empty_list():
    assert compiled_once(check(two_bags("Neg"), {"rows": random(4, 5)}, {"rows": random(1, 5)}))


def test_loops_from_one_empty_list_stay_with_ort_if_a_node_between_them_does():
    model, feeds = two_bags("Cos"), {"rows": random(4, 5)}
    report = tvm_session(model, fallback=True, exclude_ops="Cos").report()
    left = [node.op_type for node in report.fallbacks]
    assert left.count("Loop") == left.count("ConcatFromSequence") == 2
    check(model, feeds, on_cpu=set(left), exclude_ops="Cos")


def test_a_branch_that_slices_does_not_keep_the_loop_around_it_with_ort():
    sides = """If(is_empty) <then_branch = p () => (float[1, 5] a) { a = ReduceMax(rows, first) },
        else_branch = q () => (float[?, 5] s) { own = Slice(rows, start, end)
                                                s = ReduceSum(own, first) }>"""
    model = appending(sides, before="is_empty = Equal(start, end)")
    assert compiled_once(check(model, *BAGS, on_cpu=[]))


def test_a_list_of_ragged_items_stays_with_ort_from_start_to_end():
    model = appending("Neg(bag)")
    left = {node.op_type for node in tvm_session(model, fallback=True).report().fallbacks}
    assert {"SequenceEmpty", "Loop", "ConcatFromSequence"} <= left
    check(model, *BAGS, on_cpu=left)
