"""Exact products of bytes, on a CPU whose one instruction for them saturates.

It adds two products in 16 bits. That is exact if the weights are small, or if the rows are below
128, as nearly all are after a ReLU: then their few top bits are multiplied apart. Any other rows
are widened for the 16-bit instruction, which is slower.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.ir.expr import Expr, Pointer, const, lift, reduce
from tvm_ep.compiler.ir.sizes import Size

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_TOP_BITS = const(0x80808080, "uint32")
_LOW_BYTES = 0x00FF00FF00FF00FF
_RARE = 32  # with more than one word in this many, it is quicker to widen them all


@dataclass(frozen=True)
class ByteRows:
    """A block of rows: `table` has `block` pointers for each tap, to `words` words each."""

    code: CodeWriter
    table: Pointer
    block: int
    rows: Size
    taps: Size
    words: Size

    @contextlib.contextmanager
    def _entries(self) -> Iterator[tuple[Size, Size, Expr, Pointer]]:
        """Each tap and row, its place in the table, and its words."""
        with self.code.loop(self.taps) as tap, self.code.loop(self.rows) as row:
            place = self.table[tap * self.block + row]
            yield tap, row, place, Pointer(self.code.integer(place), "uint32")

    def widen(self) -> None:
        """Each word becomes two: one of its even bytes, and one of its odd ones."""
        copies = self.code.scratch("int64", self.taps * self.block * self.words)
        with self._entries() as (tap, row, place, words):
            copy = copies + (tap * self.block + row) * self.words
            for k in self.code.vectors(self.words):
                word = words[k].astype("int64")
                self.code.store(copy[k], (word | word << 24) & _LOW_BYTES)
            self.code.store(place, lift(copy.address))

    def has_few_top_bits(self) -> Expr:
        code = self.code
        lane = code.lane(self.words, code.lanes)
        counts = code.variable(const(0, "int32"), lane)
        with self._entries() as (_, _, _, words):
            for k in code.masked_vectors(self.words, lane):
                code.assign(counts, counts + (~(words[k] & _TOP_BITS).equals(0)).astype("int32"))
        return (
            code.across("add", counts).astype("int64")
            <= self.rows * self.taps * self.words // _RARE
        )

    def declare_top_bits(self) -> TopBits:
        most = self.block * self.taps * self.words // _RARE
        return TopBits(self.code, self.code.scratch("int64", 3 * most), self.code.variable(lift(0)))

    def take_top_bits(self, taken: TopBits) -> None:
        """Of rows that have few. The table then points at copies without them."""
        code = self.code
        copies = code.scratch("uint32", self.taps * self.block * self.words)
        with self._entries() as (tap, row, place, words):
            top_bits = reduce("max", [self.words], lambda k: words[k] & _TOP_BITS)
            with code.when(top_bits > 0):
                copy = copies + (tap * self.block + row) * self.words
                with code.loop(self.words) as k:
                    code.store(copy[k], words[k] & ~_TOP_BITS)
                    with code.when((words[k] & _TOP_BITS) > 0):
                        taken.note(row, tap * self.words + k, words[k] & _TOP_BITS)
                code.store(place, lift(copy.address))


@dataclass(frozen=True)
class TopBits:
    """The words that have any: each one's row, the line of a panel that it meets, and its bits."""

    code: CodeWriter
    records: Pointer
    count: Expr

    def note(self, row: Size, line: Size, bits: Expr) -> None:
        record = self.records + 3 * self.code.integer(self.count)
        for number, value in enumerate((lift(row), lift(line), bits.astype("int64"))):
            self.code.store(record[number], value)
        self.code.assign(self.count, self.count + 1)

    def multiply(self, tile: Tile, panel: Size, sums: Pointer, stride: Size) -> None:
        """Adds their products. Two of 128 and any weight still fit 16 bits."""
        code = self.code
        with code.loop(code.integer(self.count)) as number:
            record = self.records + 3 * number
            row = sums + code.integer(record[0]) * stride
            line = Pointer(panel + code.integer(record[1]) * tile.line_bytes, "int32")
            bits = code.variable(record[2].astype("int32"))
            for j in code.vectors(tile.width, tile.lanes):
                code.store(row[j], tile.arithmetic.dot.add(bits, line[j], row[j], tile.lanes))
