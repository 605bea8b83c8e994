"""Attention's products in 16-bit integers, where `matmul_precision` allows them.

Each query and each key has a scale of its own. Weights and values have one for each block of keys.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.formats.rounding import longest, round_row
from tvm_ep.compiler.cpu.matmul.microkernel import Tile, point_at_rows
from tvm_ep.compiler.cpu.matmul.panels import Matrix, Panels, Range, Rows
from tvm_ep.compiler.ir.expr import ROUNDER, Expr, Pointer, apply, const, fma, larger
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_SMALLEST = 2.0**-110  # a column's largest magnitude counts as at least this, to stay normal


@dataclass(frozen=True)
class RoundedPanels:
    """As `Panels`. A row that is multiplied by them has zeros up to the end of its last block."""

    tile: Tile
    memory: Pointer
    blocks: Size  # for which each panel has room
    floats: Panels  # one block of one panel, on its way
    rows: Pointer
    table: Pointer
    coarsest: Pointer  # the largest scale in each block of the last product

    @staticmethod
    def declare(
        code: CodeWriter, tile: Tile, steps: Size, columns: Size, rows: int
    ) -> RoundedPanels:
        way = tile.arithmetic
        blocks = way.steps(steps)
        memory = code.scratch("uint8", ceildiv(columns, tile.width) * blocks * tile.step_bytes)
        plain = dataclasses.replace(tile, arithmetic=Arithmetic.plain("float32"))
        floats = Panels.declare(code, plain, way.block, tile.width)
        rounded_rows = code.scratch("uint8", rows * blocks * way.row_step_bytes)
        table, coarsest = code.scratch("int64", rows), code.scratch("float32", blocks)
        return RoundedPanels(tile, memory, blocks, floats, rounded_rows, table, coarsest)

    def _at(self, panel: Size, block: Size) -> Size:
        return self.memory.address + (panel * self.blocks + block) * self.tile.step_bytes

    def pack(self, code: CodeWriter, matrix: Matrix) -> None:
        width, size = self.tile.width, self.tile.arithmetic.block
        steps, columns = matrix.step.extent, matrix.column.extent

        def piece(extent: Size, number: Size, length: int) -> Range:
            rest = code.index(minimum(extent - number * length, length))
            return number * length, length if extent % length == 0 else rest

        with code.loop(ceildiv(columns, width)) as panel, code.loop(ceildiv(steps, size)) as block:
            first, count = piece(steps, block, size)
            part = matrix.part(matrix.step, first, count)
            self.floats.pack(code, part.part(part.column, *piece(columns, panel, width)))
            for i in code.vectors((size - count) * width):
                code.store(self.floats.memory[count * width + i], const(0, "float32"))
            code.call(_RoundColumns(self.tile), self.floats.memory.address, self._at(panel, block))

    def multiply(self, code: CodeWriter, rows: Rows, steps: Range, columns: Range) -> None:
        """The steps start with a block, and the columns with a panel."""
        tile, way = self.tile, self.tile.arithmetic
        blocks = code.index(way.steps(steps[1]))
        pitch = blocks * way.row_step_bytes
        point_at_rows(code, self.table, self.rows, pitch, rows.count)
        with code.loop(rows.count) as i:
            source, destination = code.integer(rows.table[i]), self.rows.address + i * pitch
            if isinstance(steps[1], int):
                round_row(code, way, source, steps[1], destination)
            else:
                with code.loop(blocks) as block:
                    start = (Pointer(source, "float32") + block * way.block).address
                    round_row(code, way, start, way.block, destination + block * way.row_step_bytes)
        with code.loop(ceildiv(columns[1], tile.width)) as panel:
            start = self._at(columns[0] // tile.width + panel, steps[0] // way.block)
            sums = rows.sums + panel * tile.width
            tile.multiply(code, self.table, rows.count, blocks, start, sums, sums_stride=rows.pitch)
        self._find_coarsest(code, steps, columns)

    def error(self, code: CodeWriter, row: Size, steps: Size) -> Expr:
        """The most that rounding can have given a row's last results as their standard deviation.

        It is NaN or infinite if an operand is.
        """
        way, own = self.tile.arithmetic, code.integer(self.table[row])
        squares = code.variable(const(0, "float64"))
        with code.loop(way.steps(steps)) as block:
            scale = Pointer(own + block * way.row_step_bytes + way.row_codes_bytes, "float32")[0]
            both = code.variable(scale.astype("float64") * self.coarsest[block].astype("float64"))
            code.assign(squares, fma(both, both, squares))
        # Each operand errs evenly by up to half its scale, and meets a block at most this long.
        return (apply("sqrt", squares) * (longest(way.block) * math.sqrt(2 / 12))).astype("float32")

    def _find_coarsest(self, code: CodeWriter, steps: Range, columns: Range) -> None:
        """Notes, for each block, the largest scale among those columns."""
        tile, way = self.tile, self.tile.arithmetic
        lane = code.lane(tile.lanes, tile.lanes)
        with code.loop(way.steps(steps[1])) as block:
            bits = code.variable(const(0, "int32"), lane)
            with code.loop(ceildiv(columns[1], tile.width)) as panel:
                at = columns[0] // tile.width + panel, steps[0] // way.block + block
                count = minimum(columns[1] - panel * tile.width, tile.width)
                for j in code.masked_vectors(count, lane):
                    scale = abs(Pointer(self._at(*at), "float32")[j])
                    code.assign(bits, larger(bits, scale.reinterpret("int32")))
            code.store(self.coarsest[block], code.across("max", bits).reinterpret("float32"))


@dataclass(frozen=True)
class _RoundColumns:
    """One block of a panel. A column that is not finite gets NaN as its scale."""

    tile: Tile

    def emit(self, code: CodeWriter, source: Size, destination: Size) -> None:
        width, size = self.tile.width, self.tile.arithmetic.block
        floats, words = Pointer(source, "float32"), Pointer(destination, "int32") + width
        for j in code.vectors(width, min(width, code.wide)):
            bits = code.variable(const(_SMALLEST, "float32").reinterpret("int32"), j)
            with code.loop(size) as i:
                code.assign(bits, larger(bits, abs(floats[i * width + j]).reinterpret("int32")))
            largest = code.variable(bits.reinterpret("float32"))
            inverse, squares = code.variable(1.0 / largest), code.variable(const(0, "float32"), j)
            with code.loop(size) as i:
                share = code.variable(floats[i * width + j] * inverse)
                code.assign(squares, fma(share, share, squares))
            unit = larger(apply("sqrt", squares) * (1 / longest(size)), 1 / 32767)
            step = code.variable(unit * largest)
            code.store(Pointer(destination, "float32")[j], step)
            factor = code.variable(1.0 / step)
            with code.loop(size // 2) as line:
                low, high = (
                    fma(floats[(2 * line + i) * width + j], factor, ROUNDER).reinterpret("int32")
                    for i in (0, 1)
                )
                code.store(words[line * width + j], low & 0xFFFF | high << 16)
