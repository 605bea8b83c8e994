"""A forked child finds no lock held, and no import half done."""

import os
import signal
import threading
import time

import pytest

from tvm_ep.runtime.host.lock import ProcessLock, computed_once, forks_held_off
from tvm_ep.runtime.program.program import Fault
from tvm_ep.runtime.storage.cache import Cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

pytestmark = pytest.mark.linux


def in_child(work):
    """Whether the work gave something true, without hanging."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def in_child_while_a_thread_is_inside(work):
    """`work` takes a function to call at its most awkward moment."""
    inside, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(lambda: (inside.set(), leave.wait()),))
    thread.start()
    inside.wait()
    try:
        return in_child(lambda: work(lambda: None))
    finally:
        leave.set()
        thread.join()


def test_a_lock_of_another_thread_is_free_in_the_child():
    lock = ProcessLock()

    def work(pause):
        with lock:
            pause()
        return True

    assert in_child_while_a_thread_is_inside(work)


def test_a_property_that_another_thread_is_computing_does_not_block():
    class Lazy:
        def __init__(self, pause):
            self.pause = pause

        @computed_once
        def value(self):
            self.pause()
            return object()

    assert in_child_while_a_thread_is_inside(lambda pause: (x := Lazy(pause)).value is x.value)


def test_a_child_does_not_keep_its_parents_cache_lock(tmp_path):
    def make(pause):
        return Cache(tmp_path).get_or_make("aa", Fault, lambda: pause() or Fault("made"))

    child_reports = os.pipe()

    def daemonise():
        inside = threading.Event()
        threading.Thread(target=make, args=(lambda: (inside.set(), time.sleep(60)),)).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            os.write(child_reports[1], make(lambda: None).message.encode())
        return True

    assert in_child(daemonise)
    os.close(child_reports[1])
    assert os.read(child_reports[0], 10) == b"made"


def test_a_fork_waits_for_a_stretch_that_holds_it_off():
    inside, finished = threading.Event(), []

    def stretch():
        with forks_held_off(), forks_held_off():
            inside.set()
            time.sleep(0.1)
            finished.append(True)

    def child():
        with forks_held_off():
            return finished

    threading.Thread(target=stretch).start()
    inside.wait()
    assert in_child(child)
    with forks_held_off():  # nor does it wait for its own thread
        assert in_child(child)
