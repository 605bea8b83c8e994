"""Convolution with fewer multiplies: tiles are transformed, multiplied, and turned back."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.convolution.toom_cook import Transform, undo_scales
from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.formats.packing import as_lines
from tvm_ep.compiler.cpu.formats.rounding import round_row
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile, point_at_rows
from tvm_ep.compiler.cpu.matmul.pieces import Pixels, finish, panel_columns, shared_blocks
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import (
    FALSE,
    Expr,
    Pointer,
    address_of,
    const,
)
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    ceildiv,
    product,
    round_up,
)
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_TILE_BLOCK = 24

MIDDLE_BYTE = 128

_Corners = Callable[[int], Iterator[tuple[dict[Axis, Size], Size]]]


@dataclass(frozen=True)
class Winograd(TiledKernel):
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
    arithmetic: Arithmetic
    register_tile: Tile | None = None
    tile_block: int = 0

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.tile, self.corner, self.group, self.filter

    @property
    def _points(self) -> int:
        return math.prod(each.size for each in self.transforms)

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
        tile = Tile.choose(target, self.arithmetic, self.filter.extent, knobs.get("vectors"))
        lines = as_lines(self.weights.element.args[0], self.arithmetic, self._points)
        return dataclasses.replace(
            self,
            weights=Row(tile.pack(lines)[self.group, 0, 0, 0]),
            register_tile=tile,
            tile_block=knobs.get("tile_block") or _TILE_BLOCK,
        )

    def emit(self, code: CodeWriter) -> None:
        tile, block, points = self.register_tile, self.tile_block, self._points
        assert tile is not None
        channels, filters = self.channel.extent, self.filter.extent
        steps = self.arithmetic.steps(channels)
        words = steps * self.arithmetic.row_step_bytes // 4
        pitch = round_up(words, 2 * code.lanes) + code.lanes  # so that rows share no cache set
        plane = block * pitch + code.lanes
        inputs = code.scratch("float32", points * plane)
        products = code.scratch(tile.dtype, block * points * tile.width)
        results = code.scratch(tile.dtype, self.corner.extent * tile.width)
        table = code.scratch("int64", block)
        point_at_rows(code, table, inputs, pitch, block)
        pixels = Pixels.declare(code, self.pixel, self.inside_input, self.point, self.padding)
        blocks = shared_blocks(code, tile, self.group.extent, self.tile.extent, block, filters)
        size = steps * tile.step_bytes
        end = substitute(address_of(self.weights.element), {self.group: self.group.extent - 1})
        end += ceildiv(filters, tile.width) * points * size
        with code.flushing_denormals(tile.dtype != "int32"), blocks as run:
            weights = substitute(address_of(self.weights.element), {self.group: run.batch})
            with code.loop(run.rows) as i:
                pixels.point(code, {self.group: run.batch, self.tile: run.first + i})
                self._transform(code, pixels, inputs + i * pitch, plane)
            with code.loop(run.panels, run.first_panel) as panel:
                with code.loop(points) as point:
                    start = weights + (panel * points + point) * size
                    following = inputs + (point + 1) % points * plane
                    next_inputs = Span(following.address, run.rows * pitch * 4)
                    tile.multiply(
                        code,
                        table,
                        run.rows,
                        steps,
                        start,
                        products + point * tile.width,
                        sums_stride=points * tile.width,
                        skip_bytes=point * plane * 4,
                        prefetched=(*Span(start, size).following(end).halves(), next_inputs),
                    )
                with code.loop(run.rows) as i:
                    index = {self.group: run.batch, self.tile: run.first + i}
                    corners = functools.partial(self._corners, code, tile, index, panel)
                    own = products + i * points * tile.width
                    self._turn_back(code, tile, own, results, corners)
                    for at, place in corners(code.width_for(self.value, tile.width)):
                        finish(code, self, at, results[place])

    def _transform(self, code: CodeWriter, pixels: Pixels, rows: Pointer, plane: Size) -> None:
        """One tile's inputs, as a row in each point's plane."""
        raise NotImplementedError

    def _turn_back(
        self, code: CodeWriter, tile: Tile, products: Pointer, results: Pointer, corners: _Corners
    ) -> None:
        """One tile's products, as a panel's width of results for each of its corners."""
        raise NotImplementedError

    def _along_axes(self, code: CodeWriter, values: Sequence[Expr], inputs: bool) -> list[Expr]:
        grid = np.empty(len(values), object)
        grid[:] = code.variables(values)
        grid = grid.reshape([each.size for each in self.transforms])
        for each in self.transforms:  # each turn takes the first axis, and makes it the last
            transform = each.of_inputs if inputs else each.of_products
            lines = [
                code.variables(transform(list(line))) for line in grid.reshape(each.size, -1).T
            ]
            grid = np.array(lines, object).reshape(*grid.shape[1:], -1)
        return list(grid.flat)

    def _corners(
        self, code: CodeWriter, tile: Tile, index: dict[Axis, Size], panel: Size, width: int
    ) -> Iterator[tuple[dict[Axis, Size], Size]]:
        """Each vector of a tile's outputs: its index, and its place among the results."""
        first, count = panel_columns(tile, self.filter.extent, panel)
        with code.loop(self.corner.extent) as corner:
            at = index | {self.corner: corner}
            with code.when(substitute(self.is_stored, at)):
                for j in code.vectors(count, width):
                    yield at | {self.filter: first + j}, corner * tile.width + j


