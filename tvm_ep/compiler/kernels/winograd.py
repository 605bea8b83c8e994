"""Convolution with fewer multiplies: tiles are transformed, multiplied pointwise, and turned back.

A tile mixes its pixels, so a NaN or an infinity would spread through it. Results that are not
finite are therefore computed again, directly.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, Pointer, guarded, hole, inside, reduce
from tvm_ep.compiler.ir.graph import Tensor, current, weight
from tvm_ep.compiler.ir.kernel import Kernel, Row, describe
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
from tvm_ep.compiler.kernels.microkernel import Span, Tile, point_at_rows
from tvm_ep.compiler.kernels.pieces import Pixels, finish, panel_columns, shared_blocks
from tvm_ep.compiler.kernels.toom_cook import SIZES, Transform
from tvm_ep.compiler.target import Target
from tvm_ep.runtime.recipe import Recipe

if TYPE_CHECKING:
    from tvm_ep.compiler.codegen.code import Code

_TILE_BLOCK = 24
_FEWEST_CHANNELS = 16
_MOST_PRODUCTS = 36  # in a tile; more would round too much
# In multiply-adds.
_COST_OF_A_TRANSFORM = 16  # for each point and channel
_COST_OF_A_WEIGHT = 12  # of fetching it, while the multiply-adds go on
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class Winograd(Kernel):
    tile: Axis
    corner: Axis  # an output's place in its tile
    point: Axis  # an input's
    channel: Axis
    filter: Axis
    transforms: tuple[Transform, ...]
    pixel: Row
    present: Expr
    wanted: Expr
    weights: Row  # [point and channel, filter], transformed; then its panels
    direct: Expr
    label: str
    register_tile: Tile | None = None
    tile_block: int = 0

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.tile, self.corner, self.filter

    @property
    def _points(self) -> int:
        return math.prod(each.size for each in self.transforms)

    @property
    def work(self) -> Size:
        return product(a.extent for a in (self.tile, self.point, self.channel, self.filter))

    @property
    def flops(self) -> Size:
        return 2 * self.work

    @property
    def workload(self) -> str:
        return self.label

    def scheduled(self, target: Target, knobs: Mapping[str, int]) -> Winograd:
        tile = Tile.choose(target, "float32", self.filter.extent, knobs.get("vectors"))
        return dataclasses.replace(
            self,
            weights=Row(tile.pack(self.weights.element.args[0])[0, 0, 0]),
            register_tile=tile,
            tile_block=knobs.get("tile_block", _TILE_BLOCK),
        )

    def emit(self, code: Code) -> None:
        tile, block, points = self.register_tile, self.tile_block, self._points
        assert tile is not None
        channels, filters = self.channel.extent, self.filter.extent
        pitch = round_up(channels, 2 * code.lanes) + code.lanes  # so that rows share no cache set
        plane = block * pitch + code.lanes
        inputs = code.scratch("float32", points * plane)
        products = code.scratch("float32", block * points * tile.width)
        results = code.scratch("float32", self.corner.extent * tile.width)
        table = code.scratch("int64", block)
        point_at_rows(code, table, inputs, pitch, block)
        pixels = Pixels.declare(code, self.pixel, self.present, self.point)
        weights = self.weights.element.args[0].address
        with (
            code.flushing_denormals(),
            shared_blocks(code, tile, 1, self.tile.extent, block, filters) as run,
        ):
            with code.loop(run.rows) as i:
                pixels.point(code, {self.tile: run.first + i})
                for channel in code.vectors(channels):
                    values = [pixels.row(code, point)[channel] for point in range(points)]
                    for number, value in enumerate(self._along_axes(code, values, inputs=True)):
                        code.store(inputs[number * plane + i * pitch + channel], value)
            with code.loop(run.panels, run.first_panel) as panel:
                with code.loop(points) as point:
                    size = channels * tile.step_bytes
                    start = weights + (panel * points + point) * size
                    following = inputs + (point + 1) % points * plane
                    next_inputs = Span(following.address, run.rows * pitch * 4)
                    tile.multiply(
                        code,
                        table,
                        run.rows,
                        channels,
                        start,
                        products + point * tile.width,
                        sums_stride=points * tile.width,
                        skip_bytes=point * plane * 4,
                        coming=(*Span(start + size, size).halves(), next_inputs),
                    )
                with code.loop(run.rows) as i:
                    self._turn_back(code, tile, products + i * points * tile.width, results)
                    self._finish(code, tile, results, run.first + i, panel)

    def _along_axes(self, code: Code, values: Sequence[Expr], inputs: bool) -> list[Expr]:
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

    def _turn_back(self, code: Code, tile: Tile, products: Pointer, results: Pointer) -> None:
        for j in code.vectors(tile.width):
            values = [products[point * tile.width + j] for point in range(self._points)]
            for corner, value in enumerate(self._along_axes(code, values, inputs=False)):
                code.store(results[corner * tile.width + j], value)

    def _finish(self, code: Code, tile: Tile, results: Pointer, number: Size, panel: Size) -> None:
        first, count = panel_columns(tile, self.filter.extent, panel)
        with code.loop(self.corner.extent) as corner:
            at = {self.tile: number, self.corner: corner}
            with code.when(substitute(self.wanted, at)):
                for j in code.vectors(count, code.width_for(self.value, count)):
                    here, fast = at | {self.filter: first + j}, results[corner * tile.width + j]
                    result = code.variable(fast)
                    with code.when(code.across("max", ~(abs(result) < math.inf))):
                        code.assign(result, substitute(self.direct, here))
                    finish(code, self, here, result)


def workload_of(w: Tensor, windows: Sequence[Window]) -> str:
    """The key of a convolution that can be transformed, or ""."""
    if w.recipe is None or w.dtype != "float32" or min(w.recipe.shape[:2]) < _FEWEST_CHANNELS:
        return ""
    if any(each.stride > 1 for each in windows) or not _transforms(windows, 2):
        return ""
    geometry: dict[str, Size] = {f"taps{axis}": each.taps for axis, each in enumerate(windows)}
    geometry |= {f"size{axis}": each.outputs for axis, each in enumerate(windows)}
    return describe("winograd", w.dtype, n=w.shape[0], k=w.shape[1], **geometry)


def _transforms(windows: Sequence[Window], outputs: int) -> tuple[Transform, ...]:
    """For tiles of that many outputs along each axis. None if there are no such."""
    each = tuple(Transform(outputs if w.taps > 1 else 1, w.taps) for w in windows)
    fits = (
        all(t.size in SIZES for t in each) and 1 < math.prod(t.size for t in each) <= _MOST_PRODUCTS
    )
    return each if fits else ()


def best_transforms(
    w: Tensor, windows: Sequence[Window], outputs: int | None
) -> tuple[Transform, ...]:
    """Those that the knob asks for, or else the cheapest. None where direct is best."""
    assert w.recipe is not None
    filters, channels = -(-w.recipe.shape[0] // 8) * 8, w.recipe.shape[1]
    # Networks halve an image as they double its channels.
    guess = 128 if len(windows) == 1 else min(max(3584 // channels, 7), 56)
    extents = [each.outputs if isinstance(each.outputs, int) else guess for each in windows]

    def cost(transforms: Sequence[Transform]) -> float:
        if not transforms:
            weights = math.prod(each.taps for each in windows) * filters * channels
            return _WORTHWHILE * weights * max(math.prod(extents), _COST_OF_A_WEIGHT)
        tiles = math.prod(-(-n // t.outputs) for n, t in zip(extents, transforms, strict=True))
        each = filters * channels * max(tiles, _COST_OF_A_WEIGHT)
        each += tiles * (filters + channels) * _COST_OF_A_TRANSFORM
        return math.prod(t.size for t in transforms) * each

    if outputs is not None:
        return _transforms(windows, outputs) if outputs > 1 else ()
    return min([(), _transforms(windows, 2), _transforms(windows, 4)], key=cost)


def convolve(
    x: Tensor, w: Tensor, windows: Sequence[Window], transforms: Sequence[Transform], label: str
) -> Tensor:
    """A dilated convolution is several interleaved plain ones, so its tiles are spread out."""
    filters, channels, *kernel = w.shape
    pairs = list(zip(windows, transforms, strict=True))
    grid = [n for v, t in pairs for n in (ceildiv(v.outputs, t.outputs * v.dilation), v.dilation)]
    inner, outer = [t.outputs for t in transforms], [t.size for t in transforms]
    extents = x.shape[0] * product(grid), product(inner), product(outer), channels, filters
    tile, corner, point, channel, filter_ = map(Axis, extents)
    image, *place = unravel(tile, (x.shape[0], *grid))
    blocks = zip(pairs, place[::2], place[1::2], strict=True)
    origins = [block * t.outputs * v.dilation + phase for (v, t), block, phase in blocks]
    steps = zip(origins, unravel(corner, inner), windows, strict=True)
    outputs = [origin + step * each.dilation for origin, step, each in steps]
    at = sources(windows, origins, unravel(point, outer))
    by_tap = in_row_major(transpose(w, (*range(2, w.rank), 1, 0)))

    def term(tap: Size, c: Size) -> Expr:
        taps = unravel(tap, kernel)
        source = sources(windows, outputs, taps)
        pixel = guarded(inside(source, x.shape[2:]), x[(image, c, *source)], 0)
        return pixel * by_tap[(*taps, c, filter_)]

    y = Tensor((x.shape[0], filters, *(each.outputs for each in windows)), x.dtype)
    current().add(
        Winograd(
            store=y[(image, filter_, *outputs)],
            value=hole(y.dtype),
            tile=tile,
            corner=corner,
            point=point,
            channel=channel,
            filter=filter_,
            transforms=tuple(transforms),
            pixel=Row(x[(image, channel, *at)], channel),
            present=inside(at, x.shape[2:]),
            wanted=inside(outputs, y.shape[2:]),
            weights=Row(_transformed(by_tap, transforms)[0, 0]),
            direct=reduce("add", (product(kernel), channels), term),
            label=label,
        )
    )
    return y


def _transformed(by_tap: Tensor, transforms: Sequence[Transform]) -> Tensor:
    """[tap..., channel, filter] as [point and channel, filter]."""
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
    return reshape(by_tap, (product(by_tap.shape[:-1]), by_tap.shape[-1]))
