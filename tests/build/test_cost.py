"""Compiling costs no more than the job calls for, and no model is too deep to run."""

import numpy as np
import onnxruntime
import pytest

import tvm_ep
from tests.support import assert_close, check, cpu_session, parse, random

COUNT = 24


def listed(text, separator=", "):
    return separator.join(text.format(i=i, next=i + 1) for i in range(COUNT))


@pytest.mark.parametrize(("shape", "axis"), [("n, 1", 1), ("n, w{i}", 1), ("w{i}, 2", 0)])
def test_the_pieces_of_a_wide_concat_share_a_kernel(shape, axis):
    inputs = listed(f"float[{shape}] x{{i}}")
    model = parse(f"g ({inputs}) => (y) {{ y = Concat <axis = {axis}> ({listed('x{i}')}) }}")
    sizes = {"n, 1": lambda i: (3, 1), "n, w{i}": lambda i: (3, i % 4)}.get(shape, lambda i: (i, 2))
    feeds = {f"x{i}": random(*sizes(i)) for i in range(COUNT)}
    assert check(model, feeds, exact=True).report().kernels <= 3


@pytest.mark.parametrize("use", ["Tanh(s{i})", "MatMul(s{i}, w)"])
def test_slices_that_differ_in_where_they_start_share_a_kernel(use):
    nodes = listed(f"s{{i}} = Slice(x, k{{i}}, k{{next}}, axes) y{{i}} = {use}", " ")
    ends = {f"k{i}": np.array([4 * i]) for i in range(COUNT + 1)}
    text = f"g (float[n, {4 * COUNT}] x) => ({listed('y{i}')}) {{ {nodes} }}"
    model = parse(text, axes=np.array([1]), w=random(4, 5), **ends)
    assert check(model, {"x": random(3, 4 * COUNT)}).report().kernels <= 2


def run_as_written(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = tvm_ep.InferenceSession(model.SerializeToString(), options)
    assert_close(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0])
    return session.report()


def test_sizes_that_nest_too_deeply_end_a_partition():
    nodes = " ".join(f"v{i + 1} = Slice(v{i}, one, last)" for i in range(120))
    text = f"g (float[n] v0) => (y) {{ {nodes} y = Tanh(v120) }}"
    report = run_as_written(parse(text, one=[1], last=[-1]), {"v0": random(250)})
    assert any(
        "follow from others in over 250 operations" in node.reason for node in report.fallbacks
    )
    assert report.nodes[-1].provider == "tvm"


@pytest.mark.parametrize(("node", "count"), [("Add(v{i}, v{i})", 40), ("Transpose(v{i})", 600)])
def test_long_work_on_weights_alone_compiles(node, count):
    nodes = " ".join(f"v{i + 1} = {node.format(i=i)}" for i in range(count))
    text = f"g (float[n, 4] x) => (y) {{ {nodes} y = MatMul(x, v{count}) }}"
    assert not run_as_written(parse(text, v0=random(4, 4)), {"x": random(3, 4)}).fallbacks


def nested_ifs(depth):
    node = "r0 = Tanh(x)"
    for level in range(depth):
        then = f"t () => (float[n] r{level}) {{ {node} }}"
        otherwise = f"e () => (float[n] e{level}) {{ e{level} = Neg(x) }}"
        node = f"r{level + 1} = If(c) <then_branch = {then}, else_branch = {otherwise}>"
    return parse(f"g (float[n] x, bool c) => (float[n] r{depth}) {{ {node} }}")


def test_a_graph_of_too_many_nodes_is_left_to_ort_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("tvm_ep.provider.graph.MOST_NODES", 2)
    model = parse("g (float[n] x) => (y) { a = Exp(x) b = Sin(a) y = Tanh(b) }")
    report = run_as_written(model, feeds := {"x": random(5)})
    assert [node.reason for node in report.nodes] == ["its graph has more than 2 nodes"] * 3
    assert "more than 2 nodes" in caplog.text
    check(model, feeds)  # unless fallback is forbidden


def test_ort_drives_the_outer_levels_of_a_nest_that_is_too_deep(monkeypatch):
    monkeypatch.setattr("tvm_ep.provider.graph.DEEPEST_NESTING", 2)
    report = run_as_written(nested_ifs(3), {"x": random(5), "c": np.array(True)})
    assert [node.provider for node in report.nodes if node.op_type == "If"] == ["cpu", "tvm", "tvm"]
