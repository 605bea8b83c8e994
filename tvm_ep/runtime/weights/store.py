"""The process's packed weights. Equal ones are held once, for as long as some session uses them."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tvm_ep.runtime.host import c_library, memory
from tvm_ep.runtime.program.program import ALIGNMENT
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.digest import digest

_HUGE_PAGE = 2 << 20
_WORTH_A_THREAD = 2 << 20  # bytes to pack
_MOST_THREADS = 4  # each holds a weight's temporary copies, and memory soon limits them
# Weights beyond both are packed one at a time, or their copies would set the process's peak.
_LARGE, _LARGE_SHARE = 24 << 20, 1 / 16

_arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Request:
    """An array that is made only if the store has none under its key."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    fill: Callable[[Array], None]
    when_copied: Callable[[], None] = lambda: None  # what `fill` read is no longer needed

    @property
    def nbytes(self) -> int:
        return nbytes(self.shape, self.dtype)


def nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def fetch(requests: Iterable[Request]) -> list[Array]:
    """Dense, aligned arrays, which are shared and must never be written."""
    requests = list(requests)
    arrays = {r.key: array for r in requests if (array := _arrays.get(r.key)) is not None}
    missing = {request.key: request for request in requests if request.key not in arrays}
    # The largest need the most room to work in, so they are made while the others take none.
    largest_first = sorted(missing.values(), key=lambda request: -request.nbytes)
    size = sum(request.nbytes + ALIGNMENT for request in largest_first)
    slab = _Slab(size)
    places = [slab.take(request.shape, request.dtype) for request in largest_first]
    threads = min(c_library.usable_cores(b""), _MOST_THREADS, size // _WORTH_A_THREAD)
    most_together = max(size * _LARGE_SHARE, _LARGE) if threads > 1 else -1
    alone = sum(request.nbytes > most_together for request in largest_first)
    made = list(map(_fill, largest_first[:alone], places))
    with ThreadPoolExecutor(max(threads, 1)) as pool:  # NumPy lets go of the GIL
        made += pool.map(_fill, largest_first[alone:], places[alone:])
    arrays.update(zip((request.key for request in largest_first), made, strict=True))
    return [arrays[request.key] for request in requests]


def share(key: str, array: Array) -> Array:
    """The array that the store has under this key; from now on this one, if it had none."""
    return _arrays.setdefault(key, array)


def _fill(request: Request, place: Array) -> Array:
    request.fill(place)
    request.when_copied()
    # Different weights and recipes can still give equal arrays, as a tied weight's do.
    array = share(digest(repr((request.shape, request.dtype)), place), place)
    return share(request.key, array)


class _Slab:
    """One mapping for many arrays, so that small ones get huge pages too.

    Only the pages that are written take memory, and an array gives its pages back when it dies.
    """

    def __init__(self, size: int) -> None:
        self._memory = memory.allocate(size + _HUGE_PAGE)
        self._start = ctypes.addressof(self._memory)
        self._offset = 0
        if size >= 2 * _HUGE_PAGE:
            self._offset = -self._start % _HUGE_PAGE
            memory.prefer_huge_pages(self._start + self._offset, size - size % _HUGE_PAGE)

    def take(self, shape: tuple[int, ...], dtype: str) -> Array:
        array: Array = np.ndarray(shape, dtype, memoryview(self._memory), self._offset)
        weakref.finalize(array, self._give_back, self._offset, array.nbytes).atexit = False
        self._offset += array.nbytes + -array.nbytes % ALIGNMENT
        return array

    def _give_back(self, offset: int, size: int) -> None:
        memory.discard_pages(self._start + offset, size)
