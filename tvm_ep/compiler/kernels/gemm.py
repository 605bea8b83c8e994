"""Matrix products. A convolution is one too, whose rows are gathered a tap at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    Pointer,
    address_of,
    const,
    fill,
    guarded,
    hole,
    lift,
)
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.kernel import Kernel, Row, describe
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    ceildiv,
    maximum,
    minimum,
    product,
    round_up,
    unravel,
)
from tvm_ep.compiler.ir.tensors import stretched
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.kernels.microkernel import Tile
from tvm_ep.compiler.target import Target

if TYPE_CHECKING:
    from tvm_ep.compiler.codegen.code import Code

_ROW_BLOCK = 144
_COST_OF_A_WEIGHT = 8  # of fetching it, in multiply-adds


@dataclass(frozen=True)
class Gemm(Kernel):
    """hole = the sum over `tap` and `depth` of left * right, for each batch, row and column."""

    batch: Axis
    row: Axis
    column: Axis
    tap: Axis
    depth: Axis
    left: Row  # by batch, row, tap and depth
    right: Row  # an element of a stack of matrices, then the start of its panels
    present: Expr = TRUE  # where false, `left` lies in the padding
    wanted: Expr = TRUE  # where false, the row is not stored
    tile: Tile | None = None
    row_block: int = 0
    depth_block: int = 0

    takes_epilogue: ClassVar[bool] = True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.batch, self.row, self.column

    @property
    def _weights(self) -> Size:
        return product(axis.extent for axis in (self.batch, self.column, self.tap, self.depth))

    @property
    def flops(self) -> Size:
        return 2 * self._weights * self.row.extent

    @property
    def work(self) -> Size:
        return self._weights * (self.row.extent + _COST_OF_A_WEIGHT)

    @property
    def workload(self) -> str:
        extents = {"batch": self.batch, "m": self.row, "n": self.column, "k": self.depth}
        return describe("gemm", self.left.element.dtype, **extents, taps=self.tap)

    def scheduled(self, target: Target, knobs: Mapping[str, int]) -> Gemm:
        matrices, *index = self.right.element.args
        dtype = "int32" if matrices.dtype == "int8" else matrices.dtype
        stored = current().stored_as(matrices)
        tile = Tile.choose(target, dtype, self.column.extent, knobs.get("vectors"), stored)
        return dataclasses.replace(
            self,
            right=Row(tile.pack(matrices)[(*index[:-2], 0, 0, 0)]),
            tile=tile,
            row_block=knobs.get("row_block", _ROW_BLOCK),
            # This part of a panel, and the next that is being prefetched, stay in the cache.
            depth_block=knobs.get("depth_block", target.cache_bytes // 8 // tile.step_bytes),
        )

    def emit(self, code: Code) -> None:
        tile = self.tile
        assert tile is not None
        rows, columns, block = self.row.extent, self.column.extent, self.row_block
        table = code.scratch("int64", self.tap.extent * block)
        sums = code.scratch(tile.dtype, block * tile.width)
        zeros = self._zeros(code)
        panels = ceildiv(columns, tile.width)
        # Blocks of even height, and enough of them to keep every task busy.
        enough = ceildiv(code.tasks, self.batch.extent * panels) if columns != 0 else 1
        blocks = round_up(maximum(ceildiv(rows, block), 1), code.index(maximum(enough, 1)))
        height = code.index(minimum(round_up(ceildiv(rows, blocks), tile.height), block))
        with code.shared((self.batch.extent, ceildiv(rows, height)), panels) as (
            outer,
            start,
            count,
        ):
            batch, first = outer[0], outer[1] * height
            length = code.index(minimum(height, rows - first))
            with code.loop(length) as i, code.loop(self.tap.extent) as tap:
                where = {self.batch: batch, self.row: first + i, self.tap: tap, self.depth: 0}
                address = guarded(self.present, lift(address_of(self.left.element)), zeros)
                code.store(table[tap * block + i], substitute(address, where))
            weights = substitute(address_of(self.right.element), {self.batch: batch})
            with code.loop(count, start) as panel:
                self._multiply(code, tile, table, length, weights, panel, sums)
                width = tile.width if columns % tile.width == 0 else columns - panel * tile.width
                width = columns if panels == 1 else minimum(width, tile.width)
                with code.loop(length) as i:
                    at = {self.batch: batch, self.row: first + i}
                    with code.when(substitute(self.wanted, at)):
                        for j in code.vectors(width):
                            offset = 0 if panels == 1 else panel * tile.width
                            finish(
                                code, self, at | {self.column: offset + j}, sums[i * tile.width + j]
                            )

    def _zeros(self, code: Code) -> Size:
        if self.present is TRUE:
            return 0
        zeros = code.scratch(self.left.element.dtype, self.depth.extent)
        for i in code.vectors(self.depth.extent):
            code.store(zeros[i], const(0, zeros.dtype))
        return zeros.address

    def _multiply(
        self,
        code: Code,
        tile: Tile,
        table: Pointer,
        rows: Size,
        weights: Size,
        panel: Size,
        sums: Pointer,
    ) -> None:
        """Takes a panel in parts: several short taps at once, or a long one in pieces."""
        taps, steps = self.tap.extent, self.depth.extent // tile.group
        pieces = maximum(ceildiv(steps, self.depth_block), 1)
        piece = ceildiv(steps, pieces)
        bundle = max(self.depth_block // steps, 1) if isinstance(steps, int) and steps else 1
        step_bytes = (Pointer(0, tile.dtype) + 1).address
        with code.loop(maximum(ceildiv(taps, bundle), 1)) as group, code.loop(pieces) as part:
            tap, done = group * bundle, part * piece
            tile.multiply(
                code,
                table + tap * self.row_block,
                rows,
                minimum(piece, steps - done),
                weights + ((panel * taps + tap) * steps + done) * tile.step_bytes,
                sums,
                taps=minimum(bundle, taps - tap),
                table_stride=self.row_block,
                skip_bytes=done * step_bytes,
                accumulate=group + part,
            )


def finish(code: Code, kernel: Kernel, index: Mapping[Axis, Size], result: Expr) -> None:
    """Stores one vector of a kernel's raw results, through its epilogue."""
    store, value = substitute((kernel.store, kernel.value), index)
    code.store(store, fill(value, result))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of two stacks of matrices that broadcast. uint8 by int8, in fours, gives int32."""
    inner = sizes().same(a.shape[-1], b.shape[-2], "the inner dimensions")
    stack = sizes().broadcast(a.shape[:-2], b.shape[:-2])
    left = stretched(a, (*stack, *a.shape[-2:]))
    right = stretched(b, (*stack, *b.shape[-2:]))
    # Trailing axes of the stack over which b does not change are just more rows.
    own = len(stack)
    while own and (own <= len(stack) + 2 - b.rank or b.shape[own - len(stack) - 3] == 1):
        own -= 1
    tall = (*stack[own:], a.shape[-2])
    batch, row, column, depth = map(Axis, (product(stack[:own]), product(tall), b.shape[-1], inner))
    index = (*unravel(batch, stack[:own]), *unravel(row, tall))
    result = Tensor((*stack, a.shape[-2], b.shape[-1]), "int32" if b.dtype == "int8" else a.dtype)
    operands = Row(left((*index, depth)), depth), Row(right((*index[:-1], depth, column)))
    axes = batch, row, column, Axis(1), depth
    current().add(Gemm(result[(*index, column)], hole(result.dtype), *axes, *operands))
    return result
