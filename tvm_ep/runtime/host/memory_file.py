"""Getting bytes out of TVM, which writes code only to files. On Linux that needs no disk.

LLVM ends the process if a write fails, so what could make it fail is checked first.
"""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm_ep.errors import CompileError

_CLOSE_ON_EXEC = 1
_AMPLE_BYTES = 1 << 28  # for any one function


def saved(module: Any, kind: str, most_bytes: Callable[[], int]) -> bytes:
    """What a TVM module writes as a file of that kind. `most_bytes` may be slow to compute."""
    folder = None
    if sys.platform == "win32":
        # TVM opens some files by the ANSI code page, which may lack the letters of a user's name.
        if not tempfile.gettempdir().isascii():
            folder = os.path.join(os.environ["SYSTEMROOT"], "Temp")
    else:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if 0 <= limit < _AMPLE_BYTES and limit < most_bytes():
            raise CompileError(f"cannot compile while `ulimit -f` limits files to {limit} bytes")
        descriptor = ctypes.CDLL(None).memfd_create(
            b"tvm_ep", _CLOSE_ON_EXEC
        )  # conda's `os` lacks it
        if descriptor >= 0:
            with open(descriptor, "rb") as file:
                module.write_to_file(f"/proc/self/fd/{descriptor}", kind)
                return file.read()

    with tempfile.TemporaryDirectory(prefix="tvm-ep-", dir=folder) as scratch:
        free = shutil.disk_usage(scratch).free
        if free < _AMPLE_BYTES and free < most_bytes():
            raise CompileError(f"cannot compile, as the disk of {scratch} is full")
        module.write_to_file(str(path := Path(scratch, f"code.{kind}")), kind)
        return path.read_bytes()
