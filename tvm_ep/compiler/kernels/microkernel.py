"""The register tile at the heart of every matrix product, and the panels that it reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, below, const, fma, lift
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.tensors import cast, in_row_major, move_axis, pad_end, reshape
from tvm_ep.compiler.target import Target

if TYPE_CHECKING:
    from tvm_ep.compiler.codegen.code import Code

_MOST_ROWS = 8  # each needs a general register for its pointer
_MOST_VECTORS = 4
_CACHE_LINE = 64


@dataclass(frozen=True)
class Tile:
    """Multiplies rows, given as a table of pointers, by a panel `width` columns wide.

    With int8 panels the rows are uint8, and one step takes four of each, as one 32-bit word.
    """

    dtype: str  # of the sums
    panel_dtype: str
    height: int
    vectors: int
    lanes: int

    @staticmethod
    def choose(
        target: Target, dtype: str, columns: Size, vectors: int | None = None, panel_dtype: str = ""
    ) -> Tile:
        lanes = target.lanes(np.dtype(dtype).itemsize)
        # Without a dot-product instruction, bytes are unpacked into further registers.
        spare = 6 if panel_dtype == "int8" and not target.has_byte_dot else 1

        def height(count: int) -> int:
            return max(1, min(_MOST_ROWS, (target.registers - spare - count) // count))

        def cost(count: int) -> float:
            padded = round_up(columns, count * lanes)
            loads_per_multiply = 1 / count + 1 / height(count)
            return (padded if isinstance(padded, int) else 1) * (1 + loads_per_multiply / 4)

        count = vectors or min(range(1, _MOST_VECTORS + 1), key=cost)
        return Tile(dtype, panel_dtype or dtype, height(count), count, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def group(self) -> int:
        """The elements of a row that one step takes."""
        return 4 if self.panel_dtype == "int8" else 1

    @property
    def step_bytes(self) -> int:
        """Of the panel."""
        return self.width * self.group * np.dtype(self.panel_dtype).itemsize

    def pack(self, matrices: Tensor) -> Tensor:
        """[..., depth, columns] as [..., panel, step, width * group]."""
        *batch, depth, columns = matrices.shape
        panels, steps = ceildiv(columns, self.width), depth // self.group
        padded = pad_end(cast(matrices, self.panel_dtype), (*batch, depth, panels * self.width))
        split = reshape(padded, (*batch, steps, self.group, panels, self.width))
        ordered = move_axis(move_axis(split, -3, -1), -3, -4)
        return in_row_major(reshape(ordered, (*batch, panels, steps, self.width * self.group)))

    def multiply(
        self,
        code: Code,
        table: Pointer,
        rows: Size,
        steps: Size,
        panel: Size,
        sums: Pointer,
        *,
        sums_stride: Size | None = None,
        taps: Size = 1,
        table_stride: Size = 0,
        skip_bytes: Size = 0,
        accumulate: Size = 0,
        ahead: Size | None = None,
    ) -> None:
        """Sets, or adds to, `rows` rows of `sums`. Meanwhile it prefetches from `ahead` on.

        A row is `taps` runs of `steps` steps. Each run starts `skip_bytes` after its pointer.
        """
        ahead = panel + taps * steps * self.step_bytes if ahead is None else ahead
        stride = self.width if sums_stride is None else sums_stride
        operands = (table.address, table_stride, skip_bytes, taps, steps, panel)
        code.call(self, rows, *operands, sums.address, stride, accumulate, ahead)

    def multiply_panels(
        self,
        code: Code,
        table: Pointer,
        rows: Size,
        steps: Size,
        panels: Pointer,
        columns: Size,
        sums: Pointer,
        stride: Size,
    ) -> None:
        """By a whole matrix of `columns` columns. A row of `sums` has room for whole panels."""
        with code.loop(ceildiv(columns, self.width)) as panel:
            start = panels.address + panel * steps * self.step_bytes
            self.multiply(
                code, table, rows, steps, start, sums + panel * self.width, sums_stride=stride
            )

    def emit(self, code: Code, rows: Size, *operands: Size) -> None:
        tiles = code.index(rows // self.height)
        # Spread over all the tiles, the prefetches cover as much as this call reads.
        pace = code.index(
            minimum(_CACHE_LINE, ceildiv(self.step_bytes, ceildiv(rows, self.height)))
        )
        with code.loop(tiles) as tile:
            self._tile(code, self.height, tile, pace, *operands)
        for height in range(1, self.height):
            rest = rows - tiles * self.height
            with code.when(below(height - 1, rest) & below(rest, height + 1)):
                self._tile(code, height, tiles, pace, *operands)

    def _tile(self, code: Code, height: int, tile: Size, pace: Size, *operands: Size) -> None:
        table, table_stride, skip_bytes, taps, steps, panel, sums, stride, accumulate, ahead = (
            operands
        )
        word = self.dtype if self.group > 1 else self.panel_dtype
        lane, first = code.lane(self.lanes, self.lanes), tile * self.height
        out = Pointer(sums, self.dtype) + first * stride
        places = [
            [out[i * stride + v * self.lanes + lane] for v in range(self.vectors)]
            for i in range(height)
        ]
        totals = [[code.variable(const(0, self.dtype), lane) for _ in row] for row in places]
        pairs = [
            pair for both in zip(places, totals, strict=True) for pair in zip(*both, strict=True)
        ]
        with code.when(below(0, accumulate)):
            for place, total in pairs:
                code.assign(total, place)
        with code.loop(taps) as tap:
            entries = Pointer(table, "int64") + (tap * table_stride + first)
            starts = [code.integer(entries[i] + skip_bytes) for i in range(height)]
            right = Pointer(code.index(panel + tap * steps * self.step_bytes), word)
            coming = code.index(ahead + (tile * taps + tap) * steps * pace)
            with code.loop(steps) as step:
                code.prefetch(coming + step * pace)
                columns = [
                    code.variable(
                        right[step * self.width + v * self.lanes + lane].astype(self.dtype)
                    )
                    for v in range(self.vectors)
                ]
                for start, row in zip(starts, totals, strict=True):
                    left = code.variable(Pointer(start, self.dtype)[step])
                    for column, total in zip(columns, row, strict=True):
                        code.assign(total, self._add_product(total, left, column))
        for place, total in pairs:
            code.store(place, total)

    def _add_product(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.group > 1:
            return apply("dot_of_bytes", total, left, right)
        return fma(left, right, total)


def point_at_rows(code: Code, table: Pointer, first: Pointer, stride: Size, rows: Size) -> None:
    """Fills a table with pointers to evenly spaced rows."""
    for row in code.vectors(rows):
        code.store(table[row], lift((first + row * stride).address))
