"""A right operand that is packed before its kernel starts: at load, or by an earlier step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats.format import Way
from tvm_ep.compiler.cpu.formats.level_blocks import LevelBlocks
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile, Widen
from tvm_ep.compiler.cpu.matmul.operands import Operand, Range, Rows
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import FALSE, Expr, address_of, below
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_FEW_ROWS = 4

Upcoming = Callable[[Size, Size, Span], Sequence[Span]]
"""What to fetch during one of so many parts of a panel. The span is the part that comes next."""


def _next_part(number: Size, count: Size, following: Span) -> Sequence[Span]:
    return following.halves()


@dataclass(frozen=True)
class Prepacked(Operand):
    """One matrix of a stack. A kernel holds it as a field, so the passes see what it reads."""

    tile: Tile
    first: Row  # the start of its panels
    stack_start: Row
    stack_bytes: Size
    depth_block: int  # the chunks of a panel that all the rows meet before the next ones
    summary: Expr  # what its format found out at load

    @staticmethod
    def of(
        tile: Tile,
        matrices: Tensor | Quantised,
        index: Sequence[Size],
        cached_lines: int,
        taps: Size = 1,
    ) -> Prepacked:
        """Packs [..., tap and depth, column] matrices, and stands for the one at that index."""
        format = tile.format
        if isinstance(matrices, Quantised):
            assert isinstance(format, LevelBlocks)
            packed, summary = format.pack_levels(matrices, tile.width), FALSE
        else:
            packed, summary = format.pack(matrices, tile.width, taps), format.summary(matrices)
        first, start = Row(packed[(*index, 0, 0, 0)]), Row(packed[[0] * packed.rank])
        depth_block = max(format.chunks_within(cached_lines), 1)
        return Prepacked(tile, first, start, packed.size * packed.itemsize, depth_block, summary)

    def examine(self, code: CodeWriter, rows: Rows) -> Rows:
        """The rows, with the ways that they allow. This is done once for all the panels."""
        return dataclasses.replace(rows, ways=self.tile.format.ways(code, rows.table, self.summary))

    def panel(self, rows: Rows, number: Size) -> Span:
        """The memory of one panel."""
        size = rows.table.taps * self.tile.format.chunks(rows.table.depth) * self.tile.chunk_bytes
        return Span(address_of(self.first.element) + number * size, size)

    def multiply(
        self,
        code: CodeWriter,
        rows: Rows,
        columns: Range,
        upcoming: Upcoming = _next_part,
        section: tuple[Size, Size] = (0, 1),
    ) -> None:
        """The rows span the whole depth. Of a single row, `section` may pick one of so many."""
        width = self.tile.width
        with code.loop(ceildiv(columns[1], width)) as number:
            panel = self.panel(rows, columns[0] // width + number).address
            own = dataclasses.replace(rows, sums=rows.sums + number * width)
            for way in rows.ways or [Way(self.tile.format)]:
                tile = self.tile.in_format(code.target, way.format)
                with code.when(way.is_taken):
                    self._in_parts(code, tile, own, panel, upcoming, section)
                    if way.complete:
                        with code.when(below(section[0], 1)):
                            way.complete(tile.cursor(code, (), panel), own.sums, own.pitch)

    def _in_parts(
        self,
        code: CodeWriter,
        tile: Tile,
        rows: Rows,
        panel: Size,
        upcoming: Upcoming,
        section: tuple[Size, Size],
    ) -> None:
        """Takes a panel in parts: several short taps at once, or a long one in pieces."""
        table, taps = rows.table, rows.table.taps
        chunks = tile.format.chunks(table.depth)
        # A single row reads a panel once, and best in one go.
        is_reused, (first, sections) = minimum(rows.count - 1, 1), section
        pieces = maximum(ceildiv(chunks, self.depth_block), 1)
        pieces = pieces if pieces == 1 else code.index(maximum(pieces * is_reused, 1))
        piece = code.index(ceildiv(chunks, pieces * sections))
        bundle = max(self.depth_block // chunks, 1) if isinstance(chunks, int) and chunks else 1
        groups = maximum(ceildiv(taps, bundle), 1)
        end = address_of(self.stack_start.element) + self.stack_bytes
        with code.loop(groups) as group, code.loop(pieces) as part:
            tap, done = group * bundle, (first + part) * piece
            start = panel + (tap * chunks + done) * tile.chunk_bytes
            following = Span(start, minimum(bundle, taps) * piece * tile.chunk_bytes).following(end)
            own_taps, count = minimum(bundle, taps - tap), minimum(piece, chunks - done)
            multiply = functools.partial(
                Tile.multiply,
                code=code,
                table=table.pointers + tap * table.room,
                rows=rows.count,
                sums=rows.sums,
                sums_stride=rows.pitch,
                taps=own_taps,
                table_stride=table.room,
                zeros=table.zeros,
                skip_bytes=done * tile.format.row_chunk_bytes,
                accumulate=group + part,
                prefetched=upcoming(group * pieces + part, groups * pieces, following),
            )
            if not (widened := tile.format.widened):
                multiply(tile, chunks=count, panel=start)
                return
            # A few rows widen the panel in registers. For many it is widened once, in the cache.
            wide = tile.in_format(code.target, widened)
            growth = tile.format.chunk_depth // widened.chunk_depth
            copy = code.scratch("uint8", self.depth_block * growth * wide.chunk_bytes).address
            with code.when(below(rows.count, 2 * _FEW_ROWS + 1)):
                short = dataclasses.replace(tile, height=min(tile.height, _FEW_ROWS))
                multiply(short, chunks=count, panel=start)
            with code.otherwise():
                code.call(Widen(tile), start, own_taps * count, copy)
                multiply(wide, chunks=count * growth, panel=copy)
