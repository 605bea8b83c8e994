"""Cuts a product into blocks of rows and panels, which the tasks share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, round_up

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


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
