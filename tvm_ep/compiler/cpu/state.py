"""The copies that keep a state: of its old value, unless it is in place, and of a cache's rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Kernel, Schedule
from tvm_ep.compiler.ir.expr import (
    Guarded,
    IsNegative,
    Load,
    Pointer,
    Read,
    address_of,
    const,
    lift,
)
from tvm_ep.compiler.ir.sizes import Size, axes_of, maximum, minimum, product, stride
from tvm_ep.compiler.ir.state import CarryOver, StoreRows
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_COPY = 24  # in multiply-adds: a state has left the cache since the last run


@dataclass(frozen=True)
class CopyUnlessInPlace(Schedule[CarryOver]):
    strategy = "copy unless in place"
    copy: Kernel

    def work(self, carry: CarryOver) -> Size:
        """A state that keeps its size is likely in place, and then not worth waking a thread."""
        grows = minimum(maximum(carry.result.size - Load.of(carry.original).tensor.size, 0), 1)
        return carry.result.size * grows * _COST_OF_A_COPY

    def emit(self, code: CodeWriter, carry: CarryOver) -> None:
        gap = address_of(carry.store) - address_of(carry.original)
        corners = (dict.fromkeys(carry.axes, 0), {axis: axis.extent - 1 for axis in carry.axes})
        first, last = (lift(substitute(gap, corner)).equals(0) for corner in corners)
        with code.when(~(first & last)):
            if (kept := _kept_rows(carry)) is None:
                self.copy.emit(code)
            else:
                _copy_runs(code, carry, kept)


def _kept_rows(carry: CarryOver) -> Size | None:
    """Of a cache of narrow rows that keeps its first few and zeroes the others, their number.

    Vectors of such elements are short, and bring in memory far more slowly than one long copy.
    """
    value = carry.value
    is_cut = isinstance(value, Guarded) and isinstance(value.condition, IsNegative)
    if not is_cut or len(carry.axes) < 2 or np.dtype(value.dtype).itemsize >= 4:
        return None
    assert isinstance(value, Guarded)
    row, feature = carry.axes[-2:]
    kept = row - IsNegative.of(value.condition).size
    offsets = (Read.of(each).offset for each in (carry.store, carry.original))
    is_dense = all(
        (stride(each, row), stride(each, feature)) == (feature.extent, 1) for each in offsets
    )
    is_plain = value.then is carry.original and value.otherwise is const(0, value.dtype)
    return kept if is_dense and is_plain and axes_of(kept).isdisjoint((row, feature)) else None


def _copy_runs(code: CodeWriter, carry: CarryOver, kept: Size) -> None:
    *outer, row, feature = carry.axes
    with code.shared([axis.extent for axis in outer], row.extent, split_runs=True) as (
        index,
        first,
        count,
    ):
        at = {**dict(zip(outer, index, strict=True)), row: first, feature: 0}
        store, original, own = substitute((carry.store, carry.original, kept), at)
        copied = code.index(minimum(maximum(own - first, 0), count) * feature.extent)
        code.copy(store, original, copied)
        rest = Pointer(address_of(store), store.dtype) + copied
        for i in code.vectors(count * feature.extent - copied, code.wide):
            code.store(rest[i], const(0, store.dtype))


@dataclass(frozen=True)
class RowCopy(Schedule[StoreRows]):
    strategy = "rows in turn"

    def work(self, rows: StoreRows) -> Size:
        return product(axis.extent for axis in rows.nest) * _COST_OF_A_COPY

    def emit(self, code: CodeWriter, rows: StoreRows) -> None:
        start, heads = code.share(rows.head.extent)
        with code.loop(heads, start) as head:
            count = code.index(substitute(rows.count, {rows.head: head}))
            with code.loop(count) as row:
                for j in code.vectors(rows.feature.extent):
                    at = {rows.head: head, rows.row: row, rows.feature: j}
                    code.store(*substitute((rows.store, rows.value), at))
