"""The shim's part of a run: buffers, arenas, threads and faults."""

import ctypes
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import tvm_ep
from tests.provider.models import dense, lookup, matrix, mixed, rows, session_options
from tests.support import (
    assert_close,
    assert_on_tvm,
    check,
    cpu_session,
    parse,
    random,
    tvm_session,
)
from tvm_ep.provider import plugin, shim
from tvm_ep.runtime.program.program import FIRST_INPUT

TWO_LAYERS = "g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w) y = MatMul(a, v) }"


def two_layers():
    return parse(TWO_LAYERS, w=matrix(), v=matrix(1))


def run_bound(session, x, y):
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)


def addresses_seen_by_kernels(session):
    """Of the first input and the last output, in the latest run."""
    (partition,) = session._provider.partitions
    entry = partition.compiled.entry
    pairs = shim.latest_run(partition.node, ctypes.byref(ctypes.c_int64()))
    count = len(entry.inputs) + len(entry.weights) + len(entry.outputs)
    return pairs[2 * FIRST_INPUT], pairs[2 * (FIRST_INPUT + count - 1)]


def unaligned(array):
    """A copy that is aligned to its elements and no better."""
    room = np.empty(array.size + 32, array.dtype)
    start = (-room.ctypes.data % 64) // array.itemsize + 1
    copy = room[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("zero_copy", [True, False])
def test_kernels_work_on_the_callers_own_unaligned_arrays(executor, zero_copy):
    session = tvm_session(dense(), executor=executor, set_output_zero_copy=zero_copy)
    x, y = unaligned(random(50, 8)), unaligned(np.full((50, 8), np.nan, np.float32))
    x.flags.writeable = False
    run_bound(session, x, y)

    assert_close(y, cpu_session(dense()).run(None, {"x": x})[0])
    read, written = addresses_seen_by_kernels(session)
    assert read == x.ctypes.data
    assert (written == y.ctypes.data) == zero_copy


def test_a_plain_run_copies_neither_its_input_nor_its_result(executor):
    session, feeds = tvm_session(dense(), executor=executor), rows(50)
    feeds["x"].flags.writeable = False
    (result,) = session.run(None, feeds)
    assert addresses_seen_by_kernels(session) == (feeds["x"].ctypes.data, result.ctypes.data)


@pytest.mark.parametrize("zero_copy", [True, False])
def test_an_output_that_is_read_later_is_right_and_never_changes(executor, zero_copy):
    text = TWO_LAYERS.replace("(float[n, 8] y)", "(float[n, 8] y, float[n, 8] a)")
    model = parse(text, w=matrix(), v=matrix(1))
    session = check(model, rows(), executor=executor, set_output_zero_copy=zero_copy)
    first = session.run(None, rows())
    kept = [array.copy() for array in first]
    session.run(None, rows())
    np.testing.assert_array_equal(first, kept)


def test_one_array_may_be_bound_as_both_input_and_output():
    model = parse("g (float[n, n] x) => (float[n, n] y) { t = Transpose(x) y = Sub(t, x) }")
    state = random(40, 40)
    expected = state.T - state
    run_bound(tvm_session(model), state, state)
    assert_close(state, expected)


def test_a_bound_output_of_the_wrong_shape_is_refused():
    session = tvm_session(dense())
    with pytest.raises(Exception, match=r"(?i)shape"):
        run_bound(session, random(3, 8), np.empty((2, 8), np.float32))
    assert session.run(None, rows())[0].shape == (3, 8)


def test_new_shapes_need_neither_a_compile_nor_python(executor, monkeypatch):
    session, reference = tvm_session(two_layers(), executor=executor), cpu_session(two_layers())
    session.run(None, rows(7))  # makes the first VM
    monkeypatch.setattr(plugin, "_dispatch", None)  # a call would now fail the run
    for count in (3, 1, 0, 1000, 37, 2):
        feeds = rows(count)
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0])


def test_four_threads_share_a_session(executor):
    session, reference = tvm_session(two_layers(), executor=executor), cpu_session(two_layers())
    feeds = [rows(count) for count in (3, 5000, 100, 20000) * 25]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: session.run(None, each)[0], feeds))
    for each, result in zip(feeds, results, strict=True):
        assert_close(result, reference.run(None, each)[0])
    assert len(session._provider.partitions[0].variants[0].vms) <= 4


def test_run_async_and_parallel_execution_work():
    options = session_options(
        execution_mode=onnxruntime.ExecutionMode.ORT_PARALLEL, intra_op_num_threads=2
    )
    session = tvm_ep.InferenceSession(mixed().SerializeToString(), options)
    assert_on_tvm(session, but=["Binarizer"])
    feeds, answers = rows(5000), queue.Queue()
    session.run_async(None, feeds, lambda result, _, error: answers.put((result, error)), None)
    result, error = answers.get(timeout=60)
    assert not error
    assert_close(result[0], cpu_session(mixed()).run(None, feeds)[0])
    assert_close(session.run(None, feeds)[0], result[0])


@pytest.mark.parametrize("threads", [1, 3])
def test_parallel_loops_start_no_threads_of_their_own(threads):
    model, feeds = dense(matrix(width=256)), rows(500, 256)
    session = tvm_session(model, threads=threads)
    before = psutil.Process().num_threads()
    (result,) = session.run(None, feeds)
    assert psutil.Process().num_threads() <= before
    assert_close(result, cpu_session(model).run(None, feeds)[0])


def test_an_index_out_of_range_is_the_callers_fault(executor):
    session = tvm_session(lookup(), executor=executor)
    with pytest.raises(InvalidArgument, match=r"embed.*99|99.*embed"):
        session.run(None, {"ids": np.array([1, 99])})
    assert_close(session.run(None, {"ids": np.array([1])})[0], np.maximum(matrix()[1:2], 0))
    assert session.get_providers()[0] == "tvm"


def test_an_arena_that_cannot_be_allocated_raises():
    text = """g (float[n, 1] x, float[1, m] z) => (float[1, m] y) {
        outer = MatMul(x, z)
        soft = Softmax(outer)
        row = Transpose(x)
        y = MatMul(row, soft)
    }"""
    session = check(parse(text), {"x": random(3, 1), "z": random(1, 4)})
    huge = np.zeros((1 << 24, 1), np.float32)  # the product is a petabyte
    with pytest.raises(Fail, match="out of memory"):
        session.run(None, {"x": huge, "z": huge.T})
    assert session.run(None, {"x": random(3, 1), "z": random(1, 4)})[0].shape == (1, 4)
