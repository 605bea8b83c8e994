"""Convolution with fewer multiplies: tiles are transformed, multiplied pointwise, and turned back.

A tile mixes its pixels, so a NaN or an infinity would spread through it. A tile whose results are
not finite is therefore computed again, directly.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu import precision
from tvm_ep.compiler.cpu.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.matmul import current_target
from tvm_ep.compiler.cpu.microkernel import Span, Tile, point_at_rows
from tvm_ep.compiler.cpu.packing import as_lines
from tvm_ep.compiler.cpu.pieces import Pixels, finish, panel_columns, shared_blocks
from tvm_ep.compiler.cpu.rounding import round_row
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.cpu.toom_cook import SIZES, Transform
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import (
    Expr,
    Pointer,
    accumulator,
    address_of,
    const,
    guarded,
    inside,
    reduce,
)
from tvm_ep.compiler.ir.graph import Tensor, current, weight
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    ceildiv,
    product,
    round_up,
    unravel,
)
from tvm_ep.compiler.ir.tensors import in_row_major, move_axis, reshape, transpose
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.windows import Window, sources
from tvm_ep.runtime.recipe import Recipe

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_TILE_BLOCK = 24
_FEWEST_CHANNELS = 16
_MOST_PRODUCTS = 36  # in a tile; more would round too much
# In multiply-adds.
_COST_OF_A_TRANSFORM = 16  # for each point and channel
_COST_OF_A_WEIGHT = 12  # of fetching it, while the multiply-adds go on
_WORTHWHILE = 0.9
_LONGEST_BLOCK = 64  # of 16-bit integers
_MOST_GROWTH = 2.5  # of a large weight's memory, by being transformed
_LARGE_WEIGHT = 1 << 18  # elements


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
    direct: Expr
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
        products = code.scratch("float32", block * points * tile.width)
        results = code.scratch("float32", self.corner.extent * tile.width)
        table = code.scratch("int64", block)
        point_at_rows(code, table, inputs, pitch, block)
        pixels = Pixels.declare(code, self.pixel, self.inside_input, self.point)
        blocks = shared_blocks(code, tile, self.group.extent, self.tile.extent, block, filters)
        size = steps * tile.step_bytes
        end = substitute(address_of(self.weights.element), {self.group: self.group.extent - 1})
        end += ceildiv(filters, tile.width) * points * size
        with code.flushing_denormals(), blocks as run:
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
                    with code.when(self._turn_back(code, tile, own, results)):
                        for at, place in corners(code.lanes):
                            code.store(results[place], substitute(self.direct, at))
                    for at, place in corners(code.width_for(self.value, tile.width)):
                        finish(code, self, at, results[place])

    def _transform(self, code: CodeWriter, pixels: Pixels, rows: Pointer, plane: Size) -> None:
        """One tile's inputs, as a row in each point's plane."""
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

    def _turn_back(self, code: CodeWriter, tile: Tile, products: Pointer, results: Pointer) -> Expr:
        """Returns whether some result may not be finite."""
        lane = code.lane(tile.lanes, tile.lanes)
        total = code.variable(const(0, results.dtype), lane)
        for j in code.masked_vectors(tile.width, lane):
            values = [products[point * tile.width + j] for point in range(self._points)]
            outputs = self._along_axes(code, values, inputs=False)
            for corner, value in enumerate(outputs):
                code.store(results[corner * tile.width + j], value)
            code.assign(total, total + sum(outputs[1:], outputs[0]))
        return ~(abs(code.across("add", total)) < math.inf)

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


def _group_size(w: Tensor, groups: int) -> tuple[int, int]:
    """Its filters and channels."""
    return w.static_shape[0] // groups, w.static_shape[1]


def workload_of(w: Tensor, windows: Sequence[Window], groups: int) -> str:
    """The key of a convolution that can be transformed, or ""."""
    if not w.recipe or w.dtype != "float32" or min(_group_size(w, groups)) < _FEWEST_CHANNELS:
        return ""
    if any(each.stride > 1 for each in windows) or not _transforms(windows, 2):
        return ""
    geometry: dict[str, Size] = {f"taps{axis}": each.taps for axis, each in enumerate(windows)}
    geometry |= {f"size{axis}": each.outputs for axis, each in enumerate(windows)}
    return describe("winograd", w.dtype, groups=groups, n=w.shape[0], k=w.shape[1], **geometry)


def _transforms(windows: Sequence[Window], outputs: int) -> tuple[Transform, ...]:
    """For tiles of that many outputs along each axis. None if there are no such."""
    each = tuple(Transform(outputs if w.taps > 1 else 1, w.taps) for w in windows)
    fits = (
        all(t.size in SIZES for t in each) and 1 < math.prod(t.size for t in each) <= _MOST_PRODUCTS
    )
    return each if fits else ()


def possible_outputs(windows: Sequence[Window]) -> list[int]:
    """Along each axis of a tile. 1 is the direct convolution."""
    return [1, *(outputs for outputs in (2, 4) if _transforms(windows, outputs))]


def _arithmetic(
    w: Tensor, groups: int, transforms: Sequence[Transform], knobs: Knobs
) -> Arithmetic:
    """Transforms magnify rounding, so they take integers in short blocks, and never bfloat16."""
    target, (filters, channels) = current_target(), _group_size(w, groups)
    found = {"float32": Arithmetic.plain("float32")}
    if "int16" in precision.candidates(target, w, channels):
        found["int16"] = precision.in_halves(target, channels, _LONGEST_BLOCK)
    return precision.choose(target, found, channels, filters, knobs)


def count_tiles(
    sides: Sequence[int], windows: Sequence[Window], transforms: Sequence[Transform]
) -> int:
    each = zip(sides, windows, transforms, strict=True)
    return math.prod(-(-side // (t.outputs * w.dilation)) * w.dilation for side, w, t in each)


def best_transforms(
    w: Tensor, windows: Sequence[Window], groups: int, outputs: int | None
) -> tuple[Transform, ...]:
    """Those that the knob asks for, or else the cheapest. None where direct is best."""
    filters, channels = _group_size(w, groups)
    filters = -(-filters // 8) * 8
    # Networks halve an image as they double its channels.
    guess = 128 if len(windows) == 1 else min(max(3584 // (groups * channels), 7), 56)
    extents = [each.outputs if isinstance(each.outputs, int) else guess for each in windows]

    def cost(transforms: Sequence[Transform]) -> float:
        if not transforms:
            weights = math.prod(each.taps for each in windows) * filters * channels
            return _WORTHWHILE * weights * max(math.prod(extents), _COST_OF_A_WEIGHT)
        growth = math.prod(t.size / t.taps for t in transforms)
        if growth > _MOST_GROWTH and math.prod(w.static_shape) > _LARGE_WEIGHT:
            return math.inf
        tiles = count_tiles(extents, windows, transforms)
        each = filters * channels * max(tiles, _COST_OF_A_WEIGHT)
        each += tiles * (filters + channels) * _COST_OF_A_TRANSFORM
        return math.prod(t.size for t in transforms) * each

    if outputs is not None:
        return _transforms(windows, outputs) if outputs > 1 else ()
    return min([(), _transforms(windows, 2), _transforms(windows, 4)], key=cost)


def convolve(
    x: Tensor,
    w: Tensor,
    windows: Sequence[Window],
    groups: int,
    transforms: Sequence[Transform],
    label: str,
) -> Tensor:
    """A dilated convolution is several interleaved plain ones, so its tiles are spread out."""
    (filters, channels), kernel = _group_size(w, groups), w.shape[2:]
    pairs = list(zip(windows, transforms, strict=True))
    grid = [n for v, t in pairs for n in (ceildiv(v.outputs, t.outputs * v.dilation), v.dilation)]
    inner, outer = [t.outputs for t in transforms], [t.size for t in transforms]
    extents = x.shape[0] * product(grid), product(inner), product(outer), channels, filters
    tile, corner, point, channel, filter_ = map(Axis, extents)
    group = Axis(groups)
    own_filter = group * filters + filter_
    image, *place = unravel(tile, (x.shape[0], *grid))
    blocks = zip(pairs, place[::2], place[1::2], strict=True)
    origins = [block * t.outputs * v.dilation + phase for (v, t), block, phase in blocks]
    steps = zip(origins, unravel(corner, inner), windows, strict=True)
    outputs = [origin + step * each.dilation for origin, step, each in steps]
    at = sources(windows, origins, unravel(point, outer))
    by_tap = in_row_major(transpose(w, (*range(2, w.rank), 1, 0)))

    assert by_tap.recipe is not None
    rarely_read = Recipe("rarely_read", by_tap.static_shape, by_tap.dtype, (by_tap.recipe,))
    spare = in_row_major(weight(rarely_read))

    def term(tap: Size, c: Size) -> Expr:
        taps = unravel(tap, kernel)
        source = sources(windows, outputs, taps)
        pixel = guarded(inside(source, x.shape[2:]), x[(image, group * channels + c, *source)], 0)
        return pixel * spare[(*taps, c, own_filter)]

    y = Tensor((x.shape[0], w.shape[0], *(each.outputs for each in windows)), x.dtype)
    current().add(
        Winograd(
            store=y[(image, own_filter, *outputs)],
            value=accumulator(y.dtype),
            group=group,
            tile=tile,
            corner=corner,
            point=point,
            channel=channel,
            filter=filter_,
            transforms=tuple(transforms),
            pixel=Row(x[(image, group * channels + channel, *at)], channel),
            inside_input=inside(at, x.shape[2:]),
            is_stored=inside(outputs, y.shape[2:]),
            weights=Row(_transformed(by_tap, transforms, groups)[group, 0, 0]),
            direct=reduce("add", (product(kernel), channels), term),
            label=label,
            arithmetic=_arithmetic(w, groups, transforms, Knobs(label)),
        )
    )
    return y


def _transformed(by_tap: Tensor, transforms: Sequence[Transform], groups: int) -> Tensor:
    """[tap..., channel, filter] as [group, point and channel, filter]."""
    for each in transforms:
        assert by_tap.recipe is not None
        if each.size > 1:
            shape, matrix = (
                (each.size, *by_tap.recipe.shape[1:]),
                each.of_weights().ravel().tolist(),
            )
            by_tap = weight(
                Recipe("transform", shape, by_tap.dtype, (by_tap.recipe,), tuple(matrix))
            )
        by_tap = move_axis(by_tap, 0, len(transforms) - 1)
    *depth, filters = by_tap.shape
    return move_axis(reshape(by_tap, (product(depth), groups, filters // groups)), 1, 0)
