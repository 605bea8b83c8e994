"""A matrix that changes between runs, which a kernel rounds to 16-bit integers in its scratch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats.format import Plain
from tvm_ep.compiler.cpu.formats.int16_blocks import Int16Blocks, RoundColumns
from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.cpu.matmul.operands import Operand, Range, Rows, point_at_rows
from tvm_ep.compiler.cpu.matmul.panels import Matrix, Panels
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, const, fma, larger
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class RoundedPanels(Operand):
    """A row that it multiplies starts with a block, and has zeros up to the end of its last one."""

    tile: Tile
    format: Int16Blocks
    memory: Pointer
    blocks: Size  # for which each panel has room
    floats: Panels  # one block of one panel, on its way
    rows: Pointer
    table: Pointer
    coarsest: Pointer  # the largest scale in each block of the last product

    @staticmethod
    def declare(
        code: CodeWriter, tile: Tile, depth: Size, columns: Size, rows: int
    ) -> RoundedPanels:
        format = tile.format
        assert isinstance(format, Int16Blocks)
        blocks = format.chunks(depth)
        memory = code.scratch("uint8", ceildiv(columns, tile.width) * blocks * tile.chunk_bytes)
        plain = dataclasses.replace(tile, format=Plain.of("float32"))
        floats = Panels.declare(code, plain, format.block, tile.width)
        rounded_rows = code.scratch("uint8", rows * blocks * format.row_chunk_bytes)
        table, coarsest = code.scratch("int64", rows), code.scratch("float32", blocks)
        return RoundedPanels(tile, format, memory, blocks, floats, rounded_rows, table, coarsest)

    def _at(self, panel: Size, block: Size) -> Size:
        return self.memory.address + (panel * self.blocks + block) * self.tile.chunk_bytes

    def pack(self, code: CodeWriter, matrix: Matrix) -> None:
        width, size = self.tile.width, self.format.block
        depth, columns = matrix.depth.extent, matrix.column.extent

        def piece(extent: Size, number: Size, length: int) -> Range:
            rest = code.index(minimum(extent - number * length, length))
            return number * length, length if extent % length == 0 else rest

        with code.loop(ceildiv(columns, width)) as panel, code.loop(ceildiv(depth, size)) as block:
            first, count = piece(depth, block, size)
            part = matrix.part(matrix.depth, first, count)
            self.floats.pack(code, part.part(part.column, *piece(columns, panel, width)))
            for i in code.vectors((size - count) * width):
                code.store(self.floats.memory[count * width + i], const(0, "float32"))
            code.call(
                RoundColumns(self.format, width), self.floats.memory.address, self._at(panel, block)
            )

    def multiply(self, code: CodeWriter, rows: Rows, columns: Range) -> None:
        tile, format, depth = self.tile, self.format, rows.table.depth
        blocks = code.index(format.chunks(depth))
        pitch = blocks * format.row_chunk_bytes
        point_at_rows(code, self.table, self.rows, pitch, rows.count)
        with code.loop(rows.count) as i:
            source, place = code.integer(rows.table.pointers[i]), self.rows.address + i * pitch
            if isinstance(depth, int):
                format.round_row(code, source, depth, place)
            else:
                with code.loop(blocks) as block:
                    start = (Pointer(source, "float32") + block * format.block).address
                    format.round_row(
                        code, start, format.block, place + block * format.row_chunk_bytes
                    )
        with code.loop(ceildiv(columns[1], tile.width)) as panel:
            start = self._at(columns[0] // tile.width + panel, rows.start // format.block)
            sums = rows.sums + panel * tile.width
            tile.multiply(code, self.table, rows.count, blocks, start, sums, sums_stride=rows.pitch)
        self._find_coarsest(code, rows.start // format.block, blocks, columns)

    def error(self, code: CodeWriter, row: Size, depth: Size) -> Expr:
        """The most that rounding can have given a row's last results as their standard deviation.

        It is NaN or infinite if an operand is.
        """
        format, own = self.format, code.integer(self.table[row])
        squares = code.variable(const(0, "float64"))
        with code.loop(format.chunks(depth)) as block:
            scale = format.trailer(own + block * format.row_chunk_bytes)[0]
            both = code.variable(scale.astype("float64") * self.coarsest[block].astype("float64"))
            code.assign(squares, fma(both, both, squares))
        return (apply("sqrt", squares) * format.deviation).astype("float32")

    def _find_coarsest(self, code: CodeWriter, first: Size, blocks: Size, columns: Range) -> None:
        """Notes, for each of those blocks, the largest scale among those columns."""
        tile = self.tile
        lane = code.lane(tile.lanes, tile.lanes)
        with code.loop(blocks) as block:
            bits = code.variable(const(0, "int32"), lane)
            with code.loop(ceildiv(columns[1], tile.width)) as panel:
                at = tile.cursor(
                    code, (), self._at(columns[0] // tile.width + panel, first + block)
                )
                for j in code.masked_vectors(
                    minimum(columns[1] - panel * tile.width, tile.width), lane
                ):
                    code.assign(
                        bits, larger(bits, abs(self.format.scale(at, j)).reinterpret("int32"))
                    )
            code.store(self.coarsest[block], code.across("max", bits).reinterpret("float32"))
