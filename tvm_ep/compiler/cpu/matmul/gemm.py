"""Matrix products. A convolution is one too, whose rows are gathered a tap at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs, Schedule
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import Format, Plain, RowTable
from tvm_ep.compiler.cpu.matmul.blocking import Block, Sections, panel_columns, shared_blocks
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import Rows, start_of
from tvm_ep.compiler.cpu.matmul.prepacked import Prepacked, Upcoming
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.axes import reads
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    FALSE,
    TRUE,
    Accumulator,
    Expr,
    Load,
    Pointer,
    Read,
    address_of,
    below,
    lift,
    reduce,
    where,
)
from tvm_ep.compiler.ir.graph import current
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import (
    Size,
    bounds,
    ceildiv,
    maximum,
    minimum,
    stride,
    typical,
)
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_ROW_BLOCK = 144
_SHORT_ROW_BLOCK = 48
_THIN, _WIDE = 64, 256  # the depth and the columns of an outer product
_COST_OF_A_WEIGHT = 8  # of fetching it, in multiply-adds
_SHALLOW = 256
_SHORT_PANEL = 128  # lines
_FAR_WEIGHTS = 2  # for each byte of the second-level cache, beyond which they come from memory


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
class ProductSchedule(Schedule[Product]):
    row_block: int  # the rows that pass over one part of the right operand

    def work(self, product: Product) -> Size:
        weights = product.batch.extent * product.column.extent * _depth(product)
        return weights * (product.row.extent + _COST_OF_A_WEIGHT)


def _depth(product: Product) -> Size:
    return product.tap.extent * product.depth.extent


def _is_outer_product(product: Product) -> bool:
    """Whether it is mostly a pass over its result, as a weight's gradient is."""
    return typical(_depth(product)) <= _THIN and typical(product.column.extent) >= _WIDE


@contextlib.contextmanager
def _needed_rows(code: CodeWriter, product: Product, run: Block) -> Iterator[Block]:
    """The block up to its last row that is stored, where that depends on data."""
    if not reads(product.is_stored):
        yield run
        return

    def end(i: Size) -> Expr:
        at = {product.batch: run.batch, product.row: run.first + i}
        return where(substitute(product.is_stored, at), lift(i + 1), 0)

    rows = code.integer(reduce("max", [run.rows], end))
    with code.when(below(0, rows)):
        yield dataclasses.replace(run, rows=rows)


def pitch_of_plain_result(product: Product) -> Size | None:
    """The stride of the result's rows, if the sums can go straight there, to save a copy."""
    offset, is_plain = Read.of(product.store).offset, isinstance(product.value, Accumulator)
    is_shallow = bounds(_depth(product))[1] <= _SHALLOW
    is_dense = stride(offset, product.column) == 1 and product.is_stored is TRUE
    return stride(offset, product.row) if is_plain and is_shallow and is_dense else None


def add_packed(
    product: Product,
    format: Format,
    knobs: Knobs,
    levels: Quantised | None = None,
    skips_taps: bool = False,
) -> None:
    """Adds a product to the graph, after the steps that bring its operands into that format.

    With `levels`, those are the weights, and the product's own right operand only gives an index.
    """
    target, product = current_target(), format.prepare(product)
    right = Load.of(product.right.element)
    tile = Tile.choose(target, format, product.column.extent, knobs.get("vectors"))
    depth = bounds(_depth(product))[1]
    is_large = depth * typical(product.column.extent) > _FAR_WEIGHTS * target.cache_bytes
    if is_large and depth <= _SHORT_PANEL and isinstance(format, Plain):
        tile = dataclasses.replace(tile, has_short_panels=True)
    # This part of a panel, and the next that is being prefetched, stay in the cache.
    cached_lines = knobs.get("depth_block") or target.cache_bytes // 8 // tile.line_bytes
    matrices, taps = levels or right.tensor, product.tap.extent
    operand = Prepacked.of(tile, matrices, right.index[:-2], cached_lines, taps)
    row_block = _SHORT_ROW_BLOCK if _is_outer_product(product) else _ROW_BLOCK
    kind = SkippingGemm if skips_taps else Gemm
    schedule = kind(knobs.get("row_block") or row_block, operand, right.tensor.recipe is not None)
    current().add(dataclasses.replace(product, right=operand.first), schedule)


