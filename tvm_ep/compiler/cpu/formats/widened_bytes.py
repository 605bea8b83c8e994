"""Exact products of bytes, on a CPU whose one instruction for them saturates.

It adds two products in 16 bits. That is exact if the weights are small, or if the rows are below
128, as nearly all are after a ReLU: then their few top bits are multiplied apart. Any other rows
are widened for the 16-bit instruction, which is slower.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.dots import Dot
from tvm_ep.compiler.cpu.formats.format import Cursor, Format, Integers, RowTable, Way
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import FALSE, Expr, Pointer, apply, const, lift, reduce
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import made_at_load

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_SMALL_WEIGHTS = range(-64, 65)  # two products of which fit 16 bits
_TOP_BITS = const(0x80808080, "uint32")
_LOW_BYTES = 0x00FF00FF00FF00FF
_RARE = 32  # with more than one word in this many, it is quicker to widen them all


def for_bytes(target: Target, rows: str) -> Format:
    """The format for exact products of rows of that type by int8."""
    exact, quick = (
        dots.for_integers(target, DTYPES[rows].values, weights)
        for weights in (DTYPES["int8"].values, _SMALL_WEIGHTS)
    )
    if exact.right != "int16":
        return Integers(exact, "int8")
    is_quicker = quick.cost_on(target) < exact.cost_on(target)
    return WidenedBytes(exact, "int8", Integers(quick, "int8") if is_quicker else None)


@dataclass(frozen=True)
class WidenedBytes(Format):
    """Rows of uint8 and a panel of int8, which both become 16-bit integers."""

    shortcut: Integers | None  # the saturating instruction, for the operands that it is exact for

    def summary(self, matrices: Tensor) -> Expr:
        """Whether the weights are small."""
        if not (self.shortcut and matrices.recipe):
            return FALSE
        return made_at_load("magnitude", (), "int32", matrices)[()] <= _SMALL_WEIGHTS[-1]

    def ways(self, code: CodeWriter, rows: RowTable, summary: Expr) -> Sequence[Way]:
        block = _ByteRows(code, rows.pointers, rows.room, rows.count, rows.taps, rows.depth // 4)
        if self.shortcut is None:
            block.widen()
            return (Way(self),)
        is_short, top_bits = code.variable(summary), block.declare_top_bits()
        with code.when(~is_short):
            code.assign(is_short, block.has_few_top_bits())
            with code.when(is_short):
                block.take_top_bits(top_bits)
            with code.otherwise():
                block.widen()
        add_top_bits = functools.partial(top_bits.multiply, self.shortcut.dot)
        return Way(self, ~is_short), Way(self.shortcut, is_short, add_top_bits)

    def operand(self, at: Cursor, word: Expr, part: int, column: Size) -> Expr:
        return apply("high_bytes", word if part else word << 8)

    @property
    def widened(self) -> Format:
        return Integers(self.dot, "int16")

    def widen(self, at: Cursor, chunks: Size, destination: Size) -> None:
        code, width = at.code, at.width
        with code.loop(chunks) as line:
            for j in code.vectors(width, at.lanes):
                word = code.variable(Pointer(at.panel, "int32")[line * width + j])
                for part in range(self.parts):
                    place = Pointer(destination, "int32")[(line * self.parts + part) * width + j]
                    code.store(place, self.operand(at, word, part, j))


@dataclass(frozen=True)
class _ByteRows:
    """A block of rows: `table` has `block` pointers for each tap, to `words` words each."""

    code: CodeWriter
    table: Pointer
    block: Size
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

    def declare_top_bits(self) -> _TopBits:
        most = self.block * self.taps * self.words // _RARE
        return _TopBits(
            self.code, self.code.scratch("int64", 3 * most), self.code.variable(lift(0))
        )

    def take_top_bits(self, taken: _TopBits) -> None:
        """Takes the top bits out of rows that have few. The table then points at copies."""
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
class _TopBits:
    """The words that have top bits: each one's row, the line that it meets, and those bits."""

    code: CodeWriter
    records: Pointer
    count: Expr

    def note(self, row: Size, line: Size, bits: Expr) -> None:
        record = self.records + 3 * self.code.integer(self.count)
        for number, value in enumerate((lift(row), lift(line), bits.astype("int64"))):
            self.code.store(record[number], value)
        self.code.assign(self.count, self.count + 1)

    def multiply(self, dot: Dot, at: Cursor, sums: Pointer, stride: Size) -> None:
        """Adds their products. Two of 128 and any weight still fit 16 bits."""
        code = self.code
        with code.loop(code.integer(self.count)) as number:
            record = self.records + 3 * number
            row = sums + code.integer(record[0]) * stride
            line = Pointer(at.panel, "int32") + code.integer(record[1]) * at.width
            bits = code.variable(record[2].astype("int32"))
            for j in code.vectors(at.width, at.lanes):
                code.store(row[j], dot.add(bits, line[j], row[j], at.lanes))
