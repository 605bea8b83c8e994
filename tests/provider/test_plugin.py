"""Errors on their way through ORT, and the life of a process."""

import gc
import io
import sys

import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import tvm_ep
from tests.provider.models import broadcast, dense, mixed, rows, run_python
from tests.support import check, random, tvm_session
from tvm_ep.build import progress
from tvm_ep.build.builder import Builder
from tvm_ep.provider.provider import Provider

ANONYMOUS_CODE = ["r-xp", "00000000", "00:00", "0"]


def raising(error):
    def method(*args, **kwargs):
        raise error

    return method


@pytest.mark.parametrize("step", ["__init__", "claims", "program"])
def test_a_fault_in_any_step_reaches_even_orts_own_session(step, monkeypatch):
    tvm_ep.register()
    monkeypatch.setattr(Builder, step, raising(ZeroDivisionError("a bug")))
    with pytest.raises(Fail, match="ZeroDivisionError: a bug"):
        onnxruntime.InferenceSession(mixed().SerializeToString(), providers=["tvm"])


@pytest.mark.parametrize("step", ["__init__", "claims", "program"])
def test_ctrl_c_stops_a_session_being_made(step, monkeypatch):
    monkeypatch.setattr(Builder, step, raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        tvm_session(dense())


@pytest.mark.parametrize(("error", "seen"), [(KeyboardInterrupt,) * 2, (ZeroDivisionError, Fail)])
def test_a_fault_in_a_run_leaves_the_session_on_tvm(error, seen, monkeypatch):
    session, feeds = tvm_session(broadcast()), {"x": random(4, 8), "z": random(1, 8)}
    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr(Builder, "variant", raising(error()))
        session.run(None, feeds)
    assert session.run(None, feeds)[0].shape == (4, 8)
    assert session.get_providers()[0] == "tvm"


def test_a_long_compile_shows_progress_on_a_terminal(empty_cache_dir, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    check(dense(), rows())
    assert "compiling" in terminal.getvalue()


@pytest.mark.linux
def test_three_hundred_sessions_leak_nothing(executor):
    process, model = psutil.Process(), dense().SerializeToString()

    def usage_after(sessions):
        for _ in range(sessions):
            tvm_session(model, threads=1, executor=executor).run(None, rows())
        gc.collect()
        providers = sum(type(each) is Provider for each in gc.get_objects())
        with open("/proc/self/maps") as maps:
            libraries = sum(line.split()[1:] == ANONYMOUS_CODE for line in maps)
        return process.memory_info().rss, providers, libraries, process.num_fds()

    (memory, *counts), (memory_later, *counts_later) = usage_after(50), usage_after(300)
    assert counts_later == counts
    assert memory_later - memory < 2e6


@pytest.mark.linux
def test_sessions_work_after_fork_and_in_spawn_workers_and_exit_cleanly(empty_cache_dir, tmp_path):
    script = tmp_path / "workers.py"
    script.write_text("""
import ctypes, multiprocessing, sys
sys.path.insert(0, ".")
from tests.provider.models import broadcast, dense, matrix, rows
from tests.support import assert_close, check, cpu_session, random

def work(inherited=None):
    check(dense(matrix(width=256)), rows(500, 256))
    if inherited:  # the second needs a variant, which the child compiles
        for other in (5000, 1):
            feeds = {"x": random(5000, 8), "z": random(other, 8)}
            expected = cpu_session(broadcast()).run(None, feeds)[0]
            assert_close(inherited.run(None, feeds)[0], expected)

if __name__ == "__main__":
    session = check(broadcast(), {"x": random(5000, 8), "z": random(5000, 8)})
    for method, arguments in (("fork", [session]), ("spawn", [])):
        worker = multiprocessing.get_context(method).Process(target=work, args=arguments)
        worker.start()
        worker.join()
        print(worker.exitcode)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # still alive at exit
""")
    launcher = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(launcher, script).split() == ["0", "0"]