@dataclass(frozen=True)
class FloatWinograd(Winograd):
    """A tile mixes its pixels, so a NaN or an infinity would spread through it.

    A tile whose results are not finite is therefore computed again, directly.
    """

    direct: Expr = FALSE

    def _transform(self, code: CodeWriter, pixels: Pixels, rows: Pointer, plane: Size) -> None:
        channels, points, way = self.channel.extent, self._points, self.arithmetic
        floats, pitch = rows, plane
        if way.row_values:
            pitch = round_up(channels, code.lanes)
            floats = code.scratch("float32", points * pitch)
        for channel in code.vectors(channels):
            values = [pixels.row(code, point)[channel] for point in range(points)]
            for number, value in enumerate(self._along_axes(code, values, inputs=True)):
                code.store(floats[number * pitch + channel], value)
        if way.row_values:
            assert isinstance(channels, int)
            with code.loop(points) as point:
                source, row = floats + point * pitch, rows + point * plane
                round_row(code, way, source.address, channels, row.address)

    def _turn_back(
        self, code: CodeWriter, tile: Tile, products: Pointer, results: Pointer, corners: _Corners
    ) -> None:
        lane = code.lane(tile.lanes, tile.lanes)
        total = code.variable(const(0, results.dtype), lane)
        for j in code.masked_vectors(tile.width, lane):
            values = [products[point * tile.width + j] for point in range(self._points)]
            outputs = self._along_axes(code, values, inputs=False)
            for corner, value in enumerate(outputs):
                code.store(results[corner * tile.width + j], value)
            code.assign(total, total + sum(outputs[1:], outputs[0]))
        with code.when(~(abs(code.across("add", total)) < math.inf)):
            for at, place in corners(code.lanes):
                code.store(results[place], substitute(self.direct, at))


@dataclass(frozen=True)
class ByteWinograd(Winograd):
    """The exact sums of uint8, less `MIDDLE_BYTE`, by int8. Transformed, both fit 16 bits."""

    def _transform(self, code: CodeWriter, pixels: Pixels, rows: Pointer, plane: Size) -> None:
        halves = Pointer(rows.address, "int16")
        for channel in code.vectors(self.channel.extent, 2 * code.lanes):
            values = [pixels.row(code, point)[channel] for point in range(self._points)]
            centred = [value.astype("int16") - MIDDLE_BYTE for value in values]
            for number, value in enumerate(self._along_axes(code, centred, inputs=True)):
                code.store(halves[number * 2 * plane + channel], value)

    def _turn_back(
        self, code: CodeWriter, tile: Tile, products: Pointer, results: Pointer, corners: _Corners
    ) -> None:
        for j in code.vectors(tile.width, tile.lanes):
            values = [products[point * tile.width + j] for point in range(self._points)]
            for corner, value in enumerate(self._along_axes(code, values, inputs=False)):
                code.store(results[corner * tile.width + j], undo_scales(value, self.transforms))
