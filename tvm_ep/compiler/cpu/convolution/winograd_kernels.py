"""Convolution with fewer multiplies: tiles are transformed, multiplied, and turned back."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.convolution.toom_cook import Transform, along_axes, undo_scales
from tvm_ep.compiler.cpu.convolution.winograd_check import Check, tiles_of_a_check
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import Format, Plain
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.matmul.blocking import Block, panel_columns, shared_blocks
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile
from tvm_ep.compiler.cpu.matmul.operands import start_of
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.computation import Row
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

_TILE_BLOCK = 24
_FLOAT32 = Plain.of("float32")

MIDDLE_BYTE = 128


@dataclass(frozen=True)
class Fallback:
    """What a float convolution needs to check its tiles, and to compute those that fail."""

    bounds: Row  # [group, matrix and channel, filter]; then its panels
    weights: Row  # [group, tap and channel, filter]; then its panels
    ceiling: Expr


@dataclass(frozen=True)
class Winograd(TiledKernel):
    """Of floats; or the exact sums of uint8, less `MIDDLE_BYTE`, by int8, which need no check."""

    group: Axis
    tile: Axis
    corner: Axis  # an output's place in its tile
    point: Axis  # an input's
    channel: Axis  # of the group, as is the filter
    filter: Axis
    transforms: tuple[Transform, ...]
    pixel: Row
    inside_input: Expr
    is_stored: Expr
    weights: Row  # [group, point and channel, filter], transformed; then its panels
    padding: Expr
    label: str
    format: Format
    fallback: Fallback | None
    register_tile: Tile | None = None
    tile_block: int = 0
    factors: Row | None = None  # [group, point, channel], if the weights are balanced

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.tile, self.corner, self.group, self.filter

    @property
    def work(self) -> Size:
        axes = self.group, self.tile, self.point, self.channel, self.filter
        return product(axis.extent for axis in axes)

    @property
    def flops(self) -> Size:
        return 2 * self.work

    @property
    def workload(self) -> str:
        return self.label

    def scheduled(self, target: Target, knobs: Knobs) -> Winograd:
        tile = Tile.choose(target, self.format, self.filter.extent, knobs.get("vectors"))
        stack = self.group.extent, self.point.extent
        matrices, by_point = self.format.balanced(self.weights.tensor, stack, self.channel.extent)
        factors = Row(by_point[self.group, self.point, 0]) if by_point else None
        fallback = self.fallback
        if fallback:
            bounds, direct = (
                Row(_FLOAT32.pack(row.tensor, tile.width)[self.group, 0, 0, 0])
                for row in (fallback.bounds, fallback.weights)
            )
            fallback = Fallback(bounds, direct, fallback.ceiling)
        return dataclasses.replace(
            self,
            weights=Row(
                self.format.pack(matrices, tile.width, self.point.extent)[self.group, 0, 0, 0]
            ),
            fallback=fallback,
            factors=factors,
            register_tile=tile,
            tile_block=knobs.get("tile_block") or _TILE_BLOCK,
        )

    def emit(self, code: CodeWriter) -> None:
        assert self.register_tile is not None
        writer = _BlockWriter(code, self, self.register_tile)
        # Blocks hold whole checks, so that the answer does not depend on the number of tasks.
        height = math.lcm(writer.tile.height, writer.together)
        extents = self.group.extent, self.tile.extent, self.tile_block, self.filter.extent
        blocks = shared_blocks(code, dataclasses.replace(writer.tile, height=height), *extents)
        with code.flushing_denormals(self.fallback is not None), blocks as run:
            writer.convolve(run)


class _BlockWriter:
    """Writes the code for a block of tiles. Its scratch serves one block after another."""

    def __init__(self, code: CodeWriter, kernel: Winograd, tile: Tile) -> None:
        self.code, self.kernel, self.tile = code, kernel, tile
        transforms, block = kernel.transforms, kernel.tile_block
        self.points = math.prod(each.size for each in transforms)
        self.corners = math.prod(each.outputs for each in transforms)
        self.together = tiles_of_a_check(transforms) if kernel.fallback else 1
        self.chunks = kernel.format.chunks(kernel.channel.extent)
        words = self.chunks * kernel.format.row_chunk_bytes // 4
        self.pitch = round_up(words, 2 * code.lanes) + code.lanes  # so that rows share no cache set
        self.plane = block * self.pitch + code.lanes
        self.start = start_of(code, kernel.pixel, kernel.inside_input, kernel.padding)
        self.pixels = code.scratch("int64", block * self.points)  # so no loop minds the border
        self.is_stored = code.scratch("int32", block * self.corners)
        self.inputs = code.scratch("float32", self.points * self.plane)
        self.table = code.scratch("int64", block)
        self.products = code.scratch(tile.dtype, block * self.points * tile.width)
        self.results = code.scratch(tile.dtype, self.corners * tile.width)
        self.plain = Tile.tallest(code.target, _FLOAT32, tile.vectors, tile.lanes)

    def convolve(self, run: Block) -> None:
        code, kernel, tile = self.code, self.kernel, self.tile
        self._locate(run)
        flags, is_any_good = self._check(run, kernel.fallback) if kernel.fallback else (None, TRUE)
        with code.when(is_any_good), code.loop(run.rows) as i:
            self._transform(run, i)
        with code.loop(run.panels, run.first_panel) as panel:

            def is_good(i: Size) -> Expr:
                place = panel * (kernel.tile_block // self.together) + i // self.together
                return flags[place] > 0 if flags else TRUE

            good = self._multiply(run, panel, is_good)
            direct = self.results
            if kernel.fallback:
                direct = self._convolve_directly(run, panel, is_good, good, kernel.fallback)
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
        code, kernel = self.code, self.kernel
        with code.loop(run.rows) as i:
            at = {kernel.group: run.batch, kernel.tile: run.first + i}
            for point in code.vectors(self.points, code.lanes // 2):
                start = substitute(self.start, at | {kernel.point: point})
                code.store(self.pixels[i * self.points + point], start)
            for corner in code.vectors(self.corners, code.lanes // 2):
                flag = substitute(kernel.is_stored, at | {kernel.corner: corner})
                code.store(self.is_stored[i * self.corners + corner], flag.astype("int32"))

    def _panel(self, matrices: Row, run: Block, panel: Size, size: Size) -> tuple[Size, Size]:
        """The address of a panel of `size` bytes, and that of the end of all the groups' panels."""
        kernel, first = self.kernel, address_of(matrices.element)
        end = substitute(first, {kernel.group: kernel.group.extent - 1})
        end += ceildiv(kernel.filter.extent, self.tile.width) * size
        return substitute(first, {kernel.group: run.batch}) + panel * size, end

    def _check(self, run: Block, fallback: Fallback) -> tuple[Pointer, Expr]:
        """For each panel and check, whether it has passed; and whether any has."""
        code, kernel = self.code, self.kernel
        channels, checks = kernel.channel.extent, kernel.tile_block // self.together
        check = Check.declare(code, kernel.transforms, self.plain, channels, kernel.tile_block)
        flags = code.scratch("int32", ceildiv(kernel.filter.extent, self.tile.width) * checks)
        check.measure(self.pixels, self.is_stored, run.rows, fallback.ceiling)
        is_any_good = code.variable(FALSE)
        with code.loop(run.panels, run.first_panel) as panel:
            span = self._panel(fallback.bounds, run, panel, 2 * channels * self.plain.line_bytes)
            has_passed = check.judge(run.rows, *span, flags + panel * checks)
            code.assign(is_any_good, is_any_good | has_passed)
        return flags, is_any_good

    def _transform(self, run: Block, i: Size) -> None:
        """Leaves a tile's transformed inputs, as a row in each point's plane."""
        code, kernel, format = self.code, self.kernel, self.kernel.format
        channels, dtype = kernel.channel.extent, kernel.pixel.element.dtype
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
            values = along_axes(code, kernel.transforms, Transform.of_inputs, values)
            for number, value in enumerate(values):
                code.store(transformed[number * pitch + channel], value)
        with code.loop(self.points) as point:
            source, row = transformed + point * pitch, rows + point * self.plane
            factors = substitute(kernel.factors, {kernel.group: run.batch, kernel.point: point})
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
        weights, end = self._panel(self.kernel.weights, run, panel, points * size)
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
        code, kernel, plain = self.code, self.kernel, self.plain
        taps, outputs, sizes = zip(
            *((each.taps, each.outputs, each.size) for each in kernel.transforms), strict=True
        )
        room, channels = kernel.tile_block * self.corners, kernel.channel.extent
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
        code, tile, transforms = self.code, self.tile, self.kernel.transforms
        for j in code.vectors(tile.width, tile.lanes):
            values = [products[point * tile.width + j] for point in range(self.points)]
            values = along_axes(code, transforms, type(transforms[0]).of_products, values)
            for corner, value in enumerate(values):
                result = value if value.is_float else undo_scales(value, transforms)
                code.store(self.results[corner * tile.width + j], result)

    def _finish(self, run: Block, i: Size, panel: Size, results: Pointer) -> None:
        code, kernel, width = self.code, self.kernel, self.tile.width
        first, count = panel_columns(self.tile, kernel.filter.extent, panel)
        with (
            code.loop(self.corners) as corner,
            code.when(self.is_stored[i * self.corners + corner] > 0),
        ):
            at = {kernel.group: run.batch, kernel.tile: run.first + i, kernel.corner: corner}
            for j in code.vectors(count, code.width_for(kernel.value, width)):
                finish(code, kernel, at | {kernel.filter: first + j}, results[corner * width + j])
