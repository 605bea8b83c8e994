"""Locks that survive a fork. A child has only the thread that forked, so no other may be missed.

Our own locks start afresh in a child. Those of other code, such as Python's importer and LLVM,
cannot be, so a fork waits for the short stretches in which we may hold one.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")

_PATIENCE_SECONDS = 60  # of a fork, whose thread may itself hold what a stretch is waiting for


class ProcessLock:
    """A reentrant lock that a child never finds held by a thread that is gone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _renew_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class computed_once(Generic[T]):
    """`functools.cached_property`, without the lock that it takes before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> "computed_once[T]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.inside: set[int] = set()  # threads, as are the next
        self.forking: set[int] = set()


_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()
_gate = _Gate()


@contextlib.contextmanager
def forks_held_off() -> Iterator[None]:
    """Makes another thread's fork wait for this block, which must not wait for another thread."""
    gate, thread = _gate, threading.get_ident()
    if thread in gate.inside:
        yield
        return
    try:
        with gate.changed:
            gate.changed.wait_for(lambda: gate.forking <= {thread})
            gate.inside.add(thread)
        yield
    finally:
        gate.inside.discard(thread)
        if gate is _gate:  # or else this thread forked, and is the child
            with gate.changed:
                gate.changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    with _gate.changed:
        _gate.forking.add(thread)
        _gate.changed.wait_for(lambda: _gate.inside <= {thread}, _PATIENCE_SECONDS)


def _after_fork_in_parent() -> None:
    with _gate.changed:
        _gate.forking.discard(threading.get_ident())
        _gate.changed.notify_all()


def _after_fork_in_child() -> None:
    global _gate
    _gate = _Gate()
    for lock in _locks:
        lock._renew_if_orphaned()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
