"""The process's packed weights. Equal ones are held once, for as long as some session uses them."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tvm_ep.runtime.host import memory
from tvm_ep.runtime.program.program import ALIGNMENT
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.digest import digest

_HUGE_PAGE = 2 << 20

_arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Request:
    """An array that is made only if the store has none under its key."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    make: Callable[[], Array]
    when_copied: Callable[[], None] = lambda: None  # what `make` read is no longer needed

    @property
    def nbytes(self) -> int:
        return nbytes(self.shape, self.dtype)


def nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def fetch(requests: Iterable[Request]) -> list[Array]:
    """Dense, aligned arrays, which are shared and must never be written."""
    requests = list(requests)
    slab = _Slab(sum(request.nbytes + ALIGNMENT for request in requests))
    # The largest need the most room to work in, so they are made while the others take none.
    largest_first = sorted(requests, key=lambda request: -request.nbytes)
    arrays = {request.key: _fetch(request, slab) for request in largest_first}
    return [arrays[request.key] for request in requests]


def share(key: str, array: Array) -> Array:
    """The array that the store has under this key; from now on this one, if it had none."""
    return _arrays.setdefault(key, array)


def _fetch(request: Request, slab: "_Slab") -> Array:
    if (array := _arrays.get(request.key)) is not None:
        return array
    made = slab.peek(request.shape, request.dtype)
    made[...] = request.make()
    request.when_copied()
    # Different weights and recipes can still give equal arrays, as a tied weight's do.
    array = share(digest(repr((request.shape, request.dtype)), made), made)
    if array is made:
        slab.keep(made)
    else:
        slab.discard(made)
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

    def peek(self, shape: tuple[int, ...], dtype: str) -> Array:
        """The next array, which must then be passed to `keep` or to `discard`."""
        return np.ndarray(shape, dtype, memoryview(self._memory), self._offset)

    def keep(self, array: Array) -> None:
        weakref.finalize(array, self._give_back, self._offset, array.nbytes).atexit = False
        self._offset += array.nbytes + -array.nbytes % ALIGNMENT

    def discard(self, array: Array) -> None:
        self._give_back(self._offset, array.nbytes)

    def _give_back(self, offset: int, size: int) -> None:
        memory.discard_pages(self._start + offset, size)
