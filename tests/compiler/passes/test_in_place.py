import copy

import numpy as np
import pytest

from benchmarks.closeness import assert_close
from tests.support import check, cpu_session, parse, random, run_in_place, tvm_session
from tvm_ep.compiler.frontend.lowering import lower_partition
from tvm_ep.compiler.ir.state import CarryOver
from tvm_ep.compiler.pipeline import optimise
from tvm_ep.compiler.settings import Settings


def optimised(model):
    graph = lower_partition(model, None, Settings())
    optimise(graph)
    return graph


def pairs_of(model):
    return {output.name: state.name for output, state in optimised(model).in_place.items()}


def check_in_place(model, feeds, **pairs):
    """Two runs in place give what the CPU provider gives when it is fed its own results."""
    reference, session = cpu_session(model), tvm_session(model)
    names = [output.name for output in reference.get_outputs()]
    theirs = {name: value.copy() for name, value in feeds.items()}
    for _ in range(2):
        expected = dict(zip(names, reference.run(None, theirs), strict=True))
        theirs |= {state: expected[output] for output, state in pairs.items()}
        for name, value in run_in_place(session, feeds, **pairs).items():
            assert_close(value, expected[name], name=name)
    return session


CACHE = """g ({element}[2, 3, room, 8] past, {element}[2, 3, n, 8] news, int64[{places}] at)
    => ({element}[2, 3, room, 8] cache) {{ {body} }}"""
SCATTERS = {
    "linear": ("2", np.array([5, 30]), "cache = TensorScatter(past, news, at)"),
    "circular": (
        "2",
        np.array([39, 95]),
        'cache = TensorScatter<mode = "circular">(past, news, at)',
    ),
    "elements": (
        "2, 3, n, 8",
        np.broadcast_to([[7], [2]], (2, 3, 2, 8)).copy(),
        "cache = ScatterElements<axis = 2>(past, at, news)",
    ),
    "as PyTorch exports it": (
        "n, 1",
        np.array([[7], [2]]),
        """a = Transpose<perm = [2, 0, 1, 3]>(past)  b = Transpose<perm = [2, 0, 1, 3]>(news)
           c = ScatterND(a, at, b)  cache = Transpose<perm = [1, 2, 0, 3]>(c)""",
    ),
}


@pytest.mark.parametrize("form", SCATTERS)
@pytest.mark.parametrize(("element", "dtype"), [("float", "float32"), ("float16", "float16")])
def test_a_scatter_into_a_bound_cache_writes_only_the_new_rows(form, element, dtype):
    places, at, body = SCATTERS[form]
    model = parse(CACHE.format(element=element, places=places, body=body), opset=24)
    graph = optimised(model)
    (cache,) = graph.outputs
    assert graph.in_place == {cache: graph.inputs[0]}
    whole = [step.computation for step in graph.steps if step.writes[0].size == cache.size]
    assert [isinstance(each, CarryOver) for each in whole] == [True, False]
    past, news = (random(2, 3, rows, 8).astype(dtype) for rows in (40, 2))
    feeds = {"past": past.copy(), "news": news, "at": at}
    session = check_in_place(model, feeds, cache="past")
    feeds["past"] = past
    assert_close(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0], exact=True)


@pytest.mark.parametrize(
    ("body", "pairs"),
    [
        ("new_a = Add(a, a)  new_b = Mul(a, b)", {"new_a": "a", "new_b": "b"}),
        ("new_a = Relu(a)  new_b = MatMul(b, a)", {"new_a": "a"}),  # so the Relu must wait
        ("new_a = Relu(a)  new_b = Sub(new_a, a)", {"new_b": "a"}),
        ("new_a = Transpose(a)  new_b = Identity(b)", {"new_b": "b"}),
        ("new_a = Softmax<axis = 0>(b)  new_b = CumSum(a, zero)", {}),
        ("s = ScatterND(a, row, ones)  new_a = Transpose(s)  new_b = Neg(b)", {"new_b": "b"}),
    ],
)
def test_any_binding_gives_the_right_answer(body, pairs):
    text = f"g (float[40, 40] a, float[40, 40] b) => (new_a, new_b) {{ {body} }}"
    model = parse(text, zero=0, row=[[3]], ones=np.ones((1, 40), "f"))
    assert pairs.items() <= pairs_of(model).items()
    for binding in ({"new_a": "a", "new_b": "b"}, {"new_a": "b"}, {"new_b": "a"}, {"new_a": "a"}):
        check_in_place(model, {"a": random(40, 40), "b": random(40, 40)}, **binding)


