"""The k best of each row. Of equal values, the first wins.

A long row goes by insertion into a sorted list. A short one is searched k times, with no branch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Knobs, Schedule, describe
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, below, const, larger, lift, reduce, where
from tvm_ep.compiler.ir.sizes import Size, bounds, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.top_k import TopK

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

LARGEST_K = 128
"""Insertion takes time in proportion to k, where a heap takes its logarithm."""

_COST_OF_A_CANDIDATE = 16  # in multiply-adds
_BLOCK = 32  # candidates, which are passed over together if none beats the k-th best
_SHORT_ROW = 512
_LOWEST = -(2**63)
_EMPTY = -1  # the position of a place that has no entry yet


def _rank(x: Expr) -> Expr:
    """An integer in the order of the floats. NaN is the highest, and the zeros are equal."""
    bits, highest = (x + 0.0).reinterpret("int32"), 2**31 - 1
    return where(apply("is_nan", x), highest, bits ^ (bits >> 31 & highest))


def kernel_for(top: TopK) -> Kernel:
    is_short = top.value.dtype == "float32" and bounds(top.column.extent)[1] <= _SHORT_ROW
    offers = [Selection().offered_for(top) if is_short else None, Insertion().offered_for(top)]
    workload = describe("top_k", top.value.dtype, rows=top.row, n=top.column, k=top.place)
    return Knobs.of(workload).choose(offers)


@dataclass(frozen=True)
class _TopKSchedule(Schedule[TopK]):
    def work(self, top: TopK) -> Size:
        return top.row.extent * top.column.extent * _COST_OF_A_CANDIDATE


def _beats(top: TopK, a: Expr, b: Expr) -> Expr:
    a, b = (a, b) if top.largest else (b, a)
    return (a > b) | (apply("is_nan", a) & b.equals(b)) if a.is_float else a > b


@dataclass(frozen=True)
class Selection(_TopKSchedule):
    strategy = "selection"

    def emit(self, code: CodeWriter, top: TopK) -> None:
        """With its position, a value's rank is unique. Each is the largest below the last."""
        length, lane = top.column.extent, code.lane(code.lanes, code.lanes)
        room = round_up(length, code.lanes)
        keys = code.scratch("int64", room + code.lanes)
        code.store(keys[length + lane], const(_LOWEST, "int64"))
        start, count = code.share(top.row.extent)
        with code.loop(count, start) as row:
            candidate = substitute(top.value, {top.row: row})
            for j in code.vectors(length):
                rank = _rank(substitute(candidate, {top.column: j}))
                rank = rank if top.largest else ~rank
                code.store(keys[j], rank.astype("int64") << 32 | lift(_SHORT_ROW - j))
            last = code.variable(const(-1 - _LOWEST, "int64"))
            with code.loop(top.place.extent) as place:
                best = code.variable(const(_LOWEST, "int64"), lane)
                for j in code.masked_vectors(room, lane):
                    code.assign(best, larger(best, where(keys[j] < last, keys[j], _LOWEST)))
                code.assign(last, code.across("max", best))
                position = code.integer(_SHORT_ROW - (last & 0xFFFF))
                found = substitute(candidate, {top.column: position}), lift(position)
                for store, value in zip(top.stores, found, strict=True):
                    code.store(substitute(store, {top.row: row, top.place: place}), value)


@dataclass(frozen=True)
class Insertion(_TopKSchedule):
    strategy = "insertion"

    def emit(self, code: CodeWriter, top: TopK) -> None:
        k, length = top.place.extent, top.column.extent
        position_type = "int32" if bounds(length)[1] < 2**31 else "int64"
        room = round_up(k, code.lanes)
        values, positions = code.scratch(top.value.dtype, room), code.scratch(position_type, room)
        start, count = code.share(top.row.extent)
        with code.when(below(0, k)), code.loop(count, start) as row:
            for place in code.vectors(room):
                code.store(positions[place], const(_EMPTY, position_type))
            self._scan(code, top, values, positions, row)
            for place in code.vectors(k):
                for store, found in zip(top.stores, (values, positions), strict=True):
                    at = {top.row: row, top.place: place}
                    code.store(substitute(store, at), found[place].astype(store.dtype))

    def _scan(
        self, code: CodeWriter, top: TopK, values: Pointer, positions: Pointer, row: Size
    ) -> None:
        k, length = top.place.extent, top.column.extent

        def candidate(column: Size) -> Expr:
            return substitute(top.value, {top.row: row, top.column: column})

        def beats_the_last(column: Size) -> Expr:
            return _beats(top, candidate(column), values[k - 1])

        with code.loop(ceildiv(length, _BLOCK)) as block:
            first, size = block * _BLOCK, minimum(length - block * _BLOCK, _BLOCK)
            any_does = reduce("max", [size], lambda i: beats_the_last(first + i).astype("int32"))
            with (
                code.when(below(first, k) | (any_does > 0)),
                code.loop(size, first) as column,
                code.when(below(column, k) | beats_the_last(column)),
            ):
                self._insert(code, top, values, positions, code.variable(candidate(column)), column)

    def _insert(
        self,
        code: CodeWriter,
        top: TopK,
        values: Pointer,
        positions: Pointer,
        candidate: Expr,
        column: Size,
    ) -> None:
        """Each entry that it beats moves down a place. No branch depends on the values."""
        width, lane = code.lanes, code.lane(code.lanes, code.lanes)
        vectors = ceildiv(minimum(column + 1, top.place.extent), width)
        lists, entry = (values, positions), (candidate, lift(column, positions.dtype))
        # Shifted in registers, since a load that straddles two recent stores would stall.
        above = code.variables([candidate, const(0, positions.dtype)], lane)
        with code.loop(vectors) as number:
            place = number * width + lane
            old = code.variables([each[place] for each in lists])
            shifted = [
                code.shuffle(before, own, range(width - 1, 2 * width - 1))
                for before, own in zip(above, old, strict=True)
            ]
            gives_way, above_gives_way = (
                _beats(top, candidate, value) | position.equals(_EMPTY)
                for value, position in (old, shifted)
            )
            for each, own, moved, new, carried in zip(
                lists, old, shifted, entry, above, strict=True
            ):
                code.store(each[place], where(gives_way, where(above_gives_way, moved, new), own))
                code.assign(carried, own)
