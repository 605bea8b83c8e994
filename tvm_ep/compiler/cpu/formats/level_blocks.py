"""Weights that the model holds as unsigned levels of 2, 4 or 8 bits, with a scale for each block.

They stay that small in a panel. There a block's levels are followed by a line of zero points, if
those differ, and a line of scales. That is the order in which a kernel reads them: with any jump
back, AMD's prefetcher loses the stream, and one row takes up to twice as long.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.blocks import BlockFormat, RoundedBlocks
from tvm_ep.compiler.cpu.formats.format import Cursor, Format, Plain
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.dtypes import DTYPES, unsigned
from tvm_ep.compiler.ir.expr import (
    ROUNDER,
    Expr,
    Pointer,
    apply,
    as_index,
    clamp,
    const,
    fma,
    larger,
    reduce,
    smaller,
    where,
)
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.quantised import Quantised, is_exact_in_float16, known_value
from tvm_ep.compiler.ir.sizes import Size, ceildiv, round_up
from tvm_ep.compiler.ir.tensors import cast, in_row_major, made_at_load, move_axis, pad_end, reshape

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_FLOAT_WITH_UNITS = 0x4B000000  # 2**23, whose lowest bits count ones
_EVEN_BLOCKS = (256, 192, 128, 96, 64, 48, 32, 16)  # for a scale that the whole depth shares

_Rounding = tuple[Expr, Callable[[Expr], Expr]]
"""A block's scale, and what gives an element in units of it."""


