"""Matrix products. A convolution is one too, whose rows are gathered a tap at a time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.formats.packing import as_lines
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.matmul.byte_rows import ByteRows, TopBits
from tvm_ep.compiler.cpu.matmul.microkernel import PanelToFloats, PanelToHalves, Span, Tile
from tvm_ep.compiler.cpu.matmul.pieces import Block, finish, panel_columns, shared_blocks, start_of
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.axes import reads
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Pointer,
    accumulator,
    address_of,
    below,
    const,
    lift,
    where,
)
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import (
    Size,
    bounds,
    ceildiv,
    maximum,
    minimum,
    product,
    stride,
    typical,
)
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_ROW_BLOCK = 144
_SHORT_ROW_BLOCK = 48
_THIN, _WIDE = 64, 256  # the depth and the columns of an outer product
_FEWEST_COLUMNS = 8  # for an epilogue, whose vectors run along them
_COST_OF_A_WEIGHT = 8  # of fetching it, in multiply-adds
_FEW_ROWS = 4
_SHALLOW = 256
_FLOAT32 = Arithmetic.plain("float32")
_ZERO = const(0, "int32")


@dataclass(frozen=True)
class _Rows:
    """A block of rows that is ready to be multiplied."""

    table: Pointer
    count: Size
    weights: Size  # the address of their matrix
    takes_shortcut: Expr
    top_bits: TopBits | None


@dataclass(frozen=True)
class _NextBlock:
    """The operands of the rows after these, where they are worth prefetching."""

    exists: Expr
    spans: Sequence[Span]

    def part(self, number: Size, count: Size) -> _NextBlock:
        return _NextBlock(self.exists, [span.part(number, count) for span in self.spans])

    def or_else(self, code: CodeWriter, other: Span) -> Sequence[Span]:
        if not self.spans:
            return other.halves()
        parts = (other.part(number, len(self.spans)) for number in range(len(self.spans)))
        return [
            Span(
                *(code.integer(where(self.exists, lift(a), b)) for a, b in zip(*pair, strict=True))
            )
            for pair in zip(self.spans, parts, strict=True)
        ]


@dataclass(frozen=True)
class Gemm(Product, TiledKernel):
    label: str = ""  # its workload
    arithmetic: Arithmetic = _FLOAT32
    padding: Expr = _ZERO  # each element of a row that is not inside the input
    levels: Row | None = None  # the table of an arithmetic that has one
    # A faster instruction for bytes, which is not always exact: see `byte_rows`.
    shortcut: Arithmetic | None = None
    has_small_weights: Expr = FALSE
    has_weights: bool = False
    tile: Tile | None = None
    row_block: int = 0
    depth_block: int = 0  # in steps

    @property
    def takes_epilogue(self) -> bool:
        return bounds(self.column.extent)[1] >= _FEWEST_COLUMNS

    @property
    def _weights(self) -> Size:
        return product(axis.extent for axis in (self.batch, self.column, self.tap, self.depth))

    @property
    def _is_outer_product(self) -> bool:
        """Such as a weight's gradient, which is mostly a pass over its result."""
        depth, columns = typical(self.depth.extent * self.tap.extent), typical(self.column.extent)
        return depth <= _THIN and columns >= _WIDE

    @property
    def work(self) -> Size:
        return self._weights * (self.row.extent + _COST_OF_A_WEIGHT)

    @property
    def workload(self) -> str:
        return self.label

    def scheduled(self, target: Target, knobs: Knobs) -> Gemm:
        matrices, *index = self.right.element.args
        way = self.arithmetic
        tile = Tile.choose(target, way, self.column.extent, knobs.get("vectors"))
        lines = way.block if _widens_panels(way) else way.step_lines
        # This part of a panel, and the next that is being prefetched, stay in the cache.
        cached_lines = knobs.get("depth_block") or target.cache_bytes // 8 // tile.line_bytes
        row_block = _SHORT_ROW_BLOCK if self._is_outer_product else _ROW_BLOCK
        return dataclasses.replace(
            self,
            right=Row(tile.pack(as_lines(matrices, way, self.tap.extent))[(*index[:-2], 0, 0, 0)]),
            has_weights=matrices.recipe is not None,
            tile=tile,
            row_block=knobs.get("row_block") or row_block,
            depth_block=max(cached_lines // lines, 1),
        )

    def emit(self, code: CodeWriter) -> None:
        tile, block, columns = self.tile, self.row_block, self.column.extent
        assert tile is not None
        table = code.scratch("int64", self.tap.extent * block)
        sums = code.scratch(tile.dtype, block * tile.width)
        start = start_of(code, self.left, self.inside_input, self.padding)
        extents = self.batch.extent, self.row.extent, block, columns
        # The groups or phases of a convolution lie side by side in each row.
        blocks = shared_blocks(
            code, tile, *extents, batches_share_rows=self.has_weights, split_runs=True
        )
        with code.flushing_denormals(self.has_weights and tile.dtype != "int32"), blocks as run:
            with code.loop(run.rows) as i, code.loop(self.tap.extent) as tap:
                at = {self.batch: run.batch, self.row: run.first + i, self.tap: tap}
                code.store(table[tap * block + i], substitute(start, at))
            weights = substitute(address_of(self.right.element), {self.batch: run.batch})
            rows = _Rows(table, run.rows, weights, *self._prepare_bytes(code, table, run.rows))
            upcoming = self._next_block(code, run)
            with code.loop(run.panels, run.first_panel) as panel:
                share = upcoming.part(panel - run.first_panel, run.panels)
                first, count = panel_columns(tile, columns, panel)
                is_stored, place, pitch = self._place_of_sums(code, run, first, count, sums)
                self._multiply_panel(code, rows, panel, place, pitch, share)
                with code.when(~is_stored), code.loop(run.rows) as i:
                    at = {self.batch: run.batch, self.row: run.first + i}
                    with code.when(substitute(self.is_stored, at)):
                        for j in code.vectors(count, code.width_for(self.value, count)):
                            result = sums[i * tile.width + j]
                            finish(code, self, at | {self.column: first + j}, result)

    def _multiply_panel(
        self,
        code: CodeWriter,
        rows: _Rows,
        panel: Size,
        sums: Pointer,
        pitch: Size,
        upcoming: _NextBlock,
    ) -> None:
        assert self.tile is not None
        operands = rows.table, rows.count, rows.weights, panel, sums, pitch, upcoming
        with code.when(~rows.takes_shortcut):
            self._multiply(code, self.tile, *operands)
        if self.shortcut and rows.top_bits:
            quick = Tile.tallest(code.target, self.shortcut, self.tile.vectors, self.tile.lanes)
            size = self.tap.extent * (self.depth.extent // 4) * quick.line_bytes
            with code.otherwise():
                self._multiply(code, quick, *operands)
                rows.top_bits.multiply(quick, rows.weights + panel * size, sums, pitch)

    @property
    def _pitch_of_plain_result(self) -> Size | None:
        """If the sums can go straight there. A copy would be much of a shallow product's time."""
        assert self.tile is not None
        offset, is_plain = self.store.args[1], self.value is accumulator(self.tile.dtype)
        is_shallow = bounds(self.tap.extent * self.depth.extent)[1] <= _SHALLOW
        is_dense = stride(offset, self.column) == 1 and self.is_stored is TRUE
        return stride(offset, self.row) if is_plain and is_shallow and is_dense else None

    def _place_of_sums(
        self, code: CodeWriter, run: Block, first: Size, count: Size, scratch: Pointer
    ) -> tuple[Expr, Pointer, Size]:
        """Whether they go straight into the result; then where, and the stride of their rows."""
        assert self.tile is not None
        pitch, width = self._pitch_of_plain_result, self.tile.width
        if pitch is None:
            return FALSE, scratch, width
        corner = {self.batch: run.batch, self.row: run.first, self.column: first}
        is_whole, start = below(width - 1, count), substitute(address_of(self.store), corner)
        address = code.integer(where(is_whole, lift(start), scratch.address))
        pitch = code.integer(where(is_whole, lift(pitch), width))
        return is_whole, Pointer(address, scratch.dtype), pitch

    def _prepare_bytes(
        self, code: CodeWriter, table: Pointer, rows: Size
    ) -> tuple[Expr, TopBits | None]:
        """Whether this block of rows can take the shortcut, and what that will have left out."""
        if (self.left.element.dtype, self.arithmetic.dot.left) != ("uint8", "int16"):
            return FALSE, None
        block = ByteRows(code, table, self.row_block, rows, self.tap.extent, self.depth.extent // 4)
        if self.shortcut is None:
            block.widen()
            return FALSE, None
        is_short, top_bits = code.variable(self.has_small_weights), block.declare_top_bits()
        with code.when(~is_short):
            code.assign(is_short, block.has_few_top_bits())
            with code.when(is_short):
                block.take_top_bits(top_bits)
            with code.otherwise():
                block.widen()
        return is_short, top_bits

    def _next_block(self, code: CodeWriter, run: Block) -> _NextBlock:
        """Small weights stay in the cache. Then it is the rows that are worth prefetching."""
        weights = self.column.extent * self.tap.extent * self.depth.extent
        size = bounds(weights)[1] * DTYPES[self.arithmetic.stored].bits / 8
        is_cached = self.has_weights and size <= code.target.cache_bytes // 2
        if not (is_cached or self._is_outer_product):
            return _NextBlock(FALSE, ())
        others = (
            r for r in reads(self.value) if {self.row, self.column} <= r.axes and not reads(r.args)
        )
        corner = {
            self.batch: run.batch,
            self.column: 0,
            self.left.axis: 0,
            self.tap: self.tap.extent - 1,
        }
        spans, last = [], self.row.extent - 1
        rows = [code.index(minimum(run.first + n * run.rows, last)) for n in (1, 2)]
        for read in (self.left.element, self.store, *itertools.islice(others, 1)):
            start, end = (
                code.index(substitute(address_of(read), corner | {self.row: row})) for row in rows
            )
            spans.append(Span(start, code.index(maximum(end - start, 0))))
        return _NextBlock(below(run.first + run.rows, self.row.extent), spans)

    def _multiply(
        self,
        code: CodeWriter,
        tile: Tile,
        table: Pointer,
        rows: Size,
        weights: Size,
        panel: Size,
        sums: Pointer,
        sums_stride: Size,
        upcoming: _NextBlock,
    ) -> None:
        """Takes a panel in parts: several short taps at once, or a long one in pieces."""
        taps, steps = self.tap.extent, tile.arithmetic.steps(self.depth.extent)
        is_reused = minimum(rows - 1, 1)  # a single row reads a panel once, and best in one go
        pieces = maximum(ceildiv(steps, self.depth_block), 1)
        pieces = pieces if pieces == 1 else code.index(maximum(pieces * is_reused, 1))
        piece = code.index(ceildiv(steps, pieces))
        bundle = max(self.depth_block // steps, 1) if isinstance(steps, int) and steps else 1
        groups = maximum(ceildiv(taps, bundle), 1)
        end = substitute(address_of(self.right.element), {self.batch: self.batch.extent - 1})
        end += ceildiv(self.column.extent, tile.width) * taps * steps * tile.step_bytes
        with code.loop(groups) as group, code.loop(pieces) as part:
            tap, done = group * bundle, part * piece
            start = weights + ((panel * taps + tap) * steps + done) * tile.step_bytes
            size = minimum(bundle, taps) * piece * tile.step_bytes
            share = upcoming.part(group * pieces + part, groups * pieces)
            multiply = functools.partial(
                Tile.multiply,
                code=code,
                table=table + tap * self.row_block,
                rows=rows,
                sums=sums,
                sums_stride=sums_stride,
                taps=minimum(bundle, taps - tap),
                table_stride=self.row_block,
                skip_bytes=done * tile.arithmetic.row_step_bytes,
                accumulate=group + part,
                prefetched=share.or_else(code, Span(start, size).following(end)),
            )
            count = minimum(piece, steps - done)
            if _widens_panels(tile.arithmetic):
                self._multiply_codes(code, tile, multiply, rows, count, start)
            elif tile.arithmetic.parts > 1 and not tile.arithmetic.block:
                lines = minimum(bundle, taps - tap) * count
                self._multiply_bytes(code, tile, multiply, rows, count, lines, start)
            else:
                multiply(tile, steps=count, panel=start)

    def _multiply_codes(
        self,
        code: CodeWriter,
        tile: Tile,
        multiply: Callable[..., None],
        rows: Size,
        steps: Size,
        panel: Size,
    ) -> None:
        """For a few rows, codes become floats in registers. For many, once, in the cache."""
        block, levels = tile.arithmetic.block, address_of(self.levels.element) if self.levels else 0
        floats = code.scratch("float32", self.depth_block * block * tile.width)
        short = dataclasses.replace(tile, height=min(tile.height, _FEW_ROWS))
        with code.when(below(rows, 2 * _FEW_ROWS + 1)):
            multiply(short, steps=steps, panel=panel, levels=levels)
        with code.otherwise():
            code.call(PanelToFloats(tile), panel, steps, floats.address, levels)
            plain = Tile.tallest(code.target, _FLOAT32, tile.vectors, tile.lanes)
            multiply(plain, steps=steps * block, panel=floats.address)

    def _multiply_bytes(
        self,
        code: CodeWriter,
        tile: Tile,
        multiply: Callable[..., None],
        rows: Size,
        steps: Size,
        lines: Size,
        panel: Size,
    ) -> None:
        """Likewise, bytes become 16-bit integers. Doing so in registers takes two from the sums."""
        halves = code.scratch("int32", 2 * self.depth_block * tile.width)
        short = dataclasses.replace(tile, height=min(tile.height, _FEW_ROWS))
        with code.when(below(rows, 2 * _FEW_ROWS + 1)):
            multiply(short, steps=steps, panel=panel)
        with code.otherwise():
            code.call(PanelToHalves(tile), panel, lines, halves.address)
            wide = dataclasses.replace(tile, arithmetic=Arithmetic(tile.arithmetic.dot, "int16"))
            multiply(wide, steps=2 * steps, panel=halves.address)


def _widens_panels(arithmetic: Arithmetic) -> bool:
    return arithmetic.block > 0 and not arithmetic.has_scaled_rows
