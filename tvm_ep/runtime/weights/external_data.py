"""Weights mapped from a model's external data, which take memory only for the pages in use."""

import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_ep.errors import TvmEpError
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.digest import as_bytes

_SAMPLE = 4096  # bytes

# Python's own mmap would hold a file descriptor for each array.
_libc = ctypes.CDLL(None, use_errno=True)
_REGION = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.argtypes = (*_REGION, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _REGION
_libc.madvise.argtypes = (*_REGION, ctypes.c_int)


@dataclass(frozen=True, eq=False)
class MappedArray:
    """`array` must never be written."""

    array: Array
    path: Path
    status: os.stat_result

    def drop_pages(self) -> None:
        """They are read again when next needed."""
        before = self.array.ctypes.data % mmap.PAGESIZE
        _libc.madvise(
            self.array.ctypes.data - before, before + self.array.nbytes, mmap.MADV_DONTNEED
        )

    def require_unchanged(self) -> None:
        """A file that was deleted or replaced is still intact here. One written over is not."""
        try:
            now = self.path.stat()
        except OSError:
            return
        was = self.status
        is_same_file = os.path.samestat(now, was)
        if is_same_file and (now.st_size, now.st_mtime_ns) != (was.st_size, was.st_mtime_ns):
            raise TvmEpError(f"{self.path} changed after the session was created; create it again")


def find_in_file(array: Array, path: Path, offset: int) -> MappedArray | None:
    """The same array from a file that is said to hold it, or None if that cannot be had."""
    if not array.size:
        return None
    try:
        with path.open("rb") as file:
            mapped = _map(file.fileno(), offset, array, path.absolute())
    except OSError:
        return None
    ours, theirs = as_bytes(mapped.array), as_bytes(array)
    is_same = ours[:_SAMPLE] == theirs[:_SAMPLE] and ours[-_SAMPLE:] == theirs[-_SAMPLE:]
    mapped.drop_pages()
    return mapped if is_same else None


def _map(file: int, offset: int, like: Array, path: Path) -> MappedArray:
    status, before = os.fstat(file), offset % mmap.PAGESIZE
    if not 0 <= offset <= status.st_size - like.nbytes:
        raise OSError("the file is too short")
    size = before + like.nbytes
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file, offset - before)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    array = np.ctypeslib.as_array(memory)[before:].view(like.dtype).reshape(like.shape)
    return MappedArray(array, path, status)
