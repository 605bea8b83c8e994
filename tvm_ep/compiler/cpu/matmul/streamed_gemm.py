"""A product by a large matrix that is an input, such as a weight under training.

Packing all of it first would copy it through memory. So each part is packed into the cache and used
there, while the next one is fetched.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs, Offer
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import RowTable
from tvm_ep.compiler.cpu.matmul.blocking import Block, shared_blocks
from tvm_ep.compiler.cpu.matmul.gemm import ProductSchedule, pitch_of_plain_result
from tvm_ep.compiler.cpu.matmul.in_place import InPlace
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import Rows
from tvm_ep.compiler.cpu.matmul.panels import Matrix, Panels
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.expr import TRUE, Pointer, Read, address_of, below, lift, where
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Size, bounds, ceildiv, maximum, minimum, typical
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_LARGE = 1 << 12  # elements of a matrix
_ROW_BLOCK = 288
_ROWS_IN_PLACE = 3, 12  # or fewer read the matrix where it lies: as it is, and transposed
_GROUP = 4  # of such rows, whose sums are in registers together
_FEW_ROWS = 128  # with which the speed of memory matters more than that of the tile
_SHALLOW, _DEEP = 64, 256  # the depth of a part, for few rows and for many
_SECTION = 2048  # of the depth, which a few rows sum in one go
_SPANS = 4  # lines of the matrix that are fetched during the product by each panel


def offer(product: Product, knobs: Knobs) -> Offer[None] | None:
    """It is favoured for a large input. Many rows would pay for a copy that is made once."""
    matrices = product.right.tensor
    is_plain = product.tap.extent == 1 and product.inside_input & product.is_stored is TRUE
    if matrices.recipe or matrices.dtype != "float32" or not is_plain:
        return None

    def add() -> None:
        tile = Tile.choose(current_target(), "float32", product.column.extent, knobs.get("vectors"))
        current().add(product, StreamedGemm(knobs.get("row_block") or _ROW_BLOCK, tile))

    is_large = typical(product.depth.extent * product.column.extent) >= _LARGE
    is_short = bounds(product.row.extent)[0] <= _ROW_BLOCK
    return Offer(StreamedGemm.strategy, add, is_large and is_short and _is_input(matrices))


def _is_input(tensor: Tensor) -> bool:
    """Whether it is one of the graph's inputs, or a view of one."""
    source = tensor.source("reshape") or tensor.source("transpose")
    return _is_input(source) if source else tensor in current().inputs


