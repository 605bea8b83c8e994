"""Stopping a run or a load, and giving memory back."""

import contextlib
import gc
import queue
import signal
import threading

import numpy as np
import onnxruntime
import psutil
import pytest

import tvm_ep
from tests.provider.models import broadcast, dense, rows, run_python, session_options
from tests.support import assert_on_tvm, check, parse, random
from tvm_ep.compiler.frontend.lowering import Lowering
from tvm_ep.compiler.program import objects

LAYERS, WIDTH = 40, 256
SEQUENTIAL, PARALLEL = (
    getattr(onnxruntime.ExecutionMode, f"ORT_{n}") for n in ("SEQUENTIAL", "PARALLEL")
)


def long_chain():
    """Its first output is written at once, and its second only at the end."""
    steps = " ".join(f"v{i + 1} = MatMul(v{i}, w)" for i in range(LAYERS))
    kind = f"float[n, {WIDTH}]"
    text = f"g ({kind} v0) => ({kind} v1, {kind} v{LAYERS}) {{ {steps} }}"
    return parse(text, w=np.eye(WIDTH, dtype=np.float32)).SerializeToString()


def assert_that_terminate_stops(session):
    x = np.ones((4000, WIDTH), np.float32)
    first, last, stop = np.zeros_like(x), np.zeros_like(x), onnxruntime.RunOptions()
    stop.log_severity_level = 4
    binding = session.io_binding()
    binding.bind_cpu_input("v0", x)
    for name, array in (("v1", first), (f"v{LAYERS}", last)):
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def stop_once_it_has_begun():
        while not first[0, 0]:
            pass
        stop.terminate = True

    threading.Thread(target=stop_once_it_has_begun, daemon=True).start()
    with pytest.raises(Exception, match="terminate flag"):
        session.run_with_iobinding(binding, stop)
    assert not last.any()
    stop.terminate = False
    assert session.run(None, {"v0": x[:3]}, run_options=stop)[1].all()


@pytest.mark.parametrize("mode", [SEQUENTIAL, PARALLEL])
def test_terminate_stops_a_run_between_kernels(executor, mode):
    options = session_options(execution_mode=mode)
    session = tvm_ep.InferenceSession(
        long_chain(), options, provider_options={"executor": executor}
    )
    assert_that_terminate_stops(session)
    assert session.report().partitions == 1


def test_terminate_works_in_a_session_that_outlives_the_patch():
    gc.collect()
    run = onnxruntime.InferenceSession.run
    with tvm_ep.patch_onnxruntime():
        session = onnxruntime.InferenceSession(long_chain(), session_options())
    assert_that_terminate_stops(session)
    assert_on_tvm(session)
    del session
    gc.collect()
    assert onnxruntime.InferenceSession.run is run


def test_terminate_stops_only_the_runs_that_have_those_options():
    session = tvm_ep.InferenceSession(long_chain(), session_options(intra_op_num_threads=3))
    feeds, answers = {"v0": np.ones((2000, WIDTH), np.float32)}, queue.Queue()
    stop, other = onnxruntime.RunOptions(), onnxruntime.RunOptions()
    stop.log_severity_level = 4
    for options in (stop, other):
        session.run_async(
            None, feeds, lambda *answer: answers.put(answer), options is stop, options
        )
    stop.terminate = True
    errors = {
        was_stopped: error for _, was_stopped, error in (answers.get(timeout=60) for _ in "12")
    }
    assert "terminate flag" in errors[True] and not errors[False]


@pytest.mark.parametrize("control", ["none", "no arena", "shrinkage"])
def test_working_memory_is_given_back_when_asked(control):
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        wide = MatMul(x, up) shares = Softmax(wide) y = MatMul(shares, down)
    }"""
    model = parse(text, up=random(4, 1024), down=random(1024, 4)).SerializeToString()
    tvm_ep.register()  # so this holds for ORT's own sessions too
    options = session_options(enable_cpu_mem_arena=control != "no arena")
    session = onnxruntime.InferenceSession(model, options, providers=["tvm"])
    run_options = onnxruntime.RunOptions()
    if control == "shrinkage":
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, rows(1, 4))
    before = psutil.Process().memory_info().rss
    session.run(None, rows(15000, 4), run_options)
    assert (psutil.Process().memory_info().rss - before > 30e6) == (control == "none")
    assert session.run(None, rows(15000, 4), run_options)[0].shape == (15000, 4)


@contextlib.contextmanager
def signalled_in(monkeypatch, owner, name, error):
    """A handler raises the error the first time that the method is called."""

    def handler(number, frame):
        raise error

    def method(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        signal.raise_signal(signal.SIGTERM)

    original, before = getattr(owner, name), signal.signal(signal.SIGTERM, handler)
    monkeypatch.setattr(owner, name, method)
    try:
        with pytest.raises(type(error)) as raised:
            yield
        assert raised.value is error and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(
    "error", [SystemExit(3), TimeoutError("late"), ValueError("mine")], ids=repr
)
@pytest.mark.parametrize("place", [(Lowering, "lower"), (objects.ObjectFiles, "add_kernel")])
def test_a_signal_handlers_exception_leaves_a_compile_as_itself(
    place, error, monkeypatch, empty_cache_dir
):
    with signalled_in(monkeypatch, *place, error):
        tvm_ep.InferenceSession(dense().SerializeToString())
    check(dense(), rows())  # no wrong verdict was cached


def test_it_leaves_a_run_that_compiles_under_the_patch_too(monkeypatch, empty_cache_dir):
    feeds = {"x": random(4, 8), "z": random(1, 8)}
    with tvm_ep.patch_onnxruntime():
        session = onnxruntime.InferenceSession(broadcast().SerializeToString())
    with signalled_in(monkeypatch, Lowering, "lower", TimeoutError()):
        session.run(None, feeds)
    assert session.run(None, feeds)[0].shape == (4, 8)


def test_ctrl_c_while_tvm_is_imported_does_not_spoil_later_compiles(empty_cache_dir):
    script = """
        import signal, sys
        from tests.provider.models import dense, rows
        from tests.support import check
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(
            lambda event, given: (event, *given[:1]) == ("import", "tvm.tirx")
            and signal.raise_signal(signal.SIGINT)
        )
        try:
            check(dense(), rows())
        except KeyboardInterrupt:
            print(check(dense(), rows()).report().compiles)
    """
    assert run_python(script) == "1"


def test_cancelling_a_load_stops_its_compile(monkeypatch, empty_cache_dir):
    options, add_kernel = session_options(), objects.ObjectFiles.add_kernel

    def cancel(*args):
        options.set_load_cancellation_flag(True)
        return add_kernel(*args)

    with monkeypatch.context() as patch, pytest.raises(Exception, match=r"CANCELED.*tvm_ep"):
        patch.setattr(objects.ObjectFiles, "add_kernel", cancel)
        tvm_ep.InferenceSession(dense().SerializeToString(), options)
    options.set_load_cancellation_flag(False)
    assert tvm_ep.InferenceSession(dense().SerializeToString(), options).report().compiles == 1
