"""Carrying what a signal handler raises out of a compile, and across ORT, as itself."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_MARK = "[tvm_ep] interrupted by "
_SIGACTION_BYTES = 256  # more than the struct takes on any Linux
_SIGNALS = tuple(signal.valid_signals())

_libc = ctypes.CDLL(None)
_this_thread = threading.local()


class _Unwinding(BaseException):
    """Stands in for a handler's exception, so that no `except Exception` takes it for a fault."""


@contextlib.contextmanager
def unswallowed() -> Iterator[None]:
    """If a signal handler raises in this block, the block raises the same, whatever it catches."""
    raised: list[BaseException] = []

    def guard(handler: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except BaseException as error:
                raised.append(error)
                raise _Unwinding from None

        return guarded

    handlers = _handlers()
    guards = {number: guard(handler) for number, handler in handlers.items()}
    try:
        for number, guarded in guards.items():
            _swap(number, handlers[number], guarded)
        yield
    except BaseException:
        if not raised:
            raise
    finally:
        for number, guarded in guards.items():
            with contextlib.suppress(_Unwinding):
                _swap(number, guarded, handlers[number])
    if raised:
        raise raised[0]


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
    """Those that the program set. They run only on the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = ((number, signal.getsignal(number)) for number in _SIGNALS)
    return {
        number: handler
        for number, handler in handlers
        if callable(handler) and handler is not signal.default_int_handler
    }


def _swap(number: int, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Only Python's side changes: the kernel keeps the flags, and a handler that C code set."""
    if signal.getsignal(number) is old:  # a handler may have set another
        _libc.sigaction(int(number), None, action := ctypes.create_string_buffer(_SIGACTION_BYTES))
        signal.signal(number, new)
        _libc.sigaction(int(number), action, None)
