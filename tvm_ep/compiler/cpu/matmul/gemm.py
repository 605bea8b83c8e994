"""Matrix products. A convolution is one too, whose rows are gathered a tap at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import Format, Plain, RowTable
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.matmul.blocking import Block, panel_columns, shared_blocks
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import Rows, start_of
from tvm_ep.compiler.cpu.matmul.prepacked import Prepacked, Upcoming
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.axes import reads
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Pointer,
    Read,
    accumulator,
    address_of,
    below,
    const,
    lift,
    where,
)
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import (
    Size,
    bounds,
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
_SHALLOW = 256
_FLOAT32 = Plain.of("float32")
_ZERO = const(0, "int32")


@dataclass(frozen=True)
class _NextBlock:
    """The operands of the rows after these, where they are worth prefetching."""

    exists: Expr
    spans: Sequence[Span]

    def during(self, code: CodeWriter, panel: Size, panels: Size) -> Upcoming:
        """What to fetch during one of this block's panels. In the last block it is weights."""

        def upcoming(number: Size, count: Size, weights: Span) -> Sequence[Span]:
            if not self.spans:
                return weights.halves()
            chosen = []
            for i, span in enumerate(self.spans):
                own = span.part(panel, panels).part(number, count)
                pairs = zip(own, weights.part(i, len(self.spans)), strict=True)
                chosen.append(
                    Span(*(code.integer(where(self.exists, lift(a), b)) for a, b in pairs))
                )
            return chosen

        return upcoming


@dataclass(frozen=True)
class Gemm(Product, TiledKernel):
    label: str = ""  # its workload
    format: Format = _FLOAT32
    padding: Expr = _ZERO  # each element of a row that is not inside the input
    levels: Quantised | None = None  # the weights that `right` stands for, until they are packed
    has_weights: bool = False
    tile: Tile | None = None
    row_block: int = 0
    operand: Prepacked | None = None

    @property
    def takes_epilogue(self) -> bool:
        return bounds(self.column.extent)[1] >= _FEWEST_COLUMNS

    @property
    def _weights(self) -> Size:
        return product(axis.extent for axis in (self.batch, self.column, self.tap, self.depth))

    @property
    def _is_outer_product(self) -> bool:
        """Whether it is mostly a pass over its result, as a weight's gradient is."""
        depth, columns = typical(self.depth.extent * self.tap.extent), typical(self.column.extent)
        return depth <= _THIN and columns >= _WIDE

    @property
    def work(self) -> Size:
        return self._weights * (self.row.extent + _COST_OF_A_WEIGHT)

    @property
    def workload(self) -> str:
        return self.label

    def scheduled(self, target: Target, knobs: Knobs) -> Gemm:
        matrices, index = self.right.tensor, Load.of(self.right.element).index
        tile = Tile.choose(target, self.format, self.column.extent, knobs.get("vectors"))
        # This part of a panel, and the next that is being prefetched, stay in the cache.
        cached_lines = knobs.get("depth_block") or target.cache_bytes // 8 // tile.line_bytes
        operand = Prepacked.of(
            tile, self.levels or matrices, index[:-2], cached_lines, self.tap.extent
        )
        row_block = _SHORT_ROW_BLOCK if self._is_outer_product else _ROW_BLOCK
        return dataclasses.replace(
            self,
            right=operand.first,
            levels=None,
            has_weights=matrices.recipe is not None,
            tile=tile,
            row_block=knobs.get("row_block") or row_block,
            operand=operand,
        )

    def emit(self, code: CodeWriter) -> None:
        assert self.operand is not None
        tile, block, columns = self.operand.tile, self.row_block, self.column.extent
        pointers = code.scratch("int64", self.tap.extent * block)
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
                code.store(pointers[tap * block + i], substitute(start, at))
            operand = substitute(self.operand, {self.batch: run.batch})
            table = RowTable(pointers, run.rows, self.depth.extent, self.tap.extent, block)
            rows = operand.examine(code, Rows(table, sums, tile.width))
            next_block = self._next_block(code, run)
            with code.loop(run.panels, run.first_panel) as panel:
                upcoming = next_block.during(code, panel - run.first_panel, run.panels)
                first, count = panel_columns(tile, columns, panel)
                is_stored, place, pitch = self._place_of_sums(code, run, first, count, sums)
                own = dataclasses.replace(rows, sums=place, pitch=pitch)
                operand.multiply(code, own, (panel * tile.width, tile.width), upcoming)
                with code.when(~is_stored), code.loop(run.rows) as i:
                    at = {self.batch: run.batch, self.row: run.first + i}
                    with code.when(substitute(self.is_stored, at)):
                        for j in code.vectors(count, code.width_for(self.value, count)):
                            result = sums[i * tile.width + j]
                            finish(code, self, at | {self.column: first + j}, result)

    @property
    def _pitch_of_plain_result(self) -> Size | None:
        """The stride of the result's rows, if the sums can go straight there, to save a copy."""
        assert self.tile is not None
        offset, is_plain = Read.of(self.store).offset, self.value is accumulator(self.tile.dtype)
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

    def _next_block(self, code: CodeWriter, run: Block) -> _NextBlock:
        """Small weights stay in the cache. Then it is the rows that are worth prefetching."""
        weights = self.column.extent * self.tap.extent * self.depth.extent
        size = bounds(weights)[1] * DTYPES[self.format.stored].bits / 8
        is_cached = self.has_weights and size <= code.target.cache_bytes // 2
        if not (is_cached or self._is_outer_product):
            return _NextBlock(FALSE, ())
        others = (
            r
            for r in reads(self.value)
            if {self.row, self.column} <= r.axes and not reads((r.pointer, r.offset))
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
