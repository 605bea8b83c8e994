"""Matrix products. A convolution is one too, whose rows are gathered a tap at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.microkernel import Span, Tile
from tvm_ep.compiler.cpu.pieces import Block, finish, panel_columns, shared_blocks, start_of
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.axes import reads
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import (
    Pointer,
    address_of,
)
from tvm_ep.compiler.ir.graph import current
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import (
    Size,
    bounds,
    ceildiv,
    maximum,
    minimum,
    product,
)
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_ROW_BLOCK = 144
_FEWEST_COLUMNS = 8  # for an epilogue, whose vectors run along them
_COST_OF_A_WEIGHT = 8  # of fetching it, in multiply-adds


@dataclass(frozen=True)
class Gemm(Product, TiledKernel):
    label: str = ""  # its workload, once scheduled or if it was chosen over another algorithm
    has_weights: bool = False
    tile: Tile | None = None
    row_block: int = 0
    depth_block: int = 0

    @property
    def takes_epilogue(self) -> bool:
        return bounds(self.column.extent)[1] >= _FEWEST_COLUMNS

    @property
    def _weights(self) -> Size:
        return product(axis.extent for axis in (self.batch, self.column, self.tap, self.depth))

    @property
    def work(self) -> Size:
        return self._weights * (self.row.extent + _COST_OF_A_WEIGHT)

    @property
    def workload(self) -> str:
        extents = {"batch": self.batch, "m": self.row, "n": self.column, "k": self.depth}
        return self.label or describe("gemm", self.left.element.dtype, **extents, taps=self.tap)

    def scheduled(self, target: Target, knobs: Knobs) -> Gemm:
        matrices, *index = self.right.element.args
        dtype = "int32" if matrices.dtype == "int8" else matrices.dtype
        stored = current().stored_as(matrices)
        tile = Tile.choose(target, dtype, self.column.extent, knobs.get("vectors"), stored)
        return dataclasses.replace(
            self,
            right=Row(tile.pack(matrices)[(*index[:-2], 0, 0, 0)]),
            label=self.workload,
            has_weights=matrices.recipe is not None and dtype != "int32",
            tile=tile,
            row_block=knobs.get("row_block", _ROW_BLOCK),
            # This part of a panel, and the next that is being prefetched, stay in the cache.
            depth_block=knobs.get("depth_block", target.cache_bytes // 8 // tile.step_bytes),
        )

    def emit(self, code: CodeWriter) -> None:
        tile, block, columns = self.tile, self.row_block, self.column.extent
        assert tile is not None
        table = code.scratch("int64", self.tap.extent * block)
        sums = code.scratch(tile.dtype, block * tile.width)
        start = start_of(code, self.left, self.inside_input)
        extents = self.batch.extent, self.row.extent, block, columns
        # The groups or phases of a convolution lie side by side in each row.
        blocks = shared_blocks(code, tile, *extents, batches_share_rows=self.has_weights)
        with code.flushing_denormals(self.has_weights), blocks as run:
            with code.loop(run.rows) as i, code.loop(self.tap.extent) as tap:
                at = {self.batch: run.batch, self.row: run.first + i, self.tap: tap}
                code.store(table[tap * block + i], substitute(start, at))
            self._prepare_rows(code, table, run.rows)
            weights = substitute(address_of(self.right.element), {self.batch: run.batch})
            prefetched = self._next_block(code, run)
            with code.loop(run.panels, run.first_panel) as panel:
                share = [span.part(panel - run.first_panel, run.panels) for span in prefetched]
                self._multiply(code, tile, table, run.rows, weights, panel, sums, share)
                first, count = panel_columns(tile, columns, panel)
                with code.loop(run.rows) as i:
                    at = {self.batch: run.batch, self.row: run.first + i}
                    with code.when(substitute(self.is_stored, at)):
                        for j in code.vectors(count, code.width_for(self.value, count)):
                            result = sums[i * tile.width + j]
                            finish(code, self, at | {self.column: first + j}, result)

    def _prepare_rows(self, code: CodeWriter, table: Pointer, rows: Size) -> None:
        """May point the table at copies of the rows."""

    def _next_block(self, code: CodeWriter, run: Block) -> list[Span]:
        """Small weights stay in the cache. Then it is the rows that are worth prefetching."""
        weights = self.column.extent * self.tap.extent * self.depth.extent
        if not self.has_weights or bounds(weights)[1] * 4 > code.target.cache_bytes // 2:
            return []
        others = (
            r for r in reads(self.value) if {self.row, self.column} <= r.axes and not reads(r.args)
        )
        corner = {
            self.batch: run.batch,
            self.column: 0,
            self.depth: 0,
            self.tap: self.tap.extent - 1,
        }
        spans = []
        for read in (self.left.element, self.store, *itertools.islice(others, 1)):
            start, end = (
                code.index(
                    substitute(address_of(read), corner | {self.row: run.first + n * run.rows})
                )
                for n in (1, 2)
            )
            spans.append(Span(start, code.index(maximum(end - start, 0))))
        return spans

    def _multiply(
        self,
        code: CodeWriter,
        tile: Tile,
        table: Pointer,
        rows: Size,
        weights: Size,
        panel: Size,
        sums: Pointer,
        prefetched: Sequence[Span],
    ) -> None:
        """Takes a panel in parts: several short taps at once, or a long one in pieces."""
        taps, steps = self.tap.extent, self.depth.extent // tile.group
        is_reused = minimum(rows - 1, 1)  # a single row reads a panel once, and best in one go
        pieces = maximum(ceildiv(steps, self.depth_block), 1)
        pieces = pieces if pieces == 1 else code.index(maximum(pieces * is_reused, 1))
        piece = code.index(ceildiv(steps, pieces))
        bundle = max(self.depth_block // steps, 1) if isinstance(steps, int) and steps else 1
        groups = maximum(ceildiv(taps, bundle), 1)
        with code.loop(groups) as group, code.loop(pieces) as part:
            tap, done = group * bundle, part * piece
            start = weights + ((panel * taps + tap) * steps + done) * tile.step_bytes
            size = minimum(bundle, taps) * piece * tile.step_bytes
            share = [span.part(group * pieces + part, groups * pieces) for span in prefetched]
            tile.multiply(
                code,
                table + tap * self.row_block,
                rows,
                minimum(piece, steps - done),
                start,
                sums,
                taps=minimum(bundle, taps - tap),
                table_stride=self.row_block,
                skip_bytes=done * tile.row_step_bytes,
                accumulate=group + part,
                prefetched=share or Span(start + size, size).halves(),
            )
