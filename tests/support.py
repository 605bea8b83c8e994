"""Build a small model in a line or two, run it on TVM, and compare with ORT's CPU provider.

check_node("Softmax", random(3, 5), axis=0)
check_node("Gemm", random(3, 4), Weight(random(4, 5)), options={"executor": "vm"})

model = parse("g (float[n, 4] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=random(4, 5))
session = check(model, {"x": random(3, 4)}, {"x": random(9, 4)}, executor=executor)
"""

import copy
import itertools
import os
import zlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import tvm_ep
from benchmarks.closeness import assert_close

OPSET = 21
IR_VERSION = 10

_draws = {}


def next_generator():
    """A random generator that is seeded by the running test and by how many it has asked for."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    draw = next(_draws.setdefault(test, itertools.count()))
    return np.random.default_rng([zlib.crc32(test.encode()), draw])


def random(*shape, dtype="float32", low=None, high=None):
    """Normal floats, or uniform values in [low, high). A test gets the same ones on every run."""
    rng = next_generator()
    kind = np.dtype(dtype).kind
    if kind == "b":
        values = rng.random(shape) < 0.5
    elif kind in "iu":
        low = (0 if kind == "u" else -9) if low is None else low
        values = rng.integers(low, 10 if high is None else high, shape)
    elif low is None and high is None:
        values = rng.standard_normal(shape)
    else:
        values = rng.uniform(low or 0, 1 if high is None else high, shape)
    return np.asarray(values).astype(dtype)


def parse(text, *, opset=OPSET, **weights):
    """A model from a graph in ONNX's text syntax, with each keyword as an initializer."""
    return _model(onnx.parser.parse_graph(text), opset, weights)


@dataclass(frozen=True)
class Weight:
    """Marks an argument of `node_model` as an initializer."""

    value: object


def node_model(op_type, *arguments, outputs=1, opset=OPSET, symbolic=False, **attributes):
    """A model of one node, and its feeds.

    An array is a graph input (x0, x1, ... by position), a `Weight` or a list of integers is an
    initializer, and None is an omitted input. `symbolic` leaves every input dimension free.
    """
    names = ["" if value is None else f"x{index}" for index, value in enumerate(arguments)]
    feeds, weights = {}, {}
    for name, value in zip(names, arguments, strict=True):
        if isinstance(value, Weight):
            weights[name] = value.value
        elif isinstance(value, list):
            weights[name] = np.array(value, np.int64)
        elif value is not None:
            feeds[name] = np.asarray(value)
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(value.dtype),
            [f"{name}_{axis}" for axis in range(value.ndim)] if symbolic else value.shape,
        )
        for name, value in feeds.items()
    ]
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, name=op_type.lower(), **attributes)
    untyped = [onnx.ValueInfoProto(name=name) for name in results]  # ORT infers the types
    return _model(helper.make_graph([node], op_type, inputs, untyped), opset, weights), feeds


def _model(graph, opset, weights):
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    domains = {node.domain for node in graph.node} - {""}
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def cpu_session(model):
    """The reference: ORT's CPU provider, running each node as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # exact without VNNI
    return onnxruntime.InferenceSession(_source(model), options, ["CPUExecutionProvider"])


def with_unsigned_weights(model):
    """The same sums. Without VNNI, ORT's products of unsigned by signed bytes saturate."""
    model = copy.deepcopy(model)
    for weight in model.graph.initializer:
        if (value := numpy_helper.to_array(weight)).dtype == np.int8:
            weight.CopyFrom(numpy_helper.from_array(value.view("uint8") ^ 128, weight.name))
    return model


def tvm_session(model, *, fallback=False, threads=2, **provider_options):
    """Unless `fallback` is set, every node is claimed, however cheap, or the test fails."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not fallback:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        session = tvm_ep.InferenceSession(
            _source(model), options, provider="tvm", provider_options=provider_options
        )
    except Exception as error:
        if "fallback to CPU EP has been explicitly disabled" in str(error):  # ORT gives no reasons
            error.add_note(str(tvm_session(model, fallback=True, **provider_options).report()))
        raise
    if not fallback:
        assert_on_tvm(session)
    return session


def assert_on_tvm(session, *, but=()):
    """Some nodes ran on TVM, and the operator types left to the CPU are exactly `but`."""
    nodes = session.report().nodes
    on_cpu = {node.op_type: node.reason for node in nodes if node.provider != "tvm"}
    assert set(on_cpu) == set(but), on_cpu
    assert any(node.provider == "tvm" for node in nodes), "no node ran on TVM"


def strategies(session):
    """The strategy of each kernel call, in order."""
    return [call.strategy for call in session.report().calls]


def check(model, *runs, exact=False, tolerance=None, on_cpu=None, threads=2, **provider_options):
    """Run each dict of feeds on one TVM session and on the CPU provider, and compare.

    Every node must run on TVM, unless `on_cpu` lists the operator types that must fall back.
    Returns the TVM session.
    """
    assert runs, "check() needs at least one dict of feeds"
    reference = cpu_session(model)
    session = tvm_session(model, fallback=on_cpu is not None, threads=threads, **provider_options)
    names = [output.name for output in reference.get_outputs()]
    for feeds in runs:
        results = zip(names, session.run(None, feeds), reference.run(None, feeds), strict=True)
        for name, got, want in results:
            assert_close(got, want, exact=exact, tolerance=tolerance, name=name)
    assert_on_tvm(session, but=on_cpu or ())
    return session


def check_node(op_type, *arguments, exact=False, tolerance=None, options=None, **node):
    """`check` for a `node_model`. `options` go to `check`, and other keywords to `node_model`."""
    model, feeds = node_model(op_type, *arguments, **node)
    return check(model, feeds, exact=exact, tolerance=tolerance, **(options or {}))


def run_node(op_type, *arguments, **node):
    """The outputs of a `node_model` on TVM, for where ORT is not the reference."""
    model, feeds = node_model(op_type, *arguments, **node)
    return tvm_session(model).run(None, feeds)


def run_in_place(session, feeds, **pairs):
    """All outputs by name, with each keyword's output bound to the memory of that feed."""
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    names = [output.name for output in session.get_outputs()]
    for name in names:
        if name in pairs:
            binding.bind_ortvalue_output(name, values[pairs[name]])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
