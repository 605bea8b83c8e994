import os
import signal
import time

import pytest

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.measure.worker import Worker, WorkerLostError
from tvm_ep.options import Options


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


def test_calls_share_one_other_process(worker):
    assert worker.call(os.getpid) == worker.call(os.getpid) != os.getpid()


def test_an_error_comes_back_with_its_message(worker):
    with pytest.raises(OptionError, match="did you mean 'executor'"):
        worker.call(Options.parse, {"exector": "vm"})
    with pytest.raises(TvmEpError, match="ZeroDivisionError"):
        worker.call(divmod, 1, 0)


def test_a_crash_costs_one_call(worker):
    with pytest.raises(WorkerLostError, match=r"killed by SIGTERM|exited with status 3"):
        worker.call(signal.raise_signal, signal.SIGTERM)  # which on Windows is an exit
    assert worker.call(abs, -1) == 1


def test_a_hang_costs_one_call(worker):
    with pytest.raises(WorkerLostError, match="no answer"):
        worker.call(time.sleep, 600, timeout_s=0.1)
    assert worker.call(abs, -1) == 1
