"""Whole graphs: free sizes, unusual wiring, odd names and very large tensors."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from tests.support import IR_VERSION, OPSET, check, parse, random, tvm_session
from tvm_ep.compiler.frontend.lowering import lower_partition
from tvm_ep.compiler.settings import Settings


def test_free_sizes_broadcast_whichever_turns_out_to_be_one(executor, empty_cache_dir):
    model = parse("g (float[n, 4] a, float[m, 4] b) => (y) { y = Add(a, b) }")
    pairs = [(3, 3), (1, 5), (5, 1), (1, 1), (7, 7), (1, 2), (9, 1), (0, 1)]
    runs = [{"a": random(n, 4), "b": random(m, 4)} for n, m in pairs]
    assert check(model, *runs, executor=executor).report().compiles == 3


@pytest.mark.parametrize("dim", ["n", "?", "-1"])
def test_sizes_that_share_a_name_or_have_none_may_differ(dim):
    model = parse(f"g (float[{dim}] a, float[{dim}] b) => (y) {{ y = Concat<axis=0>(a, b) }}")
    check(model, *({"a": random(n), "b": random(m)} for n, m in [(2, 2), (2, 5), (0, 1)]))


def test_stale_value_info_is_not_believed():
    model = parse("g (float[n, 4] x) => (y) <float[1, 4] h> { h = Tanh(x) y = Add(h, x) }")
    check(model, {"x": random(1, 4)}, {"x": random(6, 4)})


def test_arithmetic_on_shapes_needs_no_recompile(executor, empty_cache_dir):
    model = parse(
        """g (float[b, n, 12] x) => (y) {
            outer = Shape<end=2>(x)  length = Shape<start=1, end=2>(x)
            positions = Slice(table, zero, length)  sum = Add(x, positions)
            split = Concat<axis=0>(outer, heads)  y = Reshape(sum, split) }""",
        table=random(50, 12),
        zero=np.array([0]),
        heads=np.array([3, -1]),
    )
    runs = [{"x": random(b, n, 12)} for b, n in [(2, 7), (1, 1), (3, 50)]]
    assert check(model, *runs, executor=executor).report().compiles == 1


def test_a_shape_that_is_computed_from_data_ends_a_partition():
    model = parse("""g (float[2] x, float[1, 1] z) => (y) {
        size = Abs(x)  shape = Cast<to=7>(size)  y = Expand(z, shape) }""")
    runs = [{"x": np.float32(x), "z": random(1, 1)} for x in ([2, -3], [0, 4])]
    assert check(model, *runs).report().partitions == 2


def test_outputs_may_be_inputs_weights_views_or_read_again(executor):
    model = parse(
        """g (float[n, 4] x, float[2] unused) => (float[n, 4] x, float[4, 4] w, h, same, view, y) {
            h = MatMul(x, w)  same = Identity(h)  view = Flatten<axis=0>(x)  dead = Exp(x)
            flipped = Transpose(w)  y = MatMul(h, flipped) }""",
        w=random(4, 4),
    )
    check(model, *({"x": random(n, 4), "unused": random(2)} for n in (3, 3)), executor=executor)


def test_an_initializer_that_is_an_input_may_be_overridden():
    model = parse("g (float[2, 4] x, float[4, 4] w) => (y) { y = MatMul(x, w) }", w=random(4, 4))
    x = {"x": random(2, 4)}
    check(model, x, x | {"w": random(4, 4)}, x)


def test_models_that_differ_only_in_their_weights_get_their_own_answers():
    for _ in range(2):
        model = parse("g (float[2, 4] x) => (y) { y = MatMul(x, w) }", w=random(4, 4))
        check(model, {"x": random(2, 4)})


def test_weights_may_lie_beside_the_model(tmp_path):
    text = "g (float[n, 40] x) => (y) { h = MatMul(x, a) y = MatMul(h, b) }"
    path = str(tmp_path / "model.onnx")
    onnx.save(parse(text, a=random(40, 30), b=random(30, 20)), path, save_as_external_data=True)
    check(path, {"x": random(3, 40)})


def test_a_local_function_takes_its_attributes_from_each_call():
    model = onnx.parser.parse_model(f"""
        <ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "local": 1]>
        g (float[n] x) => (float[n] y) {{ h = local.Leak<by=0.5>(x)  y = local.Leak<by=3.0>(h) }}
        <domain: "local", opset_import: ["": {OPSET}]>
        Leak<by>(x) => (y) {{ y = LeakyRelu<alpha: float = @by>(x) }}""")
    check(model, {"x": random(20)})


NAMES = [
    "a/b",
    "a.b",
    "a_b",
    "A_B",
    "0",
    "../../x",
    "q\"'\\",
    "line\nbreak",
    "größe 尺",
    "{value}%s",
]


def test_any_name_is_only_data(executor):
    inputs = [helper.make_tensor_value_info(n, onnx.TensorProto.INT32, [n]) for n in NAMES]
    nodes = [helper.make_node("Div", [n, n], [f"{n}:0"], name=n) for n in NAMES]
    outputs = [onnx.ValueInfoProto(name=f"{name}:0") for name in NAMES]
    model = parse("g (float x) => (y) { y = Neg(x) }")
    model.graph.CopyFrom(helper.make_graph(nodes, "main()", inputs, outputs))
    feeds = {name: np.full(size, 2, "int32") for size, name in enumerate(NAMES, 1)}
    session = check(model, feeds, executor=executor)
    for name in NAMES:
        with pytest.raises(Exception, match="division by zero") as caught:
            session.run(None, feeds | {name: np.int32([0])})
        assert f"'{name}'" in str(caught.value)


def test_indices_past_two_to_the_31_do_not_overflow(executor):
    """The zeros are never written, so they take no memory."""
    model = parse(
        """g (uint8[n, m] x, int64[k] rows) => (picked, tail, count) {
            columns = Slice(x, from, to, one)  picked = Gather(columns, rows)
            flat = Reshape(x, all)  tail = Slice(flat, from, to)  count = Size(x) }""",
        **{"from": [-3], "to": [2**63 - 1], "one": [1], "all": [-1]},
    )
    x = np.zeros((5, 2**30), "uint8")
    x[-1, -3:] = 1, 2, 3
    feeds = {"x": x, "rows": np.array([4, 0])}
    picked, tail, count = tvm_session(model, executor=executor).run(None, feeds)
    assert (picked.tolist(), tail.tolist(), count) == ([[1, 2, 3], [0, 0, 0]], [1, 2, 3], x.size)


def test_a_loop_of_more_than_two_to_the_31_steps_reaches_its_end():
    x = np.zeros(2**31 + 100, "uint8")
    x[-1] = 7
    assert tvm_session(parse("g (uint8[n] x) => (y) { y = ReduceMax(x) }")).run(None, {"x": x}) == [
        7
    ]


def test_an_arena_that_cannot_be_allocated_fails_only_that_run(executor):
    model = parse(
        """g (float[1, 1] x, int64[2] shape) => (y) {
        wide = Expand(x, shape)  sums = CumSum(wide, axis)  y = ReduceMax(sums) }""",
        axis=np.array(1),
    )
    good = {"x": np.ones((1, 1), "f"), "shape": np.array([2, 3])}
    session = check(model, good, executor=executor)
    with pytest.raises((Fail, RuntimeException), match="out of memory"):
        session.run(None, good | {"shape": np.array([2**26, 2**26])})
    assert session.run(None, good) == [3]


def test_sizes_become_one_symbol_whether_early_or_late_nodes_show_them_equal():
    chain = " ".join(f"h{n + 1} = Neg(h{n})" for n in range(200))
    nodes = f"h0 = Add(a, b) {chain} y = Add(h200, c)"
    model = parse(f"g (float[k] a, float[m] b, float[n] c) => (y) {{ {nodes} }}")
    graph = lower_partition(model, None, Settings())
    assert len({tensor.shape for tensor in (*graph.inputs, *graph.outputs)}) == 1