@dataclass(frozen=True)
class LevelBlocks(BlockFormat):
    zero: int | None  # the zero point, or None if each block has its own
    footer: str  # the type of the scales and of such zero points

    @staticmethod
    def of(target: Target, weights: Quantised) -> LevelBlocks:
        """The format for [..., depth, column] weights. It rounds the rows if they ask for that."""
        depth, stored = weights.levels.static_shape[-2], unsigned(weights.bits)
        block = weights.block or next((size for size in _EVEN_BLOCKS if depth % size == 0), 64)
        block = min(
            [block, *(size for size in _EVEN_BLOCKS if size >= depth)]
        )  # the rest is padding
        zero = known_value(weights.zero)
        common = int(zero) if zero is not None and zero in stored.values else None
        footer = _footer_type(target, weights, common)
        if weights.rounds_rows:
            dot = dots.for_integers(target, range(-127, 128), stored.values, block)
            return BytesByLevels(dot, stored.name, block, common, footer)
        dot = dots.multiply_add("float32")
        if weights.table:
            return FloatsByTable(dot, stored.name, block, common, footer, weights.table)
        return FloatsByLevels(dot, stored.name, block, common, footer)

    def _line_bytes(self, width: int) -> int:
        """The bytes of one line of the footer."""
        return width * DTYPES[self.footer].bits // 8

    def header_bytes(self, width: int) -> int:
        return 0

    def footer_bytes(self, width: int) -> int:
        return self._line_bytes(width) * (2 if self.zero is None else 1)

    def _end(self, at: Cursor) -> Pointer:
        return Pointer(at.panel + self.chunk_bytes(at.width), self.footer)

    def scale(self, at: Cursor, column: Size) -> Expr:
        return self._end(at)[column - at.width].astype("float32")

    def operand_registers(self, vectors: int) -> int:
        """A word of several parts is kept, and so is the mask that takes them out."""
        return super().operand_registers(vectors) + (vectors + 1 if self.parts > 1 else 0)

    def pack_levels(self, weights: Quantised, width: int) -> Tensor:
        """[..., depth, column] weights as [..., panel, block, word]."""
        *batch, depth, columns = weights.levels.shape
        count, panels = self.chunks(depth), ceildiv(columns, width)
        blocks = (*batch, columns, count)

        def by_panel(by_column: Tensor) -> Tensor:
            """[..., column, block, line] as [..., panel, block, line, column]."""
            lines = by_column.shape[-1]
            padded = pad_end(by_column, (*batch, panels * width, count, lines))
            split = reshape(padded, (*batch, panels, width, count, lines))
            return move_axis(split, -3, -1)

        def footer(values: Tensor) -> Tensor:
            by_column = move_axis(cast(values, "float32"), -2, -1)
            stored = made_at_load("exact cast", by_column.shape, self.footer, by_column)
            line = by_panel(
                reshape(made_at_load("broadcast", blocks, self.footer, stored), (*blocks, 1))
            )
            return made_at_load(
                "bits", (*line.shape[:-2], self._line_bytes(width) // 4), "int32", line
            )

        levels = pad_end(move_axis(weights.levels, -2, -1), (*batch, columns, count * self.block))
        shape = (*blocks, self.chunk_lines)
        if packed := levels.source("unpack"):
            words = made_at_load("bits", shape, "int32", packed)
        else:
            words = made_at_load("pack", shape, "int32", levels, argument=[weights.bits])
        footers = (weights.zero, weights.scale) if self.zero is None else (weights.scale,)
        shape = (*batch, panels, count, self.chunk_bytes(width) // 4)
        return in_row_major(
            made_at_load("join", shape, "int32", by_panel(words), *map(footer, footers))
        )

    def readable(self, rows: Tensor) -> Tensor:
        """The [..., depth] left operand, with as much padding as a tile will read."""
        return rows

    def own_zero(self, at: Cursor, column: Size) -> Expr:
        return self._end(at)[column - 2 * at.width].astype("float32")

    def operand(self, at: Cursor, word: Expr, part: int, column: Size) -> Expr:
        if self.parts == 1:
            return word
        bits, field = DTYPES[self.stored].bits, DTYPES[self.dot.right].bits
        return word >> part * bits & sum((1 << bits) - 1 << start for start in range(0, 32, field))


def _footer_type(target: Target, weights: Quantised, common_zero: int | None) -> str:
    """float16 if that loses nothing. Scales in float32 are a fifth of a 4-bit model's bytes."""
    converts = target.architecture == "aarch64" or "f16c" in target.features
    is_zero_exact = common_zero is not None or is_exact_in_float16(weights.zero)
    is_exact = is_exact_in_float16(weights.scale) and is_zero_exact
    return "float16" if converts and is_exact else "float32"


@dataclass(frozen=True)
class FloatsByLevels(LevelBlocks):
    """The rows stay in float32, and each level becomes a float."""

    def chunks_within(self, lines: int) -> int:
        return lines // self.block

    def readable(self, rows: Tensor) -> Tensor:
        return pad_end(rows, (*rows.shape[:-1], round_up(rows.shape[-1], self.block)))

    def operand(self, at: Cursor, word: Expr, part: int, column: Size) -> Expr:
        return self._real(at, super().operand(at, word, part, column), column)

    def _real(self, body: Cursor, level: Expr, column: Size) -> Expr:
        """What a level stands for, but for its scale."""
        if self.zero is None:
            return level.astype("float32") - self.own_zero(body, column)
        return (level | _FLOAT_WITH_UNITS).reinterpret("float32") - float(2**23 + self.zero)

    @property
    def widened(self) -> Format:
        return Plain.of("float32")

    def widen(self, at: Cursor, chunks: Size, destination: Size) -> None:
        code, width = at.code, at.width
        with code.loop(chunks) as chunk:
            block = dataclasses.replace(at, panel=at.panel + chunk * self.chunk_bytes(width))
            body, values = (
                self.body(block),
                Pointer(destination, "float32") + chunk * self.block * width,
            )
            for j in code.vectors(width, at.lanes):
                scale = code.variable(self.scale(block, j))
                with code.loop(self.chunk_lines) as line:
                    word = code.variable(Pointer(body.panel, "int32")[line * width + j])
                    for part in range(self.parts):
                        place = values[(line * self.parts + part) * width + j]
                        code.store(place, self.operand(body, word, part, j) * scale)


@dataclass(frozen=True)
class FloatsByTable(FloatsByLevels):
    """A level is a place in a table of values."""

    table: tuple[float, ...]

    def body(self, at: Cursor) -> Cursor:
        table = at.code.on_stack("float32", len(self.table))
        for level, value in enumerate(self.table):
            at.code.store(table[level], const(value, "float32"))
        return dataclasses.replace(super().body(at), table=table)

    def _real(self, body: Cursor, level: Expr, column: Size) -> Expr:
        assert body.table is not None
        return body.table[as_index(level)]


@dataclass(frozen=True)
class BytesByLevels(LevelBlocks, RoundedBlocks):
    """Each block of a row is rounded to 8 bits, where its largest element becomes 127, as in ORT.

    If the weights have a zero point, the row's trailer has what that takes off the block's total.
    """

    @property
    def trailer_bytes(self) -> int:
        return 4 if self.zero == 0 else 8

    def first_total(self, row: Size) -> Expr:
        if self.zero and not self.dot.keeps_int16:
            return Pointer(self.trailer(row).address, "int32")[1]
        return super().first_total(row)

    def real_total(self, at: Cursor, total: Expr, row: Size, column: Size) -> Expr:
        correction = self.trailer(row)[1]
        if self.zero is None:
            return fma(self.own_zero(at, column), correction, total.astype("float32"))
        if self.zero and self.dot.keeps_int16:
            total += correction.reinterpret("int32")
        return total.astype("float32")

    def _rounding(self, code: CodeWriter, block: Pointer) -> _Rounding:
        largest = code.variable(self.measure(code, block)[0])
        factor = code.variable(where(127.0 / largest < math.inf, 127.0 / largest, 0.0))
        return largest / 127.0, lambda x: x * factor

    def round_block(self, code: CodeWriter, start: Expr, spare: Pointer, place: Size) -> None:
        block = Pointer(code.integer(start), "float32")
        scale, in_units = self._rounding(code, block)
        width = max(code.lanes, self.per_word)
        lane = code.lane(self.block, width)
        total = code.variable(const(0, "int32"), lane)
        # Each part of a panel's word meets the elements that it was taken with.
        order = [p + e * self.parts for p in range(self.parts) for e in range(self.dot.group)]
        picks = [first + i for first in range(0, width, self.per_word) for i in order]
        for k in code.masked_vectors(self.block, lane):
            bits = (in_units(block[k]) + ROUNDER).reinterpret("int32")
            levels = code.variable(bits - const(ROUNDER, "float32").reinterpret("int32"))
            code.assign(total, total + levels)
            ordered = code.shuffle(levels, levels, picks)
            code.store(Pointer(place, self.dot.left)[k], ordered.astype(self.dot.left))
        trailer = self.trailer(place)
        code.store(trailer[0], scale)
        if self.zero is None:
            code.store(trailer[1], (-code.across("add", total)).astype("float32"))
        elif self.zero:
            code.store(trailer[1], (code.across("add", total) * -self.zero).reinterpret("float32"))


@dataclass(frozen=True)
class StateByLevels(BytesByLevels):
    """A whole row is one block, rounded as by DynamicQuantizeLinear, less its zero point."""

    @staticmethod
    def of(target: Target, weights: Quantised) -> StateByLevels:
        block, zero = -(-weights.levels.static_shape[-2] // 16) * 16, known_value(weights.zero)
        dot = dots.for_integers(target, range(-255, 256), range(256))
        return StateByLevels(dot, "uint8", block, None if zero is None else int(zero), "float32")

    def _rounding(self, code: CodeWriter, block: Pointer) -> _Rounding:
        low = code.variable(smaller(reduce("min", [self.block], lambda k: block[k]), 0))
        high = code.variable(larger(reduce("max", [self.block], lambda k: block[k]), 0))
        scale = code.variable(where(high.equals(low), 1, (high - low) / 255.0))
        zero = code.variable(apply("round", -low / scale))
        return scale, lambda x: clamp(x / scale, -zero, 255.0 - zero)
