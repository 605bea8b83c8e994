"""Telling the shim when `RunOptions.terminate` is set, which ORT does not show to a plugin."""

import functools
import itertools
import weakref

import onnxruntime

from tvm_ep.provider import shim
from tvm_ep.runtime.lock import ProcessLock

_NUMBER_KEY = "tvm_ep.run_options"  # as in native/controls.c

_numbers: weakref.WeakKeyDictionary[onnxruntime.RunOptions, int] = weakref.WeakKeyDictionary()
_count = itertools.count()
_numbering = ProcessLock()


def watch(run_options: object) -> None:
    """From now on, setting their flag stops our kernels too."""
    if not isinstance(run_options, onnxruntime.RunOptions) or run_options in _numbers:
        return
    with _numbering:
        if run_options not in _numbers:
            _hear_the_setter()
            number = 1 + next(_count) % (2**32 - 1)
            run_options.add_run_config_entry(_NUMBER_KEY, str(number))
            _numbers[run_options] = number


@functools.cache
def _hear_the_setter() -> None:
    """Polling the flag instead would need the GIL between kernels."""
    flag = onnxruntime.RunOptions.terminate

    def set_flag(run_options: onnxruntime.RunOptions, value: bool) -> None:
        flag.fset(run_options, value)
        if number := _numbers.get(run_options):
            shim.set_terminated(number, run_options.terminate)

    onnxruntime.RunOptions.terminate = property(flag.fget, set_flag, doc=flag.__doc__)
