"""Small trees with no walk: every node is tested for a block of rows, a vector of bytes at a time.

Each column first becomes its rank among the thresholds. A row then carries a label through a tree's
nodes, parents first, and ends with that of its leaf. The labels never leave the registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm_ep.compiler.cpu.trees.tables import Tables
from tvm_ep.compiler.ir.expr import Expr, Pointer, as_index, below, const, guarded, where
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum
from tvm_ep.runtime.program.trees.layout import CYCLES_OF_A_STEP, TEST_BYTES, Header, TestByte

_VECTORS = 4  # of bytes in a block, which share the loads of a test
_TREES_TOGETHER = 32  # whose votes a row's result takes while it is in a register


def next_label(label: Expr, rank: Expr, test: Sequence[Expr], with_sets: bool) -> Expr:
    """A row's label after a test, which is given as its `TestByte`s."""
    threshold, bits, own, new = test
    return where(label.equals(own) & ((rank & bits if with_sets else rank) > threshold), new, label)


class Masks:
    def __init__(self, tables: Tables) -> None:
        code = self._code = tables.code
        self._tables, self._width = tables, code.target.lanes(1)
        self.block = _VECTORS * self._width
        self._bits = code.scratch(tables.word, self.block)
        self._labels = code.scratch("uint8", _TREES_TOGETHER * self.block)
        self._ranks = code.scratch("int8", tables.forest.ranks * self.block)

    def are_faster(self, steps: Size) -> Expr:
        """Whether a block, which costs the same however full it is, beats so many steps."""
        tables = self._tables
        ranking = tables.count(Header.EDGES) * (self.block // self._code.lanes) // 2
        cycles = tables.count(Header.TESTS) * _VECTORS + ranking
        return below(0, tables.forest.ranks) & below(cycles, steps * CYCLES_OF_A_STEP)

    def add_votes(self, first: Size, rows: Size) -> None:
        """For at most a block of rows."""
        code, tables, trees = self._code, self._tables, self._tables.forest.trees
        self._rank(first, rows)
        starts = tables.table(Header.START_TABLE, "uint32")
        with code.loop(ceildiv(trees, _TREES_TOGETHER)) as turn:
            start = code.index(turn * _TREES_TOGETHER)
            count = code.index(minimum(trees - start, _TREES_TOGETHER))
            with code.loop(count) as tree:
                test, end = (code.integer(starts[2 * (start + tree + i)]) for i in (0, 1))
                with code.when(tables.has_sets):
                    self._label(test, end, self._labels + tree * self.block, with_sets=True)
                with code.otherwise():
                    self._label(test, end, self._labels + tree * self.block, with_sets=False)

            def leaf_of(tree: Size, row: Size) -> Size:
                label = self._labels[(tree - start) * self.block + row]
                return as_index(starts[2 * tree + 1]) + code.integer(label)

            tables.add_votes((first, rows), (start, count), leaf_of)

    def _rank(self, first: Size, rows: Size) -> None:
        """Fills `_ranks`. Those beyond the rows are made of whatever was there, and never used."""
        code, tables = self._code, self._tables
        edges = tables.table(Header.EDGE_TABLE, tables.word)
        lane = code.lane(self._width, self._width)
        with code.loop(tables.forest.ranks) as rank:
            probe, first_edge, count = tables.describe_rank(rank)
            column = code.integer(tables.columns[probe])
            with code.loop(rows) as row:
                code.store(self._bits[row], tables.bits_at(first + row, column))
            with code.loop(ceildiv(rows, self._width)) as vector:
                row = vector * self._width + lane
                key = code.variable(tables.key(self._bits[row], probe))
                total = code.variable(const(-128, tables.word), lane)
                is_ordered = below(probe, tables.first_set_probe)
                with code.when(is_ordered), code.loop(count, first_edge) as edge:
                    code.assign(total, total + (key > edges[edge]).astype(tables.word))
                with code.otherwise():
                    code.assign(total, tables.category_bits(key, probe))
                code.store(self._ranks[rank * self.block + row], total.astype("int8"))

    def _label(self, first: Size, end: Size, labels: Pointer, with_sets: bool) -> None:
        """Takes the block through one tree's tests."""
        code = self._code
        lane = code.lane(self._width, self._width)
        tests = self._tables.table(Header.TEST_TABLE, "int8")
        root = guarded(below(first, end), tests[first * TEST_BYTES + int(TestByte.LABEL)], 0)
        current = [code.variable(root, lane) for _ in range(_VECTORS)]
        with code.loop(end - first, first) as number:
            test = tests + code.index(number * TEST_BYTES)
            ranks = self._ranks + code.integer(Pointer(test.address, "uint32")[0]) * self.block
            fields = code.variables([test[int(at)] for at in TestByte], lane)
            for vector, label in enumerate(current):
                rank = ranks[vector * self._width + lane]
                code.assign(label, next_label(label, rank, fields, with_sets))
        for vector, label in enumerate(current):
            code.store(labels[vector * self._width + lane], label.reinterpret("uint8"))
