"""Convolution with fewer multiplies: tiles are transformed, multiplied, and turned back."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.convolution.toom_cook import Transform, along_axes, undo_scales
from tvm_ep.compiler.cpu.convolution.winograd_check import TileCheck, tiles_of_a_check
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import Plain
from tvm_ep.compiler.cpu.matmul.blocking import Block, panel_columns, shared_blocks
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import start_of
from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import FALSE, TRUE, Expr, Pointer, address_of, below, lift
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    ceildiv,
    maximum,
    minimum,
    product,
    ravel,
    round_up,
    unravel,
)
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_FLOAT32 = Plain.of("float32")

MIDDLE_BYTE = 128


@dataclass(frozen=True)
class TiledConvolution(Computation):
    """A convolution whose outputs are grouped into tiles, which read overlapping inputs."""

    group: Axis
    tile: Axis
    corner: Axis  # an output's place in its tile
    point: Axis  # an input's
    channel: Axis  # of the group, as is the filter
    filter: Axis
    pixel: Row
    inside_input: Expr
    is_stored: Expr
    padding: Expr

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.tile, self.corner, self.group, self.filter

    @property
    def flops(self) -> Size:
        axes = self.group, self.tile, self.point, self.channel, self.filter
        return 2 * product(axis.extent for axis in axes)


@dataclass(frozen=True)
class Fallback:
    """What a float convolution needs to check its tiles, and to compute those that fail."""

    bounds: Row  # the panels of [group, matrix and channel, filter]
    weights: Row  # the panels of [group, tap and channel, filter]
    ceiling: Expr


@dataclass(frozen=True)
class Winograd(Schedule[TiledConvolution]):
    """For floats; or the exact sums of uint8, less `MIDDLE_BYTE`, by int8, which need no check."""

    strategy = "winograd"
    transforms: tuple[Transform, ...]
    tile: Tile  # of the registers
    tile_block: int  # the convolution's tiles that are transformed together
    weights: Row  # the panels of the transformed [group, point and channel, filter]
    factors: Row | None  # [group, point, channel], if the weights are balanced
    fallback: Fallback | None

    def work(self, conv: TiledConvolution) -> Size:
        return conv.flops // 2

    def emit(self, code: CodeWriter, conv: TiledConvolution) -> None:
        writer = _BlockWriter(code, conv, self)
        # Blocks hold whole checks, so that the answer does not depend on the number of tasks.
        tall = dataclasses.replace(self.tile, height=math.lcm(self.tile.height, writer.together))
        extents = conv.group.extent, conv.tile.extent, self.tile_block, conv.filter.extent
        blocks = shared_blocks(code, tall, *extents)
        with code.flushing_denormals(self.fallback is not None), blocks as run:
            writer.convolve(run)


class _BlockWriter:
    """Writes the code for a block of tiles. Its scratch serves one block after another."""

    def __init__(self, code: CodeWriter, conv: TiledConvolution, schedule: Winograd) -> None:
        self.code, self.conv, self.schedule = code, conv, schedule
        self.tile = tile = schedule.tile
        transforms, block = schedule.transforms, schedule.tile_block
        self.points = math.prod(each.size for each in transforms)
        self.corners = math.prod(each.outputs for each in transforms)
        self.together = tiles_of_a_check(transforms) if schedule.fallback else 1
        self.chunks = tile.format.chunks(conv.channel.extent)
        words = self.chunks * tile.format.row_chunk_bytes // 4
        self.pitch = round_up(words, 2 * code.lanes) + code.lanes  # so that rows share no cache set
        self.plane = block * self.pitch + code.lanes
        self.start, _ = start_of(code, conv.pixel, conv.inside_input, conv.padding)
        self.pixels = code.scratch("int64", block * self.points)  # so no loop minds the border
        self.is_stored = code.scratch("int32", block * self.corners)
        self.inputs = code.scratch("float32", self.points * self.plane)
        self.table = code.scratch("int64", block)
        self.products = code.scratch(tile.dtype, block * self.points * tile.width)
        self.results = code.scratch(tile.dtype, self.corners * tile.width)
        self.plain = Tile.tallest(code.target, _FLOAT32, tile.vectors, tile.lanes)

    def convolve(self, run: Block) -> None:
        code, tile, fallback = self.code, self.tile, self.schedule.fallback
        self._locate(run)
        flags, is_any_good = self._check(run, fallback) if fallback else (None, TRUE)
        with code.when(is_any_good), code.loop(run.rows) as i:
            self._transform(run, i)
        with code.loop(run.panels, run.first_panel) as panel:

            def is_good(i: Size) -> Expr:
                place = panel * (self.schedule.tile_block // self.together) + i // self.together
                return flags[place] > 0 if flags else TRUE

            good = self._multiply(run, panel, is_good)
            direct = self.results
            if fallback:
                direct = self._convolve_directly(run, panel, is_good, good, fallback)
            done = code.variable(lift(0))  # The good tiles so far.
            with code.loop(run.rows) as i:
                before = code.integer(done)
                results = code.variable(
                    lift((direct + (i - before) * self.corners * tile.width).address)
                )
                with code.when(is_good(i)):
                    self._turn_back(self.products + before * self.points * tile.width)
                    code.assign(results, lift(self.results.address))
                    code.assign(done, done + 1)
                self._finish(run, i, panel, Pointer(code.integer(results), tile.dtype))

    def _locate(self, run: Block) -> None:
        """Finds each tile's pixels, and which of its corners are results."""
        code, conv = self.code, self.conv
        with code.loop(run.rows) as i:
            at = {conv.group: run.batch, conv.tile: run.first + i}
            for point in code.vectors(self.points, code.lanes // 2):
                start = substitute(self.start, at | {conv.point: point})
                code.store(self.pixels[i * self.points + point], start)
            for corner in code.vectors(self.corners, code.lanes // 2):
                flag = substitute(conv.is_stored, at | {conv.corner: corner})
                code.store(self.is_stored[i * self.corners + corner], flag.astype("int32"))

    def _panel(self, matrices: Row, run: Block, panel: Size, size: Size) -> tuple[Size, Size]:
        """The address of a panel of `size` bytes, and that of the end of all the groups' panels."""
        conv, first = self.conv, address_of(matrices.element)
        end = substitute(first, {conv.group: conv.group.extent - 1})
        end += ceildiv(conv.filter.extent, self.tile.width) * size
        return substitute(first, {conv.group: run.batch}) + panel * size, end

    def _check(self, run: Block, fallback: Fallback) -> tuple[Pointer, Expr]:
        """For each panel and check, whether it has passed; and whether any has."""
        code, conv = self.code, self.conv
        channels, checks = conv.channel.extent, self.schedule.tile_block // self.together
        check = TileCheck.declare(
            code, self.schedule.transforms, self.plain, channels, self.schedule.tile_block
        )
        flags = code.scratch("int32", ceildiv(conv.filter.extent, self.tile.width) * checks)
        check.measure(self.pixels, self.is_stored, run.rows, fallback.ceiling)
        is_any_good = code.variable(FALSE)
        with code.loop(run.panels, run.first_panel) as panel:
            span = self._panel(fallback.bounds, run, panel, 2 * channels * self.plain.line_bytes)
            has_passed = check.judge(run.rows, *span, flags + panel * checks)
            code.assign(is_any_good, is_any_good | has_passed)
        return flags, is_any_good

    def _transform(self, run: Block, i: Size) -> None:
        """Leaves a tile's transformed inputs, as a row in each point's plane."""
        code, conv, format = self.code, self.conv, self.tile.format
        channels, dtype = conv.channel.extent, conv.pixel.element.dtype
        rows = self.inputs + i * self.pitch
        transformed, width = rows, code.lanes
        pitch: Size = self.plane
        if dtype == "uint8":
            transformed, pitch, width = Pointer(rows.address, "int16"), 2 * pitch, 2 * width
        transformed, pitch = format.float_memory(code, transformed, pitch, channels, self.points)
        for channel in code.vectors(channels, width):
            starts = (code.integer(self.pixels[i * self.points + p]) for p in range(self.points))
            values = [Pointer(start, dtype)[channel] for start in starts]
            if dtype == "uint8":
                values = [value.astype("int16") - MIDDLE_BYTE for value in values]
            values = along_axes(code, self.schedule.transforms, Transform.of_inputs, values)
            for number, value in enumerate(values):
                code.store(transformed[number * pitch + channel], value)
        with code.loop(self.points) as point:
            source, row = transformed + point * pitch, rows + point * self.plane
            factors = substitute(self.schedule.factors, {conv.group: run.batch, conv.point: point})
            format.round_row(code, source.address, channels, row.address, factors)

    def _multiply(self, run: Block, panel: Size, is_good: Callable[[Size], Expr]) -> Size:
        """Leaves the products of the good tiles, one after another. Returns their number."""
        code, tile, points = self.code, self.tile, self.points
        count = code.variable(lift(0))
        with code.loop(run.rows) as i, code.when(is_good(i)):
            row = self.inputs + i * self.pitch
            code.store(self.table[code.integer(count)], lift(row.address))
            code.assign(count, count + 1)
        good, size = code.integer(count), self.chunks * tile.chunk_bytes
        weights, end = self._panel(self.schedule.weights, run, panel, points * size)
        with code.when(below(0, good)), code.loop(points) as point:
            own = Span(weights + point * size, size)
            following = self.inputs + (point + 1) % points * self.plane
            next_inputs = Span(following.address, run.rows * self.pitch * 4)
            tile.multiply(
                code,
                self.table,
                good,
                self.chunks,
                own.address,
                self.products + point * tile.width,
                sums_stride=points * tile.width,
                skip_bytes=point * self.plane * 4,
                prefetched=(*own.following(end).halves(), next_inputs),
            )
        return good

    def _convolve_directly(
        self,
        run: Block,
        panel: Size,
        is_good: Callable[[Size], Expr],
        good: Size,
        fallback: Fallback,
    ) -> Pointer:
        """Returns the results of the other tiles, one after another, by corner and filter."""
        code, conv, plain = self.code, self.conv, self.plain
        taps, outputs, sizes = zip(
            *((each.taps, each.outputs, each.size) for each in self.schedule.transforms),
            strict=True,
        )
        room, channels = self.schedule.tile_block * self.corners, conv.channel.extent
        table = code.scratch("int64", math.prod(taps) * room)
        sums, size = code.scratch("float32", room * plain.width), channels * plain.line_bytes
        weights, end = self._panel(fallback.weights, run, panel, math.prod(taps) * size)
        bundle = maximum(code.target.cache_bytes // 4 // size, 1)  # Taps that stay in the cache.
        with code.when(below(good, run.rows)):
            count = code.variable(lift(0))
            with code.loop(run.rows) as i, code.when(~is_good(i)):
                with code.loop(math.prod(taps)) as tap:
                    rows = table + tap * room + code.integer(count)
                    pixels = self.pixels + i * self.points + ravel(unravel(tap, taps), sizes)
                    for corner, place in enumerate(itertools.product(*map(range, outputs))):
                        code.store(rows[corner], pixels[ravel(place, sizes)])
                code.assign(count, count + self.corners)
            with code.loop(ceildiv(math.prod(taps), bundle)) as number:
                tap, own_taps = number * bundle, minimum(math.prod(taps) - number * bundle, bundle)
                own = Span(weights + tap * size, own_taps * size)
                plain.multiply(
                    code,
                    table + tap * room,
                    code.integer(count),
                    channels,
                    own.address,
                    sums,
                    taps=own_taps,
                    table_stride=room,
                    accumulate=number,
                    prefetched=[own.following(end).part(part, 3) for part in range(3)],
                )
        return sums

    def _turn_back(self, products: Pointer) -> None:
        """Leaves one tile's results: a panel's width of them for each of its corners."""
        code, tile, transforms = self.code, self.tile, self.schedule.transforms
        for j in code.vectors(tile.width, tile.lanes):
            values = [products[point * tile.width + j] for point in range(self.points)]
            values = along_axes(code, transforms, type(transforms[0]).of_products, values)
            for corner, value in enumerate(values):
                result = value if value.is_float else undo_scales(value, transforms)
                code.store(self.results[corner * tile.width + j], result)

    def _finish(self, run: Block, i: Size, panel: Size, results: Pointer) -> None:
        code, conv, width = self.code, self.conv, self.tile.width
        first, count = panel_columns(self.tile, conv.filter.extent, panel)
        with (
            code.loop(self.corners) as corner,
            code.when(self.is_stored[i * self.corners + corner] > 0),
        ):
            at = {conv.group: run.batch, conv.tile: run.first + i, conv.corner: corner}
            for j in code.vectors(count, code.width_for(conv.value, width)):
                finish(code, conv, at | {conv.filter: first + j}, results[corner * width + j])
