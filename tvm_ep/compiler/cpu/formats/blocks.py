"""The formats whose depth comes in blocks, each of which is summed on its own and then scaled.

In a panel a block has a scale for each column, in a header before its elements or in a footer after
them. In a row of integers it ends with a trailer, which starts with the row's scale.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats.format import Cursor, Format
from tvm_ep.compiler.cpu.formats.rounding import RoundingFormat
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, below, const, fma, guarded, larger, lift
from tvm_ep.compiler.ir.sizes import Size

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_MOST_UNROLLED_PARTS = 8
# In a vector's multiply-adds.
_COST_OF_SCALING = 3  # a block's total
_COST_OF_MEASURING = 30  # a block of a row


@dataclass(frozen=True)
class BlockFormat(Format):
    """Its methods take a cursor at the start of a block."""

    block: int  # the elements along the depth that share a scale

    @property
    def sums(self) -> str:
        return "float32"

    @property
    def chunk_depth(self) -> int:
        return self.block

    def header_bytes(self, width: int) -> int:
        return 4 * width

    def footer_bytes(self, width: int) -> int:
        return 0

    def chunk_bytes(self, width: int) -> int:
        return self.header_bytes(width) + super().chunk_bytes(width) + self.footer_bytes(width)

    def chunks_within(self, lines: int) -> int:
        return 4 * lines // self.chunk_bytes(1)

    def scale(self, at: Cursor, column: Size) -> Expr:
        return Pointer(at.panel, "float32")[column]

    def first_total(self, row: Size) -> Expr:
        """What the sum of a row's block starts from."""
        return const(0, self.dot.accumulator)

    def body(self, at: Cursor) -> Cursor:
        """A cursor at the block's first line of elements."""
        return dataclasses.replace(at, panel=at.panel + self.header_bytes(at.width))

    def sum_block(self, at: Cursor, before_line: Callable[[Size], None]) -> list[Expr]:
        """The block's totals, row by row, still without their scales."""
        code, lines = at.code, self.chunk_lines
        totals = code.variables(
            [self.first_total(row) for row in at.rows for _ in at.columns], at.lane
        )
        totals, body = self.dot.shape.rearranged(code, totals, at.vectors), self.body(at)
        count = -(-self.dot.shape.words // self.parts)  # the lines that one instruction takes
        is_short = lines * self.parts <= _MOST_UNROLLED_PARTS and self.dot.result == "total"
        unrolled = lines if is_short else count
        with code.loop(lines // unrolled) as turn:
            for first in range(0, unrolled, count):
                own = [turn * unrolled + first + i for i in range(count)]
                for line in own:
                    before_line(line)
                self.add_lines(body, totals, own)
        return self.dot.shape.rearranged(code, totals, at.vectors)

    def scale_block(
        self,
        at: Cursor,
        totals: Sequence[Expr],
        sums: Sequence[Expr],
        update: Callable[[Expr, Expr], None],
    ) -> None:
        """Adds the totals, times their scales, to the sums. `update` sets one of those."""
        scales = at.code.variables([self.scale(at, j) for j in at.columns])
        for number, (total, before) in enumerate(zip(totals, sums, strict=True)):
            update(before, fma(total, scales[number % at.vectors], before))


@dataclass(frozen=True)
class RoundedBlocks(BlockFormat, RoundingFormat):
    """Its rows are rounded to integers a block at a time, so both operands have scales."""

    @property
    def trailer_bytes(self) -> int:
        return 4

    @property
    def row_chunk_bytes(self) -> int:
        return super().row_chunk_bytes + self.trailer_bytes

    def cost(self, each: float, vectors: int, lanes: int) -> float:
        return super().cost(each, vectors, lanes) + vectors * _COST_OF_SCALING + _COST_OF_MEASURING

    def trailer(self, row: Size) -> Pointer:
        """What follows the integers of the row's block that starts at that address."""
        return Pointer(row + self.block * DTYPES[self.dot.left].bits // 8, "float32")

    def real_total(self, at: Cursor, total: Expr, row: Size, column: Size) -> Expr:
        """A block's sum of integers, as the float32 that the two scales apply to."""
        return total.astype("float32")

    def scale_block(
        self,
        at: Cursor,
        totals: Sequence[Expr],
        sums: Sequence[Expr],
        update: Callable[[Expr, Expr], None],
    ) -> None:
        scales = at.code.variables([self.scale(at, j) for j in at.columns])
        for i, row in enumerate(at.rows):
            row_scale = at.code.variable(self.trailer(row)[0])
            for vector, column in enumerate(at.columns):
                number = i * at.vectors + vector
                total = self.real_total(at, self.dot.finish(totals[number], at.lanes), row, column)
                update(sums[number], fma(total * scales[vector], row_scale, sums[number]))

    def emit_rounding(
        self, code: CodeWriter, row: Pointer, depth: int, place: Size, factors: Pointer | None
    ) -> None:
        def element(k: Size) -> Expr:
            return row[k] * factors[k] if factors else row[k]

        size, (whole, rest) = self.block, divmod(depth, self.block)
        copy = code.on_stack("float32", size)
        with code.loop(self.chunks(depth)) as number:
            start = code.variable(lift((row + number * size).address))
            if factors:
                with code.when(below(number, whole)):
                    for k in code.vectors(size):
                        code.store(copy[k], element(number * size + k))
                    code.assign(start, lift(copy.address))
            if rest:
                with code.when(below(whole - 1, number)):
                    for k in code.vectors(size):
                        code.store(copy[k], guarded(below(k, rest), element(whole * size + k), 0))
                    code.assign(start, lift(copy.address))
            self.round_block(code, start, copy, place + number * self.row_chunk_bytes)

    def round_block(self, code: CodeWriter, start: Expr, spare: Pointer, place: Size) -> None:
        """Rounds the floats whose address is in the register `start`. `spare` has room for them."""
        raise NotImplementedError

    def measure(self, code: CodeWriter, floats: Pointer) -> tuple[Expr, Expr]:
        """A block's largest magnitude, among which NaN counts, and its length."""
        lane = code.lane(self.block, 2 * code.lanes)
        bits = code.variable(const(0, "int32"), lane)
        squares = code.variable(const(0, "float32"), lane)
        for k in code.masked_vectors(self.block, lane):
            x = code.variable(floats[k])
            code.assign(bits, larger(bits, abs(x).reinterpret("int32")))
            code.assign(squares, fma(x, x, squares))
        largest = code.across("max", bits).reinterpret("float32")
        return largest, apply("sqrt", code.across("add", squares))
