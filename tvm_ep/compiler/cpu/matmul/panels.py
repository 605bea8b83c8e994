"""Matrices that change between runs, which a kernel packs into its own scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.cpu.loops.transposing import can_transpose, transpose_strip
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import Operand, Range, Rows
from tvm_ep.compiler.ir.axes import is_dense_along, reads
from tvm_ep.compiler.ir.expr import Expr, Pointer, address_of, below, guarded
from tvm_ep.compiler.ir.sizes import Axis, Size, axes_of, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class Matrix:
    """The right-hand side of a product, which sums along `depth`."""

    element: Expr
    depth: Axis
    column: Axis

    def __getitem__(self, index: tuple[Size, Size]) -> Expr:
        return substitute(self.element, dict(zip((self.depth, self.column), index, strict=True)))

    @property
    def is_transposed(self) -> bool:
        """Whether it is the depth that is dense in memory."""
        element = self.element
        return is_dense_along(element, self.depth) and not is_dense_along(element, self.column)

    def prefetch(self, code: CodeWriter, line: Size, column: Size) -> None:
        """Fetches what a vector will read there, so that a distant cache arrives much sooner."""
        for read in reads(self[line, column])[:1]:
            lane = next((a for a in axes_of(line + column) if a not in code.bound), None)
            start = substitute(address_of(read), {lane: 0}) if lane else address_of(read)
            size = (int(lane.high) + 1 if lane else 1) * np.dtype(read.dtype).itemsize
            for offset in range(0, size, code.target.cache_line_bytes):
                code.prefetch(start + offset)

    def part(self, axis: Axis, first: Size, count: Size) -> Matrix:
        own = Axis(count)
        axes = (own if each is axis else each for each in (self.depth, self.column))
        return Matrix(substitute(self.element, {axis: first + own}), *axes)


@dataclass(frozen=True)
class Panels(Operand):
    """Scratch for a matrix, or for a part of it, in the order in which a tile reads it."""

    tile: Tile
    memory: Pointer
    lines: Size  # for which each panel has room

    @staticmethod
    def declare(code: CodeWriter, tile: Tile, lines: Size, columns: Size) -> Panels:
        return Panels(tile, code.scratch(tile.dtype, lines * round_up(columns, tile.width)), lines)

    def _at(self, panel: Size, line: Size) -> Pointer:
        return self.memory + (panel * self.lines + line) * self.tile.width

    def pack(self, code: CodeWriter, matrix: Matrix) -> None:
        """Columns past the end repeat the last one, or are zero. Their results are never read."""
        tile, lines, columns = self.tile, matrix.depth.extent, matrix.column.extent
        dtype = self.memory.dtype
        if matrix.is_transposed and can_transpose(matrix.element):
            with code.loop(ceildiv(columns, tile.width)) as panel:
                i, j = Axis(lines), Axis(tile.width)
                place = self._at(panel, 0)[i * tile.width + j]
                value = matrix[i, minimum(panel * tile.width + j, columns - 1)]
                with code.loop(ceildiv(lines, code.lanes)) as strip:
                    transpose_strip(code, place, value.astype(dtype), i, j, strip)
            return
        whole = code.index(columns // tile.width)
        with code.loop(lines) as line:
            with code.loop(whole) as panel:
                for lane in code.vectors(tile.width, tile.lanes):
                    value = matrix[line, panel * tile.width + lane]
                    code.store(self._at(panel, line)[lane], value.astype(dtype))
            with code.when(below(whole * tile.width, columns)):
                for lane in code.vectors(tile.width, tile.lanes):
                    column = whole * tile.width + lane
                    value = guarded(below(column, columns), matrix[line, column], 0)
                    code.store(self._at(whole, line)[lane], value.astype(dtype))

    def multiply(
        self,
        code: CodeWriter,
        rows: Rows,
        columns: Range,
        accumulate: Size = 0,
        upcoming: Callable[[Size], Sequence[Span]] = lambda panel: (),
    ) -> None:
        """It may add to the sums, and fetch some spans during the product by each panel."""
        tile = self.tile
        with code.loop(ceildiv(columns[1], tile.width)) as panel:
            tile.multiply(
                code,
                rows.table.pointers,
                rows.count,
                rows.table.depth,
                self._at(columns[0] // tile.width + panel, rows.start).address,
                rows.sums + panel * tile.width,
                sums_stride=rows.pitch,
                accumulate=accumulate,
                prefetched=upcoming(panel),
            )
