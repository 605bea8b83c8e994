"""Weights mapped from a model's external data, which take memory only for the pages in use."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_ep.errors import TvmEpError
from tvm_ep.runtime.host import memory
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.digest import as_bytes

_SAMPLE = 4096  # bytes

_mapped: weakref.WeakValueDictionary[tuple[int, ...], memory.Buffer] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class MappedArray:
    """An array in a file, and that file's status when it was mapped. It must never be written."""

    array: Array
    path: Path
    status: os.stat_result

    def drop_pages(self) -> None:
        """Lets go of the array's memory. It is read from the file again when next needed."""
        memory.drop_file_pages(self.array.ctypes.data, self.array.nbytes)

    def require_unchanged(self) -> None:
        """Raises if the file was written over. One that was deleted or replaced is intact here."""
        try:
            now = self.path.stat()
        except OSError:
            return
        if os.path.samestat(now, self.status) and _version(now) != _version(self.status):
            raise TvmEpError(f"{self.path} changed after the session was created; create it again")


def find_in_file(array: Array, path: Path, offset: int) -> MappedArray | None:
    """The same array from a file that is said to hold it, or None if that cannot be had."""
    try:
        status = path.stat()
        content = _mapped.get(_version(status)) or memory.map_file(path)
    except OSError:
        return None
    _mapped[_version(status)] = content
    if not array.size or not 0 <= offset <= len(content) - array.nbytes:
        return None
    mapped = MappedArray(
        np.ndarray(array.shape, array.dtype, memoryview(content), offset), path.absolute(), status
    )
    ours, theirs = as_bytes(mapped.array), as_bytes(array)
    is_same = ours[:_SAMPLE] == theirs[:_SAMPLE] and ours[-_SAMPLE:] == theirs[-_SAMPLE:]
    mapped.drop_pages()
    return mapped if is_same else None


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
