"""Decides in each run which of Winograd's tiles are accurate enough.

A tile mixes its pixels, so each result's error follows from the largest inputs of the whole tile.
It may be 2e-5 of the result's own terms, whose window may hold far less, or only zeros. So for each
channel, the check takes the faintest and the strongest window of a few tiles. Two more products,
by matrices from `runtime/program/tap_bounds.py`, turn those into an estimate of the terms, and one
of the error, for each filter. A NaN, an infinity or an overflow fails the comparison too.

Terms that might be whole numbers are left out of the estimate, since their sums must be exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.convolution.toom_cook import Transform, along_axes
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import point_at_rows
from tvm_ep.compiler.ir.expr import Expr, Pointer, const, larger, smaller, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.tensors import made_at_load
from tvm_ep.runtime.program.tap_bounds import LEAST_SQUARE

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_POINTS_OF_A_CHECK = 36  # beside which its two products cost little
_MOST_TILES_OF_A_CHECK = 3  # more would span windows that differ too much
_HIGHEST_BITS = 2**31 - 1


def tiles_of_a_check(transforms: Sequence[Transform]) -> int:
    """How many neighbouring tiles pass or fail together."""
    points = math.prod(each.size for each in transforms)
    return min(_POINTS_OF_A_CHECK // points, _MOST_TILES_OF_A_CHECK)


def bounds_of(by_tap: Tensor, transforms: Sequence[Transform]) -> tuple[Tensor, Expr]:
    """The check's two matrices, and the sum of a window's magnitudes below which it counts.

    The weights are [tap, channel, filter].
    """
    gain = math.prod(each.error_gain for each in transforms)
    shape = (2, *by_tap.shape[1:])
    matrices = made_at_load("tap bounds", shape, "float32", by_tap, argument=[gain])
    return matrices, made_at_load("ceiling of whole terms", (), "float32", by_tap)[()]


@dataclass(frozen=True)
class TileCheck:
    """Writes the check of a block of tiles."""

    code: CodeWriter
    transforms: tuple[Transform, ...]
    tile: Tile
    channels: Size
    pitch: Size
    faintest: Pointer  # a row of channels for each check, and then the same for the strongest
    strongest: Pointer
    table: Pointer  # points at the rows of `faintest`
    estimates: Pointer  # of the terms and then of the error, for each check

    @staticmethod
    def declare(
        code: CodeWriter, transforms: tuple[Transform, ...], tile: Tile, channels: Size, block: int
    ) -> TileCheck:
        checks = block // tiles_of_a_check(transforms)
        pitch = round_up(channels, 2 * code.lanes) + code.lanes
        rows, table = code.scratch("float32", 2 * checks * pitch), code.scratch("int64", checks)
        point_at_rows(code, table, rows, pitch, checks)
        estimates = code.scratch("float32", 2 * checks * tile.width)
        windows = rows, rows + checks * pitch
        return TileCheck(code, transforms, tile, channels, pitch, *windows, table, estimates)

    def measure(self, pixels: Pointer, is_stored: Pointer, tiles: Size, ceiling: Expr) -> None:
        """`pixels` has the addresses of each tile's points, and `is_stored` its corners' flags."""
        code, together = self.code, tiles_of_a_check(self.transforms)
        points = math.prod(each.size for each in self.transforms)
        corners = math.prod(each.outputs for each in self.transforms)
        ceiling = code.variable(ceiling)
        with code.loop(ceildiv(tiles, together)) as check:
            first = check * together
            for channel in code.vectors(self.channels):
                # The bits of magnitudes are in the order of their values, with NaN on top.
                starts = const(math.inf, "float32").reinterpret("int32"), const(0, "int32")
                low, high = code.variables(starts, channel)
                with code.loop(minimum(tiles - first, together), first) as i:
                    rows = (code.integer(pixels[i * points + p]) for p in range(points))
                    sizes = [abs(Pointer(row, "float32")[channel]) for row in rows]
                    sums = along_axes(code, self.transforms, Transform.of_windows, sizes)
                    for corner, total in enumerate(each.reinterpret("int32") for each in sums):
                        ignored = is_stored[i * corners + corner] - 1 & _HIGHEST_BITS
                        code.assign(low, smaller(low, total | ignored))
                        code.assign(high, larger(high, total))
                faint, strong = low.reinterpret("float32"), high.reinterpret("float32")
                square = where(high > 0, larger(strong * strong, LEAST_SQUARE), 0)
                place = check * self.pitch + channel
                code.store(self.faintest[place], where(strong < ceiling, faint, 0))
                code.store(self.strongest[place], square)

    def judge(self, tiles: Size, panel: Size, end: Size, passes: Pointer) -> Expr:
        """Sets a flag for each check, by one panel of the matrices. Returns whether any passed."""
        code, tile = self.code, self.tile
        checks = ceildiv(tiles, tiles_of_a_check(self.transforms))
        size = self.channels * tile.line_bytes
        with code.loop(2) as matrix:
            own = Span(panel + matrix * size, size)
            rows = Span(self.strongest.address, checks * self.pitch * 4)
            tile.multiply(
                code,
                self.table,
                checks,
                self.channels,
                own.address,
                self.estimates + matrix * tile.width,
                sums_stride=2 * tile.width,
                skip_bytes=matrix * (self.strongest.address - self.faintest.address),
                prefetched=(*own.following(end).halves(), rows),
            )
        lane, any_passes = code.lane(tile.lanes, tile.lanes), code.variable(const(0, "int32"))
        with code.loop(checks) as check:
            terms = self.estimates + check * 2 * tile.width
            is_good = code.variable(const(1, "int32"), lane)
            for j in code.masked_vectors(tile.width, lane):
                slack = terms[j] * terms[j] - terms[tile.width + j]
                code.assign(is_good, where(slack >= 0, is_good, 0))
            code.store(passes[check], code.across("min", is_good))
            code.assign(any_passes, any_passes | passes[check])
        return any_passes > 0
