"""Masks for one row at a time: the lanes of a vector are trees, where in masks.py they are rows.

Each lane's test is of another rank, which a shuffle of bytes picks from the row's.
"""

from __future__ import annotations

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.cpu.trees.masks import next_label
from tvm_ep.compiler.cpu.trees.tables import Tables
from tvm_ep.compiler.ir.expr import Expr, Pointer, below, const, lift, where
from tvm_ep.compiler.ir.sizes import Size, ceildiv, round_up
from tvm_ep.runtime.program.trees.layout import (
    RANKS_IN_A_SHUFFLE,
    TREES_IN_A_BUNDLE,
    Header,
    TestByte,
)

_X86_SHUFFLES = {
    16: ("ssse3", "x86.ssse3.pshuf.b.128"),
    32: ("avx2", "x86.avx2.pshuf.b"),
    64: ("avx512bw", "x86.avx512.pshuf.b.512"),
}


def byte_shuffle(target: Target) -> str:
    """The intrinsic that looks up a whole vector of bytes among 16, or "" if there is none."""
    if target.architecture == "aarch64":
        return "aarch64.neon.tbl1"
    feature, name = _X86_SHUFFLES[target.vector_bytes]
    return name if feature in target.features else ""


class TreesInLanes:
    def __init__(self, tables: Tables, shuffle: str) -> None:
        code = self._code = tables.code
        self._tables, self._shuffle, self._width = tables, shuffle, code.target.lanes(1)
        self._lane = code.lane(self._width, self._width)
        self._ranks = code.scratch("int8", round_up(tables.forest.ranks, RANKS_IN_A_SHUFFLE))
        self._labels = code.scratch("uint8", round_up(tables.forest.trees, TREES_IN_A_BUNDLE))

    def add_votes(self, row: Size) -> None:
        code, tables, trees = self._code, self._tables, self._tables.forest.trees
        self._rank(row)
        bundles = tables.table(Header.BUNDLE_START_TABLE, "uint32")
        with code.loop(ceildiv(trees, TREES_IN_A_BUNDLE)) as bundle:
            first, end = (code.integer(bundles[bundle + i]) for i in (0, 1))
            labels = self._labels + bundle * TREES_IN_A_BUNDLE
            with code.when(tables.has_sets):
                self._label(first, end, labels, with_sets=True)
            with code.otherwise():
                self._label(first, end, labels, with_sets=False)
        starts = tables.table(Header.START_TABLE, "uint32")

        def leaf_of(tree: Size, _: Size) -> Size:
            return code.integer(starts[2 * tree + 1]) + code.integer(self._labels[tree])

        tables.add_votes((row, 1), (0, trees), leaf_of)

    def _rank(self, row: Size) -> None:
        code, tables = self._code, self._tables
        edges, lane = (
            tables.table(Header.EDGE_TABLE, tables.word),
            code.lane(code.lanes, code.lanes),
        )
        with code.loop(tables.forest.ranks) as rank:
            probe, first_edge, count = tables.describe_rank(rank)
            bits = tables.bits_at(row, code.integer(tables.columns[probe]))
            key = code.variable(tables.key(bits, probe))
            with code.when(below(probe, tables.first_set_probe)):
                passed = code.variable(const(0, "int32"), lane)
                for edge in code.masked_vectors(count, lane):
                    code.assign(passed, passed + (key > edges[first_edge + edge]).astype("int32"))
                code.store(self._ranks[rank], (code.across("add", passed) - 128).astype("int8"))
            with code.otherwise():
                code.store(self._ranks[rank], tables.category_bits(key, probe).astype("int8"))

    def _label(self, first: Size, end: Size, labels: Pointer, with_sets: bool) -> None:
        """Takes the row through one bundle's tests."""
        code, tests = self._code, self._tables.table(Header.BUNDLE_TABLE, "int8")
        parts = [start + self._lane for start in range(0, TREES_IN_A_BUNDLE, self._width)]

        def field(test: Size, number: int, trees: Size) -> Expr:
            return tests[(test * (1 + len(TestByte)) + number) * TREES_IN_A_BUNDLE + trees]

        own_label = 1 + list(TestByte).index(TestByte.LABEL)
        current = code.variables([field(first, own_label, trees) for trees in parts])
        with code.loop(end - first, first) as test:
            ranks = self._look_up(code.variables([field(test, 0, trees) for trees in parts]))
            for trees, label, rank in zip(parts, current, ranks, strict=True):
                fields = [field(test, 1 + number, trees) for number in range(len(TestByte))]
                code.assign(label, next_label(label, rank, fields, with_sets))
        for trees, label in zip(parts, current, strict=True):
            code.store(labels[trees], label.reinterpret("uint8"))

    def _look_up(self, numbers: list[Expr]) -> list[Expr]:
        """The row's ranks that have those numbers."""
        code, size = self._code, RANKS_IN_A_SHUFFLE
        places = code.variables([each & (size - 1) for each in numbers])

        def among(start: Size) -> list[Expr]:
            table = code.variable(self._ranks[start + self._lane % size])
            return [code.intrinsic(self._shuffle, table, each) for each in places]

        found = among(0)
        with code.loop(ceildiv(self._tables.forest.ranks, size) - 1, 1) as part:
            for number, rank, other in zip(numbers, found, among(part * size), strict=True):
                code.assign(rank, where(number > lift(part * size - 1, "int8"), other, rank))
        return found
