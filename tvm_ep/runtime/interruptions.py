"""Stopping a compile from outside: by a signal handler's exception, or by cancelling the load."""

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


class Cancelled(BaseException):
    """The load was cancelled. No `except Exception` may take this for a fault either."""


@contextlib.contextmanager
def cancellable(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """`checkpoint` asks that function, on this thread and in this block."""
    _this_thread.is_cancelled = is_cancelled
    try:
        yield
    finally:
        vars(_this_thread).pop("is_cancelled", None)


def checkpoint() -> None:
    if getattr(_this_thread, "is_cancelled", bool)():
        raise Cancelled


def unswallowed() -> contextlib.AbstractContextManager[None]:
    """If a signal handler raises in this block, the block raises the same, whatever it catches."""
    return _guarding_handlers(postpones=False)


def postponed() -> contextlib.AbstractContextManager[None]:
    """What a signal handler raises waits for the end of this block.

    It is for imports: a package such as TVM cannot be imported again once that has failed halfway.
    """
    return _guarding_handlers(postpones=True)


@contextlib.contextmanager
def _guarding_handlers(postpones: bool) -> Iterator[None]:
    raised: list[BaseException] = []

    def guard(handler: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except BaseException as error:
                raised.append(error)
                if not postpones:
                    raise _Unwinding from None

        return guarded

    handlers = _handlers()
    if not postpones and handlers.get(signal.SIGINT) is signal.default_int_handler:
        del handlers[signal.SIGINT]  # nothing takes its KeyboardInterrupt for a fault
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
    """Python runs them only on the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = ((number, signal.getsignal(number)) for number in _SIGNALS)
    return {number: handler for number, handler in handlers if callable(handler)}


def _swap(number: int, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Only Python's side changes: the kernel keeps the flags, and a handler that C code set."""
    if signal.getsignal(number) is old:  # a handler may have set another
        _libc.sigaction(int(number), None, action := ctypes.create_string_buffer(_SIGACTION_BYTES))
        signal.signal(number, new)
        _libc.sigaction(int(number), action, None)
