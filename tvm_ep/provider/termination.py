"""ORT's two flags that stop a run and a load. It shows neither to a plugin, so we hear them set.

Polling instead would take the GIL between kernels.
"""

import contextlib
import functools
import itertools
import weakref

import onnxruntime

from tvm_ep.provider import shim
from tvm_ep.runtime.host import c_library, interruptions
from tvm_ep.runtime.host.lock import ProcessLock

_NUMBER_KEY = "tvm_ep.run_options"  # as in native/plugin/controls.c

_numbers: weakref.WeakKeyDictionary[onnxruntime.RunOptions, int] = weakref.WeakKeyDictionary()
_count = itertools.count()
_cancelled: weakref.WeakSet[onnxruntime.SessionOptions] = weakref.WeakSet()
_numbering = ProcessLock()


def watch(run_options: object) -> None:
    """From now on, setting `terminate` on these run options stops our kernels too."""
    if c_library.WHY_ABSENT:
        return
    if not isinstance(run_options, onnxruntime.RunOptions) or run_options in _numbers:
        return
    with _numbering:
        if run_options not in _numbers:
            _hear_terminate()
            number = 1 + next(_count) % (2**32 - 1)
            run_options.add_run_config_entry(_NUMBER_KEY, str(number))
            _numbers[run_options] = number


@functools.cache
def _hear_terminate() -> None:
    flag = onnxruntime.RunOptions.terminate

    def set_flag(run_options: onnxruntime.RunOptions, value: bool) -> None:
        flag.fset(run_options, value)
        if number := _numbers.get(run_options):
            shim.set_terminated(number, run_options.terminate)

    onnxruntime.RunOptions.terminate = property(flag.fget, set_flag, doc=flag.__doc__)


def watch_load(options: onnxruntime.SessionOptions) -> contextlib.AbstractContextManager[None]:
    """In this block, `set_load_cancellation_flag` stops a compile too."""
    with _numbering:
        _hear_cancellation()
    return interruptions.cancellable(lambda: options in _cancelled)


@functools.cache
def _hear_cancellation() -> None:
    in_ort = onnxruntime.SessionOptions.set_load_cancellation_flag

    @functools.wraps(in_ort)
    def set_flag(options: onnxruntime.SessionOptions, value: bool) -> None:
        in_ort(options, value)
        (_cancelled.add if value else _cancelled.discard)(options)

    onnxruntime.SessionOptions.set_load_cancellation_flag = set_flag
