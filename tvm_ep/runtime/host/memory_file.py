"""Getting bytes out of TVM, which writes code only to files, with no need of a disk."""

import ctypes
import os
import resource
from collections.abc import Callable
from typing import Any

from tvm_ep.errors import CompileError

_CLOSE_ON_EXEC = 1
_AMPLE_BYTES = 1 << 28  # for any one function

_libc = ctypes.CDLL(None, use_errno=True)


def saved(module: Any, kind: str, most_bytes: Callable[[], int]) -> bytes:
    """What a TVM module writes as a file of that kind.

    LLVM ends the process if a write fails. Only `ulimit -f` can make this one fail, so that is
    checked first, against a bound that may be slow to compute.
    """
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if 0 <= limit < _AMPLE_BYTES and limit < most_bytes():
        raise CompileError(f"cannot compile while `ulimit -f` limits files to {limit} bytes")
    descriptor = _libc.memfd_create(b"tvm_ep", _CLOSE_ON_EXEC)  # conda's `os` module lacks it
    if descriptor < 0:
        raise CompileError(f"cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "rb") as file:
        module.write_to_file(f"/proc/self/fd/{descriptor}", kind)
        return file.read()