@dataclass(frozen=True)
class Gemm(ProductSchedule):
    strategy = "packed"
    operand: Prepacked
    has_weights: bool

    def emit(self, code: CodeWriter, product: Product) -> None:
        tile, block, columns = self.operand.tile, self.row_block, product.column.extent
        pointers = code.scratch("int64", product.tap.extent * block)
        sums = code.scratch(tile.dtype, block * tile.width)
        start, outside = start_of(code, product.left, product.inside_input, product.padding)
        all_rows = product.batch.extent * product.row.extent * product.tap.extent
        sections = Sections.of(code, tile, all_rows, product.depth.extent, columns)
        cuts = sections.in_this_round
        units = columns if cuts == 1 else ceildiv(columns, tile.width) * cuts * tile.width
        zeros = outside if isinstance(self, SkippingGemm) else 0
        extents = product.batch.extent, product.row.extent, block, units
        # The groups or phases of a convolution lie side by side in each row.
        blocks = shared_blocks(
            code, tile, *extents, batches_share_rows=self.has_weights, split_runs=True
        )
        flushing = code.flushing_denormals(self.has_weights and tile.dtype != "int32")
        with flushing, blocks as whole, _needed_rows(code, product, whole) as run:
            with code.loop(run.rows) as i, code.loop(product.tap.extent) as tap:
                at = {product.batch: run.batch, product.row: run.first + i, product.tap: tap}
                code.store(pointers[tap * block + i], substitute(start, at))
            operand = substitute(self.operand, {product.batch: run.batch})
            table = RowTable(
                pointers, run.rows, product.depth.extent, product.tap.extent, block, zeros
            )
            rows = operand.examine(code, Rows(table, sums, tile.width))
            next_block = self._next_block(code, product, run)
            with code.loop(run.panels, run.first_panel) as unit:
                upcoming = next_block.during(code, unit - run.first_panel, run.panels)
                panel = code.index(unit // cuts)
                first, count = panel_columns(tile, columns, panel)
                is_stored, place, pitch = self._place_of_sums(
                    code, product, run, first, count, sums
                )
                is_cut = below(1, cuts)
                if cuts != 1:
                    address = where(is_cut, lift(sections.sums_of(unit).address), place.address)
                    place = Pointer(code.integer(address), place.dtype)
                    with code.when(sections.are_adding_up):
                        sections.add_up(panel, place)
                with code.when(~sections.are_adding_up):
                    own, span = (
                        dataclasses.replace(rows, sums=place, pitch=pitch),
                        panel * tile.width,
                    )
                    operand.multiply(code, own, (span, tile.width), upcoming, (unit % cuts, cuts))
                with code.when(~is_stored & ~is_cut), code.loop(run.rows) as i:
                    at = {product.batch: run.batch, product.row: run.first + i}
                    with code.when(substitute(product.is_stored, at)):
                        for j in code.vectors(count, code.width_for(product.value, count)):
                            result = sums[i * tile.width + j]
                            finish(code, product, at | {product.column: first + j}, result)

    def _place_of_sums(
        self,
        code: CodeWriter,
        product: Product,
        run: Block,
        first: Size,
        count: Size,
        scratch: Pointer,
    ) -> tuple[Expr, Pointer, Size]:
        """Whether they go straight into the result; then where, and the stride of their rows."""
        pitch, width = pitch_of_plain_result(product), self.operand.tile.width
        if pitch is None:
            return FALSE, scratch, width
        corner = {product.batch: run.batch, product.row: run.first, product.column: first}
        is_whole, start = below(width - 1, count), substitute(address_of(product.store), corner)
        address = code.integer(where(is_whole, lift(start), scratch.address))
        pitch = code.integer(where(is_whole, lift(pitch), width))
        return is_whole, Pointer(address, scratch.dtype), pitch

    def _next_block(self, code: CodeWriter, product: Product, run: Block) -> _NextBlock:
        """Small weights stay in the cache. Then it is the rows that are worth prefetching."""
        weights = product.column.extent * product.tap.extent * product.depth.extent
        size = bounds(weights)[1] * DTYPES[self.operand.tile.format.stored].bits / 8
        is_cached = self.has_weights and size <= code.target.cache_bytes // 2
        if not (is_cached or _is_outer_product(product)):
            return _NextBlock(FALSE, ())
        others = (
            r
            for r in reads(product.value)
            if {product.row, product.column} <= r.axes and not reads((r.pointer, r.offset))
        )
        corner = {
            product.batch: run.batch,
            product.column: 0,
            product.left.axis: 0,
            product.tap: product.tap.extent - 1,
        }
        spans, last = [], product.row.extent - 1
        rows = [code.index(minimum(run.first + n * run.rows, last)) for n in (1, 2)]
        for read in (product.left.element, product.store, *itertools.islice(others, 1)):
            start, end = (
                code.index(substitute(address_of(read), corner | {product.row: row}))
                for row in rows
            )
            spans.append(Span(start, code.index(maximum(end - start, 0))))
        return _NextBlock(below(run.first + run.rows, product.row.extent), spans)


@dataclass(frozen=True)
class SkippingGemm(Gemm):
    """It leaves out a tap for each tile whose rows all lie in the padding there."""

    strategy = "skipped taps"
