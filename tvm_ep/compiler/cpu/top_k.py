"""The k best of each row. Of equal values, the first wins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Knobs, Schedule, describe
from tvm_ep.compiler.cpu.sorting import Sort
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, below, const, larger, lift, smaller, where
from tvm_ep.compiler.ir.sizes import Size, bounds, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.top_k import TopK

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_CANDIDATE = 16  # in multiply-adds
_COST_OF_A_WINNER = 512
_BLOCK = 32  # candidates, whose flags fit a word
_SHORT_ROW = 512
_FEW_WINNERS = 12  # up to which searching a short row for each is faster than sorting
_LOWEST = -(2**63)


def kernel_for(top: TopK) -> Kernel:
    offers = [Threshold().offered_for(top)]
    if _rank(top, 0, 0).dtype == "int32" and bounds(top.column.extent)[1] <= _SHORT_ROW:
        offers.insert(0, Selection().offered_for(top, bounds(top.place.extent)[1] <= _FEW_WINNERS))
    workload = describe("top_k", top.value.dtype, rows=top.row, n=top.column, k=top.place)
    return Knobs.of(workload).choose(offers)


def _rank(top: TopK, row: Size, column: Size) -> Expr:
    """A signed integer that is larger for a better candidate. NaN is the largest float."""
    x = substitute(top.candidates.element, {top.row: row, top.column: column})
    given = DTYPES[x.dtype]
    signed = DTYPES[f"int{max(given.bits, 32)}"]
    lowest, highest = signed.values[0], signed.values[-1]
    if given.is_float:
        bits = (x + 0.0).reinterpret(signed.name)  # The sum makes the two zeros equal.
        rank = where(apply("is_nan", x), highest, bits ^ (bits >> signed.bits - 1 & highest))
    elif given.is_signed or given.bits < signed.bits:
        rank = x.astype(signed.name)
    else:
        rank = x.reinterpret(signed.name) ^ lowest
    return rank if top.largest else ~rank


def _store_winner(code: CodeWriter, top: TopK, row: Size, place: Size, column: Size) -> None:
    at = {top.row: row, top.place: place, top.column: column}
    for store, value in zip(top.stores, (top.candidates.element, lift(column)), strict=True):
        code.store(*substitute((store, value), at))


@dataclass(frozen=True)
class _TopKSchedule(Schedule[TopK]):
    def work(self, top: TopK) -> Size:
        each = top.column.extent * _COST_OF_A_CANDIDATE + top.place.extent * _COST_OF_A_WINNER
        return top.row.extent * each


@dataclass(frozen=True)
class Selection(_TopKSchedule):
    """Searches a short row k times, with no branch. Each winner is the best below the last."""

    strategy = "selection"

    def emit(self, code: CodeWriter, top: TopK) -> None:
        length, lane = top.column.extent, code.lane(code.lanes, code.lanes)
        room = round_up(length, code.lanes)
        keys = code.scratch("int64", room + code.lanes)
        code.store(keys[length + lane], const(_LOWEST, "int64"))
        start, count = code.share(top.row.extent)
        with code.loop(count, start) as row:
            for j in code.vectors(length):  # With its position, each rank is unique.
                code.store(keys[j], _rank(top, row, j).astype("int64") << 32 | lift(_SHORT_ROW - j))
            last = code.variable(const(-1 - _LOWEST, "int64"))
            with code.loop(top.place.extent) as place:
                best = code.variable(const(_LOWEST, "int64"), lane)
                for j in code.masked_vectors(room, lane):
                    code.assign(best, larger(best, where(keys[j] < last, keys[j], _LOWEST)))
                code.assign(last, code.across("max", best))
                _store_winner(code, top, row, place, code.integer(_SHORT_ROW - (last & 0xFFFF)))


@dataclass(frozen=True)
class Threshold(_TopKSchedule):
    """Finds a rank that at least k candidates reach, and sorts only those that do.

    The row is dealt into 2k groups or more. The k-th best of their winners is such a rank, and few
    others reach it, whether the row is in random order or is sorted.
    """

    strategy = "threshold"

    def emit(self, code: CodeWriter, top: TopK) -> None:
        length, k, dtype = top.column.extent, top.place.extent, _rank(top, 0, 0).dtype
        keys = code.scratch(dtype, length)
        columns, order, spare = (code.scratch("int64", length) for _ in range(3))
        groups, lowest = round_up(2 * k, _BLOCK), const(DTYPES[dtype].values[0], dtype)
        start, count = code.share(top.row.extent)
        with code.when(below(0, k)), code.loop(count, start) as row:
            threshold = code.variable(lowest)
            with code.when(below(2 * groups, length)):
                for group in code.vectors(groups, _BLOCK):
                    best = code.variable(lowest, group)
                    with code.loop(length // groups) as turn:
                        code.assign(best, larger(best, _rank(top, row, turn * groups + group)))
                    code.store(keys[group], best)
                code.call(Sort(dtype), keys.address, groups, order.address, spare.address)
                code.assign(threshold, keys[code.integer(order[k - 1])])
            found = self._gather(code, top, row, threshold, keys, columns)
            code.call(Sort(dtype), keys.address, found, order.address, spare.address)
            with code.loop(k) as place:
                column = code.integer(columns[code.integer(order[place])])
                _store_winner(code, top, row, place, column)

    def _gather(
        self,
        code: CodeWriter,
        top: TopK,
        row: Size,
        threshold: Expr,
        keys: Pointer,
        columns: Pointer,
    ) -> Size:
        """Lists the candidates that reach the threshold, and returns their number."""
        length, lane = top.column.extent, code.lane(_BLOCK, _BLOCK)
        bar, found = code.variable(threshold), code.variable(lift(0))
        above = code.variable(smaller(threshold, DTYPES[bar.dtype].values[-1] - 1) + 1)
        lane_bits = code.variable(const(1, "uint32") << lift(lane, "uint32"))
        with code.loop(ceildiv(length, _BLOCK)) as block:
            first, flags = block * _BLOCK, code.variable(const(0, "uint32"), lane)
            for j in code.masked_vectors(minimum(length - first, _BLOCK), lane):
                code.assign(flags, where(_rank(top, row, first + j) >= bar, lane_bits, 0))
            waiting = code.variable(code.across("or", flags).astype("int64"))
            with code.repeat(waiting > 0):
                exponent = (waiting & -waiting).astype("float32").reinterpret("int32") >> 23
                column, place = first + code.integer(exponent - 127), code.integer(found)
                code.store(keys[place], _rank(top, row, column))
                code.store(columns[place], lift(column))
                code.assign(found, found + 1)
                code.assign(waiting, waiting & waiting - 1)
            # Once there are k, a later one that only equals the threshold cannot win.
            code.assign(bar, where(found < top.place.extent, threshold, above))
        return code.integer(found)
