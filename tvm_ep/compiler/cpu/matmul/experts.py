"""A product whose rows each pick an expert's matrix. The rows are grouped by expert, by pointer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs, Schedule, describe
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import Format, Plain, RowTable
from tvm_ep.compiler.cpu.formats.level_blocks import LevelBlocks
from tvm_ep.compiler.cpu.matmul.blocking import panel_columns
from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.cpu.matmul.operands import Rows, start_of
from tvm_ep.compiler.cpu.matmul.prepacked import Prepacked
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.experts import ExpertMatMul
from tvm_ep.compiler.ir.expr import TRUE, Expr, Pointer, accumulator, const, lift
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, minimum, unravel
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_ROW_BLOCK = 144
_COST_OF_A_WEIGHT = 8  # of fetching it, in multiply-adds


@dataclass(frozen=True)
class ExpertProduct(Product):
    """`batch` runs over the experts, and each row meets only the `chosen` one."""

    chosen: Expr = TRUE

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.column

    @property
    def flops(self) -> Size:
        return 2 * self.row.extent * self.column.extent * self.depth.extent


def multiply_by_experts(operation: ExpertMatMul) -> Tensor:
    target = current_target()
    rows, weights, chosen = operation.left, operation.weights, operation.chosen
    format: Format
    if isinstance(weights, Quantised):
        format, matrices = LevelBlocks.of(target, weights), weights.levels
        rows = format.readable(rows)
    else:
        format, matrices = Plain.of(weights.dtype, current().stored_as(weights)), weights
    extents = matrices.shape[0], chosen.size, matrices.shape[-1], 1, rows.shape[-1]
    expert, row, column, tap, depth = map(Axis, extents)
    index, y = unravel(row, chosen.shape), Tensor(operation.result.shape, rows.dtype)

    knobs = Knobs.of(describe("experts", format.stored, experts=expert, m=row, n=column, k=depth))
    tile = Tile.choose(target, format, column.extent, knobs.get("vectors"))
    cached_lines = knobs.get("depth_block") or target.cache_bytes // 8 // tile.line_bytes
    operand = Prepacked.of(tile, weights, (expert, operation.part), cached_lines)
    product = ExpertProduct(
        y[(*index, column)],
        accumulator(y.dtype),
        *(expert, row, column, tap, depth),
        Row(rows[(*index, depth)], depth),
        operand.first,
        chosen=chosen[index],
    )
    current().add(
        format.prepare(product), GroupedByExpert(operand, knobs.get("row_block") or _ROW_BLOCK)
    )
    return y


@dataclass(frozen=True)
class GroupedByExpert(Schedule[ExpertProduct]):
    """The tasks share the panels of all the groups, so even one token keeps them busy."""

    strategy = "grouped by expert"

    operand: Prepacked
    row_block: int

    def work(self, product: ExpertProduct) -> Size:
        experts = minimum(product.batch.extent, product.row.extent)
        weights = product.column.extent * product.depth.extent
        return weights * (product.row.extent + experts * _COST_OF_A_WEIGHT)

    def emit(self, code: CodeWriter, product: ExpertProduct) -> None:
        tile, columns = self.operand.tile, product.column.extent
        order, ends = _sorted_by_expert(code, product)
        blocks, count = self._blocks(code, product, ends)
        pointers = code.scratch("int64", self.row_block)
        sums = code.scratch(tile.dtype, self.row_block * tile.width)
        start, _ = start_of(code, product.left, TRUE)
        runs = code.shared([count], ceildiv(columns, tile.width), split_runs=True)
        with code.flushing_denormals(), runs as ((block,), first_panel, panels):
            expert, first, height = (code.integer(blocks[3 * block + i]) for i in range(3))
            with code.loop(height) as i:
                code.store(
                    pointers[i], substitute(start, {product.row: code.integer(order[first + i])})
                )
            operand = substitute(self.operand, {product.batch: expert})
            rows = Rows(RowTable(pointers, height, product.depth.extent), sums, tile.width)
            with code.loop(panels, first_panel) as panel:
                operand.multiply(code, rows, (panel * tile.width, tile.width))
                left, width = panel_columns(tile, columns, panel)
                with code.loop(height) as i:
                    row = code.integer(order[first + i])
                    for j in code.vectors(width, code.width_for(product.value, width)):
                        at = {product.row: row, product.column: left + j}
                        finish(code, product, at, sums[i * tile.width + j])

    def _blocks(
        self, code: CodeWriter, product: ExpertProduct, ends: Pointer
    ) -> tuple[Pointer, Size]:
        """Cuts each group into even blocks: an expert, a place in the order, and a height.

        It returns those, and their number.
        """
        experts = product.batch.extent
        blocks = code.scratch("int64", 3 * (experts + product.row.extent // self.row_block))
        count, done = code.variables([lift(0), lift(0)])
        with code.loop(experts) as expert:
            start, size = code.integer(done), code.integer(ends[expert] - done)
            parts = code.index(ceildiv(size, self.row_block))
            with code.loop(parts) as part:
                first, end = (code.index(size * (part + i) // parts) for i in (0, 1))
                for i, value in enumerate((expert, start + first, end - first)):
                    code.store(blocks[3 * code.integer(count) + i], lift(value))
                code.assign(count, count + 1)
            code.assign(done, ends[expert])
        return blocks, code.integer(count)


def _sorted_by_expert(code: CodeWriter, product: ExpertProduct) -> tuple[Pointer, Pointer]:
    """The rows' numbers in the order of their experts, and where each expert's end.

    Each task sorts them for itself, by counting, which costs less than another launch.
    """
    experts, rows = product.batch.extent, product.row.extent
    order, places = code.scratch("int64", rows), code.scratch("int64", experts)

    def place_of(row: Size) -> Expr:
        return places[code.integer(substitute(product.chosen, {product.row: row}))]

    for expert in code.vectors(experts):
        code.store(places[expert], const(0, "int64"))
    with code.loop(rows) as row:
        count = place_of(row)
        code.store(count, count + 1)
    total = code.variable(lift(0))
    with code.loop(experts) as expert:
        count = code.variable(places[expert])
        code.store(places[expert], total)
        code.assign(total, total + count)
    with code.loop(rows) as row:
        place = place_of(row)
        code.store(order[code.integer(place)], lift(row))
        code.store(place, place + 1)
    return order, places
