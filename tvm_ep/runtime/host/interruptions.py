"""Stopping a compile from outside: by a signal handler's exception, or by cancelling the load."""

import contextlib
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_MARK = "[tvm_ep] interrupted by "
_SIGACTION_BYTES = 256  # more than the struct takes on any Linux
_SIGNALS = tuple(signal.valid_signals())

_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_libc.signal.restype = ctypes.c_void_p
_this_thread = threading.local()


class _Unwinding(BaseException):
    """Stands in for a handler's exception, so that no `except Exception` takes it for a fault."""


class Cancelled(BaseException):
    """The load was cancelled. No `except Exception` may take this for a fault either."""


@contextlib.contextmanager
def cancellable(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """In this block and on this thread, `checkpoint` raises once that function returns true."""
    _this_thread.is_cancelled = is_cancelled
    try:
        yield
    finally:
        vars(_this_thread).pop("is_cancelled", None)


def checkpoint() -> None:
    if getattr(_this_thread, "is_cancelled", bool)():
        raise Cancelled


def unswallowed(function: Callable[[], T]) -> T:
    """Calls a function. If a signal handler raises meanwhile, so does this, whatever is caught.

    A context manager would not do, as a signal can come between its block and its `__exit__`.
    """
    guards = _Guards(spares_ctrl_c=True)  # nothing takes a KeyboardInterrupt for a fault
    try:
        guards.install()
        guards.unwinds = True
        guards.raise_first()
        return function()
    finally:
        guards.unwinds = False
        guards.remove()
        guards.raise_first()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """What a signal handler raises waits for the end of this block.

    It is for imports: a package such as TVM cannot be imported again once that has failed halfway.
    """
    guards = _Guards(spares_ctrl_c=False)
    try:
        guards.install()
        yield
    finally:
        guards.remove()
        guards.raise_first()


class _Guards:
    """Signal handlers that stand in front of the program's own, and keep what those raise."""

    def __init__(self, spares_ctrl_c: bool) -> None:
        self.unwinds = False  # whether the interrupted code stops at once
        self._raised: list[BaseException] = []
        self._is_over = False
        self._pairs = {
            number: (handler, functools.partial(self._handle, handler))
            for number, handler in _handlers().items()
            if not (spares_ctrl_c and handler is signal.default_int_handler)
        }

    def install(self) -> None:
        for number, (handler, guard) in self._pairs.items():
            _swap(number, handler, guard)

    def remove(self) -> None:
        try:
            while self._pairs:
                number, (handler, guard) = self._pairs.popitem()
                _swap(number, guard, handler)
        finally:
            self._is_over = True  # a handler may have kept a guard, to put it back later

    def raise_first(self) -> None:
        if self._raised:
            raise self._raised[0] from None

    def _handle(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if self._is_over:
                raise
            self._raised.append(error)
            if self.unwinds:
                raise _Unwinding from None


def hold(error: BaseException) -> str:
    """Keeps the exception for `raise_held`. Returns the message that crosses ORT in its place."""
    error.__context__ = None  # tracebacks would keep views of memory that ORT is about to free
    _this_thread.held = error.with_traceback(None)
    return f"{_MARK}{type(error).__name__}"


def raise_held(error_from_ort: Exception) -> None:
    """If ORT's error stands for an interruption, raises that."""
    if _MARK in str(error_from_ort) and "held" in vars(_this_thread):
        raise vars(_this_thread).pop("held") from None


def _handlers() -> dict[int, Callable[..., Any]]:
    """The signal handlers that may run on this thread, which are none unless it is the main one."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = ((number, signal.getsignal(number)) for number in _SIGNALS)
    return {number: handler for number, handler in handlers if callable(handler)}


def _swap(number: int, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Replaces a Python handler. The system keeps its flags, and any handler that C code set."""
    if signal.getsignal(number) is not old:
        return  # a handler has set another
    if sys.platform == "win32":
        in_c = _libc.signal(int(number), ctypes.c_void_p(signal.SIG_IGN))  # the only way to read it
        signal.signal(number, new)
        _libc.signal(int(number), ctypes.c_void_p(in_c))
    else:
        _libc.sigaction(int(number), None, action := ctypes.create_string_buffer(_SIGACTION_BYTES))
        signal.signal(number, new)
        _libc.sigaction(int(number), action, None)