@dataclass(frozen=True)
class StreamedGemm(ProductSchedule):
    """It reads the right operand in whatever order that lies."""

    strategy = "streamed"
    tile: Tile

    def _part_shape(
        self, code: CodeWriter, product: Product, tile: Tile, matrix: Matrix
    ) -> tuple[Size, Size]:
        """The depth and the panels of a part, which is long where memory is dense."""
        depth, rows = maximum(product.depth.extent, 1), product.row.extent
        lines = code.target.cache_bytes // 4 // tile.line_bytes  # for a part, and for its sums
        if matrix.is_transposed:
            return minimum(depth, lines), 1
        is_tall = minimum(maximum(rows - _FEW_ROWS, 0), 1)
        most = _SHALLOW + (_DEEP - _SHALLOW) * is_tall
        part_depth = depth if bounds(depth)[1] <= 2 * _SHALLOW else minimum(depth, most)
        panels = lines // maximum(minimum(rows, self.row_block), part_depth)
        return part_depth, maximum(minimum(panels, ceildiv(product.column.extent, tile.width)), 1)

    def emit(self, code: CodeWriter, product: Product) -> None:
        tile, depth, columns = self.tile, product.depth.extent, product.column.extent
        whole = Matrix(product.right.element, product.depth, product.column)
        part_depth, most_panels = self._part_shape(code, product, tile, whole)
        width = most_panels * tile.width
        panels, pitch = Panels.declare(code, tile, part_depth, width), width + code.lanes
        table = code.scratch("int64", self.row_block)
        sums = code.scratch(tile.dtype, minimum(product.row.extent, self.row_block) * pitch)
        extents = product.batch.extent, product.row.extent, self.row_block, columns
        is_packed = below(_ROWS_IN_PLACE[whole.is_transposed], product.row.extent)
        is_one_block = part_depth == depth and not whole.is_transposed
        result_pitch = pitch_of_plain_result(product) if is_one_block else None
        with (
            shared_blocks(code, tile, *extents) as run,
            code.loop(ceildiv(run.panels, most_panels)) as part,
        ):
            here = {product.batch: run.batch, product.tap: 0}
            first = code.index(run.first_panel * tile.width + part * width)
            end = minimum((run.first_panel + run.panels) * tile.width, columns)
            count = code.index(minimum(end - first, width))
            matrix = dataclasses.replace(whole, element=substitute(whole.element, here))
            matrix = matrix.part(product.column, first, count)
            blocks = maximum(ceildiv(depth, part_depth), 1)
            stored: Size = 0  # columns whose sums go straight into the result
            if result_pitch is not None:
                stored = code.integer(where(is_packed, lift(count // tile.width * tile.width), 0))
            if is_packed is not TRUE:
                with code.when(~is_packed):
                    rows = Rows(RowTable(table, run.rows, depth), sums, pitch)
                    self._multiply_in_place(code, product, run, rows, matrix)
            with code.when(is_packed), code.loop(blocks) as block:
                length = code.index(minimum(depth - block * part_depth, part_depth))
                panels.pack(code, matrix.part(product.depth, block * part_depth, length))
                self._point(code, product, table, run, block * part_depth)
                own = RowTable(table, run.rows, length)
                place = matrix, columns - first - count, part_depth, block, blocks
                upcoming = functools.partial(_next_part, code, *place)
                if result_pitch is not None:
                    corner = here | {product.row: run.first, product.column: first}
                    result = Pointer(substitute(address_of(product.store), corner), tile.dtype)
                    _multiply_by_bands(code, panels, Rows(own, result, result_pitch), stored)
                panels.multiply(
                    code, Rows(own, sums, pitch), (stored, count - stored), block, upcoming
                )
            with code.loop(run.rows) as i:
                for j in code.vectors(count - stored, code.width_for(product.value, count)):
                    at = here | {product.row: run.first + i, product.column: first + stored + j}
                    finish(code, product, at, sums[i * pitch + j])

    def _multiply_in_place(
        self, code: CodeWriter, product: Product, run: Block, rows: Rows, matrix: Matrix
    ) -> None:
        """A long sum is taken in sections, or it would drift."""
        depth, size = product.depth.extent, rows.count * rows.pitch
        earlier = code.scratch("float32", max(_ROWS_IN_PLACE) * rows.pitch)
        with code.loop(maximum(ceildiv(depth, _SECTION), 1)) as section:
            first, is_later = section * _SECTION, below(0, section)
            with code.when(is_later):
                code.copy(earlier[0], rows.sums[0], size)
            self._point(code, product, rows.table.pointers, run, first)
            table = dataclasses.replace(rows.table, depth=minimum(depth - first, _SECTION))
            _multiply_few(code, Rows(table, rows.sums, rows.pitch, first), matrix)
            with code.when(is_later):
                for i in code.vectors(size):
                    code.store(rows.sums[i], rows.sums[i] + earlier[i])

    def _point(
        self, code: CodeWriter, product: Product, table: Pointer, run: Block, depth: Size
    ) -> None:
        with code.loop(run.rows) as i:
            at = {
                product.batch: run.batch,
                product.tap: 0,
                product.row: run.first + i,
                product.depth: depth,
            }
            code.store(table[i], lift(substitute(address_of(product.left.element), at)))


def _multiply_by_bands(code: CodeWriter, panels: Panels, rows: Rows, columns: Size) -> None:
    """A few rows of the result at a time, so that the hardware can follow their stores."""
    height = panels.tile.height
    with code.loop(ceildiv(rows.count, height)) as band:
        own = rows.part(band * height, minimum(rows.count - band * height, height))
        panels.multiply(code, own, (0, columns))


def _multiply_few(code: CodeWriter, rows: Rows, matrix: Matrix) -> None:
    grouped = rows.count // _GROUP * _GROUP if matrix.is_transposed else 0
    columns = 0, matrix.column.extent
    if grouped != 0:
        InPlace(matrix, _GROUP).multiply(code, rows.part(0, grouped), columns)
    InPlace(matrix, 1).multiply(code, rows.part(grouped, rows.count - grouped), columns)


def _next_part(
    code: CodeWriter,
    matrix: Matrix,
    later_columns: Size,
    part_depth: Size,
    block: Size,
    blocks: Size,
    panel: Size,
) -> list[Span]:
    """What to fetch during the product by one panel."""
    count = matrix.column.extent
    if not isinstance(matrix.element, Read):
        return []
    if matrix.is_transposed:
        first = minimum(count, later_columns)
        start, end = (code.index(address_of(matrix[0, j])) for j in (first, first + count))
        return list(Span(start, code.index(maximum(end - start, 0))).part(block, blocks).halves())
    last = matrix.depth.extent - 1
    lines = ((block + 1) * part_depth + panel * _SPANS + i for i in range(_SPANS))
    return [Span(address_of(matrix[minimum(line, last), 0]), count * 4) for line in lines]