def deep_training_step(layers):
    """With momentum, and with all the updates listed last."""
    states = [f"{kind}{i}" for i in range(layers) for kind in "wm"]
    lines = [f"z{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(z{i})" for i in range(layers)]
    lines.append(f"d{layers} = Sub(h{layers}, h0)")
    for i in reversed(range(layers)):
        lines.append(f"q{i} = Mul(h{i + 1}, h{i + 1})  r{i} = Sub(one, q{i})")
        lines.append(f"e{i} = Mul(d{i + 1}, r{i})")
        lines += [f"d{i} = Gemm<transB = 1>(e{i}, w{i})"] * (i > 0)
    for i in range(layers):
        lines.append(f"new_m{i} = Gemm<transA = 1, beta = 0.9>(h{i}, e{i}, m{i})")
        lines.append(f"s{i} = Mul(new_m{i}, rate)  new_w{i} = Sub(w{i}, s{i})")
    inputs = ", ".join(f"float[32, 32] {name}" for name in states)
    outputs = ", ".join(f"new_{name}" for name in states)
    text = f"g (float[n, 32] h0, {inputs}) => ({outputs}) {{ {' '.join(lines)} }}"
    return parse(text, one=np.float32(1), rate=np.float32(1e-4)), {f"new_{s}": s for s in states}


def test_a_training_step_keeps_one_activation_for_each_layer_and_no_gradient():
    def arena_bytes(layers):
        model, pairs = deep_training_step(layers)
        assert pairs_of(model) == pairs
        feeds = {"h0": random(512, 32)} | {name: random(32, 32) / 6 for name in pairs.values()}
        return check_in_place(model, feeds, **pairs).report().arena_bytes

    assert arena_bytes(7) - arena_bytes(3) <= 4 * (512 * 32 * 4)


@pytest.mark.parametrize(
    "reader", ["MatMul(a, s)", "MatMul(s, a)", "Gemm<transB = 1>(a, s)", "Softmax(s)", "Add(a, s)"]
)
@pytest.mark.parametrize("view", ["Transpose(s)", "Reshape(s, flat)"])
def test_a_scatter_that_writes_an_output_is_read_in_its_own_order(reader, view):
    body = f"s = ScatterND(x, rows, news)  state = {view}  y = {reader}"
    text = f"g (float[35, 35] x, float[35, 35] a, float[2, 35] news) => (y, state) {{ {body} }}"
    model = parse(text, rows=[[3], [9]], flat=[-1])
    check(model, {"x": random(35, 35), "a": random(35, 35), "news": random(2, 35)})


STEP = """g (float[8, 16] s, float[8, 16] w, float[2, 16] x, int64[2, 1] at, int64[2] ids)
    => (y, new_s, new_w) {{ {} }}"""
FROM_THE_STATE = """m = ArgMax<keepdims = 0>(new_{})  z = Sub(m, m)  few = Slice(z, zero, two)
    late = Add(few, ids)  y = Gather(table, late)"""
SCATTER_AND_TRAIN = "new_s = ScatterND(s, at, x)  new_w = Mul(w, w) "
REFUSALS = {
    "of an input": SCATTER_AND_TRAIN + "y = Gather(table, ids)",
    "of what a scatter wrote": SCATTER_AND_TRAIN + FROM_THE_STATE.format("s"),
    "of a whole new state": SCATTER_AND_TRAIN + FROM_THE_STATE.format("w"),
    "with an old value read last": SCATTER_AND_TRAIN
    + "e = Gather(table, ids)  d = Sub(new_w, w)  y = Gemm<transB = 1>(e, d)",
}


@pytest.mark.parametrize("form", REFUSALS)
@pytest.mark.parametrize("zero_copy", [True, False])
def test_a_refused_run_leaves_every_state_as_it_was(form, zero_copy, executor):
    model = parse(STEP.format(REFUSALS[form]), table=random(5, 16), zero=[0], two=[2])
    session = tvm_session(model, executor=executor, set_output_zero_copy=zero_copy)
    states = {"s": random(8, 16), "w": random(8, 16)}
    good = {"x": random(2, 16), "at": np.array([[7], [7]]), "ids": np.array([1, 4])}
    feeds = copy.deepcopy(states) | good
    for bad in ({"ids": np.array([1, 5])}, {"at": np.array([[2], [8]])}):
        with pytest.raises(Exception, match="out of range"):
            run_in_place(session, feeds | bad, new_s="s", new_w="w")
        for name, value in states.items():
            assert_close(feeds[name], value, exact=True, name=name)
    expected = cpu_session(model).run(None, feeds)
    results = run_in_place(session, feeds, new_s="s", new_w="w").values()
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want)


def test_a_cache_stays_in_place_though_a_check_depends_on_it():
    text = STEP.format(REFUSALS["of what a scatter wrote"])
    pairs = pairs_of(parse(text, table=random(5, 16), zero=[0], two=[2]))
    assert (pairs["new_s"], pairs["new_w"]) == ("s", "w")
