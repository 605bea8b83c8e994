"""What both ways through the trees need: the packed forest's tables, rows' probes and the votes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, Pointer, address_of, apply, below, const, where
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.trees import TreeEnsemble
from tvm_ep.runtime.program.trees.layout import CATEGORIES_IN_A_PROBE, Header

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_ROWS_TOGETHER = 8  # whose additions hide each other's latency


class Tables:
    """An ensemble's memory, within the function that is being written."""

    def __init__(self, code: CodeWriter, ensemble: TreeEnsemble) -> None:
        self.code, self.ensemble, self.forest = code, ensemble, ensemble.forest
        self.word, self.dtype = ensemble.forest.word, ensemble.store.dtype
        self._bits_type = self.dtype.replace("float", "int")
        self._header = Pointer(address_of(ensemble.forest.header.element), "int64")
        self.first_set_probe = self.count(Header.FIRST_SET_PROBE)
        self.has_sets = below(self.first_set_probe, self.forest.probes)
        self.columns = self.table(Header.COLUMN_TABLE, "int32")
        self._nans = self.table(Header.NAN_TABLE, self.word)
        self._categories = self.table(Header.CATEGORY_TABLE, self.word)
        self._first_trees = self.table(Header.TREE_TABLE, "int32")
        self._votes = self.table(Header.VOTE_TABLE, self.dtype)

    def count(self, field: Header) -> Size:
        return self.code.integer(self._header[int(field)])

    def table(self, field: Header, dtype: str) -> Pointer:
        return Pointer(self.code.index(self._header.address + self.count(field)), dtype)

    def describe_rank(self, rank: Size) -> list[Size]:
        """A rank's probe, its first edge and its number of edges."""
        described = self.table(Header.RANK_TABLE, "uint32")
        return [self.code.integer(described[3 * rank + i]) for i in range(3)]

    def bits_at(self, row: Size, column: Size) -> Expr:
        """The bits of a row's element, in a word."""
        x = self.ensemble.x
        element = substitute(x.element, {self.ensemble.row: row, x.axis: column})
        return element.reinterpret(self._bits_type).astype(self.word)

    def key(self, bits: Expr, probe: Size) -> Expr:
        """The integer that a probe makes of a float's bits, before it looks at any categories."""
        magnitude = bits & int(np.iinfo(self._bits_type).max)
        infinity = int(np.array(np.inf, self.dtype).view(self._bits_type))
        return where(
            magnitude > infinity, self._nans[probe], where(bits < 0, -magnitude, magnitude)
        )

    def category_bits(self, key: Expr, probe: Size) -> Expr:
        """A set probe's value for that key."""
        limits = self._categories + (probe - self.first_set_probe) * 2 * CATEGORIES_IN_A_PROBE
        bits = (
            ((key >= limits[2 * bit]) & (key <= limits[2 * bit + 1])).astype(self.word) << bit
            for bit in range(CATEGORIES_IN_A_PROBE)
        )
        return functools.reduce(Expr.__or__, bits)

    def _result(self, row: Size, target: Size) -> Expr:
        ensemble = self.ensemble
        return substitute(ensemble.store, {ensemble.row: row, ensemble.target: target})

    def clear_results(self, first: Size, rows: Size) -> None:
        targets, results = self.ensemble.target.extent, address_of(self._result(first, 0))
        no_vote = const(-0.0 if self.ensemble.kind == "add" else np.nan, self.dtype)
        with self.code.loop(rows * targets) as place:
            self.code.store(Pointer(results, self.dtype)[place], no_vote)

    def add_votes(
        self,
        rows: tuple[Size, Size],
        trees: tuple[Size, Size],
        leaf_of: Callable[[Size, Size], Size],
    ) -> None:
        """Adds some trees' votes to some rows' results, in order. Each is a start and a length.

        `leaf_of(tree, row)` is the number of the leaf that was reached, with the row counted from
        the first of these.
        """
        code, width = self.code, self.forest.votes_per_leaf
        together = _ROWS_TOGETHER if width <= code.lanes and rows[1] != 1 else 1
        with code.loop(self.ensemble.target.extent // width) as group:
            start, end = (code.integer(self._first_trees[group + i]) for i in (0, 1))
            start = code.index(maximum(start, trees[0]))
            count = code.index(maximum(minimum(end, trees[0] + trees[1]) - start, 0))

            def add(own: list[Size]) -> None:
                for vote in code.vectors(width):
                    places = [self._result(rows[0] + row, group * width + vote) for row in own]
                    totals = code.variables(places)
                    with code.loop(count, start) as tree:
                        for row, total in zip(own, totals, strict=True):
                            weight = self._votes[leaf_of(tree, row) * width + vote]
                            code.assign(total, self._combined(total, weight))
                    for place, total in zip(places, totals, strict=True):
                        code.store(place, total)

            with code.when(below(0, count)):
                whole = code.index(rows[1] // together)
                with code.loop(whole) as some:
                    add([some * together + row for row in range(together)])
                if together > 1:
                    with code.loop(rows[1] - whole * together, whole * together) as row:
                        add([row])

    def _combined(self, total: Expr, weight: Expr) -> Expr:
        if self.ensemble.kind == "add":
            return total + weight
        wins = weight < total if self.ensemble.kind == "min" else weight > total
        return where(wins | apply("is_nan", total), weight, total)
