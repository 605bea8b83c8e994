"""Many walks side by side, each of one row down one tree, with no branch on the data.

All take a step in turn, so that their loads overlap. Every few steps, those that have arrived are
struck off the list. One row and many trees fill the list as well as many rows do.
"""

from __future__ import annotations

import numpy as np

from tvm_ep.compiler.cpu.trees.tables import Tables
from tvm_ep.compiler.ir.expr import Expr, Pointer, const, lift
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum
from tvm_ep.runtime.program.program import MOST_TASKS
from tvm_ep.runtime.program.trees.layout import Header

_WALKS = 1024  # under way at once, which fit the first-level cache
_UNROLLED = 4
_STEPS_BETWEEN_CHECKS = 2


class Walks:
    def __init__(self, tables: Tables, most_rows: int) -> None:
        code, forest = tables.code, tables.forest
        self._tables, self._code = tables, code
        most_rows = max(most_rows, MOST_TASKS)
        room = max(_WALKS, most_rows) + _UNROLLED
        self._places = code.scratch("uint32", room)
        # Where in `_probes` each walk's row begins, and where in `leaves` its leaf goes.
        self._tags = code.scratch("uint32", 2 * room)
        self.leaves = code.scratch("uint32", room + forest.trees)
        rows = minimum(tables.ensemble.row.extent, most_rows)
        self._probes = code.scratch(tables.word, rows * forest.probes)
        self._nodes = tables.table(Header.PLACE_TABLE, tables.word)
        self._links = Pointer(self._nodes.address, f"u{tables.word}")
        self._probe_bits = code.variable(lift(tables.count(Header.PROBE_BITS), self._links.dtype))
        self._probe_mask = code.variable((const(1, self._links.dtype) << self._probe_bits) - 1)

    def find_leaves(self, rows: tuple[Size, Size], trees: tuple[Size, Size], keep: bool) -> None:
        """Takes some rows down some trees. Each is a start and a length.

        With `keep`, `leaves` gets a list for each tree. Otherwise the votes go into the results.
        """
        code, tables, count = self._code, self._tables, rows[1]
        self._make_probes(*rows)
        most = code.index(maximum(_WALKS // count, 1))
        with code.loop(ceildiv(trees[1], most)) as turn:
            done = code.index(turn * most)
            some = code.index(trees[0] + done), code.index(minimum(trees[1] - done, most))
            self._start(count, some, done * count if keep else 0)
            with code.when(tables.has_sets):
                self._walk(count * some[1], with_sets=True)
            with code.otherwise():
                self._walk(count * some[1], with_sets=False)
            if not keep:
                self.add_votes(rows, some, self.leaves)

    def add_votes(self, rows: tuple[Size, Size], trees: tuple[Size, Size], leaves: Pointer) -> None:
        def leaf_of(tree: Size, row: Size) -> Size:
            return self._code.integer(leaves[(tree - trees[0]) * rows[1] + row])

        self._tables.add_votes(rows, trees, leaf_of)

    def _make_probes(self, first: Size, rows: Size) -> None:
        code, tables = self._code, self._tables
        count, first_set = tables.forest.probes, tables.first_set_probe
        with code.loop(rows) as row:
            probes = self._probes + code.index(row * count)
            with code.loop(count) as probe:
                column = code.integer(tables.columns[probe])
                code.store(probes[probe], tables.bits_at(first + row, column))
            for probe in code.vectors(count):
                code.store(probes[probe], tables.key(probes[probe], probe))
            code.store(probes[0], const(np.iinfo(tables.word).min, tables.word))
            with code.loop(count - first_set, first_set) as probe:
                code.store(probes[probe], tables.category_bits(probes[probe], probe))

    def _start(self, rows: Size, trees: tuple[Size, Size], first_leaf: Size) -> None:
        code, tags = self._code, Pointer(self._tags.address, "int64")
        with code.loop(rows) as row:
            for tree in code.vectors(trees[1]):
                walk, leaf = row * trees[1] + tree, first_leaf + tree * rows + row
                code.store(self._places[walk], lift(trees[0] + tree, "uint32"))
                code.store(tags[walk], lift(row * self._tables.forest.probes + leaf * 2**32))

    def _walk(self, count: Size, with_sets: bool) -> None:
        code, tags = self._code, Pointer(self._tags.address, "int64")
        left = code.variable(lift(count))
        steps = code.variable(lift(self._tables.count(Header.LEAST_STEPS)))
        with code.repeat(left > 0):
            walks = code.integer(code.variable(left))
            for extra in range(_UNROLLED - 1):  # they fill up the last few, and are never checked
                code.store(self._places[walks + extra], const(0, "uint32"))
                code.store(tags[walks + extra], const(0, "int64"))
            with code.loop(code.integer(steps)), code.loop(ceildiv(walks, _UNROLLED)) as few:
                for walk in (few * _UNROLLED + i for i in range(_UNROLLED)):
                    code.store(self._places[walk], self._step(walk, with_sets)[0])
            code.assign(steps, lift(_STEPS_BETWEEN_CHECKS))
            code.assign(left, lift(0))
            with code.loop(walks) as walk:
                following, probe, threshold = self._step(walk, with_sets)
                tag, kept = code.variable(tags[walk]), code.integer(left)
                code.store(self.leaves[code.integer(tag >> 32)], threshold.astype("uint32"))
                code.store(self._places[kept], following)
                code.store(tags[kept], tag)
                code.assign(left, left + (lift(probe) > 0).astype("int64"))

    def _step(self, walk: Size, with_sets: bool) -> tuple[Expr, Size, Expr]:
        """A walk's next place, with the probe and the threshold of the place where it is."""
        code, tables = self._code, self._tables
        place = code.integer(self._places[walk])
        threshold, link = code.variables([self._nodes[2 * place], self._links[2 * place + 1]])
        probe = code.integer(link & self._probe_mask)
        value, limit = self._probes[code.integer(self._tags[2 * walk]) + probe], threshold
        if with_sets:  # by arithmetic, as LLVM would make a branch of a choice
            if_ordered = (lift(probe - tables.first_set_probe) >> 63).astype(tables.word)
            value, limit = value & (threshold | if_ordered), threshold & if_ordered
        following = (link >> self._probe_bits).astype("uint32") + (value > limit).astype("uint32")
        return code.variable(following), probe, threshold
