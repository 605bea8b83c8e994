"""The k best of each row, by insertion into a sorted list. Of equal values, the first wins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, below, const, guarded, lift
from tvm_ep.compiler.ir.sizes import Size, minimum
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.top_k import TopK

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

LARGEST_K = 128
"""Insertion takes time in proportion to k, where a heap takes its logarithm."""

_COST_OF_A_CANDIDATE = 32  # in multiply-adds


@dataclass(frozen=True)
class InsertionTopK(TopK, Kernel):
    @property
    def work(self) -> Size:
        return self.row.extent * self.column.extent * _COST_OF_A_CANDIDATE

    def _beats(self, a: Expr, b: Expr) -> Expr:
        a, b = (a, b) if self.largest else (b, a)
        return (a > b) | (apply("is_nan", a) & b.equals(b)) if a.is_float else a > b

    def emit(self, code: CodeWriter) -> None:
        k = self.place.extent
        # One more than k, for the entry that drops off the end.
        values, positions = code.scratch(self.value.dtype, k + 1), code.scratch("int64", k + 1)
        start, count = code.share(self.row.extent)
        with code.loop(count, start) as row:
            with code.loop(self.column.extent) as column:
                candidate = code.variable(
                    substitute(self.value, {self.row: row, self.column: column})
                )
                free = code.variable(lift(minimum(column, k)))
                at = as_index(free)
                moves_up = self._beats(candidate, values[at - 1])
                with code.repeat(guarded(below(0, at), moves_up, const(False, "bool"))):
                    code.store(values[at], values[at - 1])
                    code.store(positions[at], positions[at - 1])
                    code.assign(free, free - 1)
                code.store(values[at], candidate)
                code.store(positions[at], lift(column))
            for place in code.vectors(k):
                for store, found in zip(self.stores, (values, positions), strict=True):
                    code.store(substitute(store, {self.row: row, self.place: place}), found[place])
