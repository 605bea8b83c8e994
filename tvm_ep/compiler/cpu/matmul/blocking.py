"""Cuts a product into blocks of rows and panels, which the tasks share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.ir.expr import Expr, Pointer, below, lift, smaller, where
from tvm_ep.compiler.ir.sizes import Size, bounds, ceildiv, maximum, minimum, round_up

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_PANEL = 3  # of bringing it into the cache, in rows
_MANY_TURNS = 8  # panels of a block for each task, of which one more or less hardly matters
_SECTIONS_OF_A_TASK = 4  # with which the tasks' shares differ by a quarter at most
_SHORTEST_SECTION = 2048  # bytes
_COST_OF_A_ROUND = 8192  # in the bytes of a panel that arrive from memory meanwhile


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
    if split_runs and bounds(rows)[1] > tile.height:
        height = _evenest_height(code, height, tile.height, rows, batches * panels)
    order = -1 if batches_share_rows else 1
    with code.shared((batches, ceildiv(rows, height))[::order], panels, split_runs) as (
        index,
        start,
        count,
    ):
        batch, block = index[::order]
        first = code.index(block * height)
        yield Block(batch, first, code.index(minimum(height, rows - first)), start, count)


def _evenest_height(code: CodeWriter, tallest: Size, unit: int, rows: Size, panels: Size) -> Size:
    """The height of a block for which the busiest task has the least to do."""

    def cost(height: Size) -> Expr:
        turns = ceildiv(code.index(ceildiv(rows, height)) * panels, code.tasks)
        return lift(turns * (minimum(height, rows) + _COST_OF_A_PANEL))

    best = code.variable(lift(tallest))
    is_coarse = below(ceildiv(rows, tallest) * panels, _MANY_TURNS * code.tasks)
    with code.when(below(1, code.tasks) & below(unit, rows) & is_coarse):
        least = code.variable(cost(tallest))
        with code.loop(tallest // unit) as number:
            height = code.index((tallest // unit - number) * unit)
            own = code.variable(cost(height))
            code.assign(best, where(own < least, lift(height), best))
            code.assign(least, smaller(own, least))
    return code.integer(best)


@dataclass(frozen=True)
class Sections:
    """Cuts the depth of a one-row product whose panels are too few to share evenly.

    Each section of each panel is then multiplied on its own. In a second round, one task adds them
    up and finishes the row. So the last bits of such a sum depend on the number of tasks.
    """

    code: CodeWriter
    count: Size  # of each panel; 1 if the depth is not cut
    width: int
    sums: Pointer  # this task's room for some sections' sums
    task: Size

    @staticmethod
    def of(code: CodeWriter, tile: Tile, rows: Size, depth: Size, columns: Size) -> Sections:
        """In the second round, it leaves `code` with a single task."""
        panels, chunks = ceildiv(columns, tile.width), tile.format.chunks(depth)
        size = chunks * tile.chunk_bytes
        if bounds(rows)[0] > 1 or bounds(size)[1] <= _COST_OF_A_ROUND:
            return Sections(code, 1, tile.width, Pointer(0, tile.dtype), 0)
        wait = -panels % code.tasks * size // code.tasks  # of a task, for the slowest
        pays = below(rows, 2) & below(_COST_OF_A_ROUND, wait)
        wanted = minimum(
            ceildiv(_SECTIONS_OF_A_TASK * code.tasks, panels), size // _SHORTEST_SECTION
        )
        length = code.index(ceildiv(chunks, maximum(wanted, 1)))
        count = code.integer(where(pays, lift(ceildiv(chunks, length)), 1))
        with code.when(below(1, count)):
            code.ask_for_rounds(2, 1)
        code.tasks, code.pieces = (
            code.integer(where(below(code.round, 1), lift(n), 1)) for n in (code.tasks, code.pieces)
        )
        sums = code.scratch(tile.dtype, 2 * _SECTIONS_OF_A_TASK * tile.width)
        return Sections(code, count, tile.width, sums, code.task)

    @property
    def in_this_round(self) -> Size:
        """Into how many units of work each panel is cut."""
        if self.count == 1:
            return 1
        return self.code.integer(where(below(self.code.round, 1), lift(self.count), 1))

    @property
    def are_adding_up(self) -> Expr:
        return below(0, 0 if self.count == 1 else self.code.round)

    def sums_of(self, unit: Size) -> Pointer:
        """Where the sums of a section lie. Those of a panel are numbered in a row."""
        task, place = unit // (2 * _SECTIONS_OF_A_TASK), unit % (2 * _SECTIONS_OF_A_TASK)
        return self.code.in_other_scratch(task - self.task, self.sums + place * self.width)

    def add_up(self, panel: Size, total: Pointer) -> None:
        code = self.code
        with code.loop(self.count) as number:
            sums = self.sums_of(panel * self.count + number)
            for j in code.vectors(self.width):
                code.store(total[j], where(below(number, 1), sums[j], total[j] + sums[j]))


def panel_columns(tile: Tile, columns: Size, panel: Size) -> tuple[Size, Size]:
    """The first column of a panel, and how many of its columns are real."""
    if ceildiv(columns, tile.width) == 1:
        return 0, columns
    first = panel * tile.width
    return first, tile.width if columns % tile.width == 0 else minimum(columns - first, tile.width)
