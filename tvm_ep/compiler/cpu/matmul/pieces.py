"""Parts that the convolution and matrix kernels have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import TRUE, Expr, Pointer, Value, address_of, fill, lift, where
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, maximum, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


def finish(code: CodeWriter, kernel: Computation, index: Mapping[Axis, Size], result: Expr) -> None:
    """Stores one vector of a kernel's raw results, through its epilogue."""
    store, value = substitute((kernel.store, kernel.value), index)
    code.store(store, fill(value, result))


def start_of(code: CodeWriter, row: Row, inside_input: Expr, padding: Value = 0) -> Expr:
    """The address of a row or, where it is not inside the input, of a row of padding."""
    assert row.axis is not None
    start = lift(substitute(address_of(row.element), {row.axis: 0}))
    if inside_input is TRUE:
        return start
    outside = code.scratch(row.element.dtype, row.axis.extent)
    for i in code.vectors(row.axis.extent):
        code.store(outside[i], lift(padding).astype(outside.dtype))
    return where(inside_input, start, outside.address)


@dataclass(frozen=True)
class Pixels:
    """A table of the pixels that a tile reads, so that its inner loops need not mind the border."""

    table: Pointer
    start: Expr
    place: Axis
    dtype: str

    @staticmethod
    def declare(
        code: CodeWriter, pixel: Row, inside_input: Expr, place: Axis, padding: Value
    ) -> Pixels:
        table = code.scratch("int64", place.extent)
        return Pixels(
            table, start_of(code, pixel, inside_input, padding), place, pixel.element.dtype
        )

    def point(self, code: CodeWriter, index: Mapping[Axis, Size]) -> None:
        with code.loop(self.place.extent) as place:
            code.store(self.table[place], substitute(self.start, {**index, self.place: place}))

    def row(self, code: CodeWriter, place: Size) -> Pointer:
        return Pointer(code.integer(self.table[place]), self.dtype)


@dataclass(frozen=True)
class Block:
    """Rows of one matrix, and the panels by which a task multiplies them."""

    batch: Size
    first: Size
    rows: Size
    first_panel: Size
    panels: Size


@contextlib.contextmanager
def shared_blocks(
    code: CodeWriter,
    tile: Tile,
    batches: Size,
    rows: Size,
    most_rows: int,
    columns: Size,
    batches_share_rows: bool = False,
    split_runs: bool = False,
) -> Iterator[Block]:
    """Loops over this task's blocks. They are of even height, and enough to keep all tasks busy."""
    panels = ceildiv(columns, tile.width)
    enough = code.index(maximum(ceildiv(code.tasks, batches * panels), 1))
    blocks = round_up(maximum(ceildiv(rows, most_rows), 1), enough)
    height = code.index(
        minimum(round_up(ceildiv(maximum(rows, 1), blocks), tile.height), most_rows)
    )
    order = -1 if batches_share_rows else 1
    with code.shared((batches, ceildiv(rows, height))[::order], panels, split_runs) as (
        index,
        start,
        count,
    ):
        batch, block = index[::order]
        first = code.index(block * height)
        yield Block(batch, first, code.index(minimum(height, rows - first)), start, count)


def panel_columns(tile: Tile, columns: Size, panel: Size) -> tuple[Size, Size]:
    """The first column of a panel, and how many of its columns are real."""
    if ceildiv(columns, tile.width) == 1:
        return 0, columns
    first = panel * tile.width
    return first, tile.width if columns % tile.width == 0 else minimum(columns - first, tile.width)
