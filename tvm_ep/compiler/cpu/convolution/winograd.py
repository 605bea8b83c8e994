"""Which convolutions take Winograd's transforms, of what size, and their transformed weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.convolution.padding import share_of_work
from tvm_ep.compiler.cpu.convolution.toom_cook import Transform, WholeTransform, largest_exact_sum
from tvm_ep.compiler.cpu.convolution.winograd_check import bounds_of, tiles_of_a_check
from tvm_ep.compiler.cpu.convolution.winograd_kernels import (
    MIDDLE_BYTE,
    Fallback,
    TiledConvolution,
    Winograd,
)
from tvm_ep.compiler.cpu.formats import dots, precision
from tvm_ep.compiler.cpu.formats.format import Format, Integers, Plain
from tvm_ep.compiler.cpu.formats.int16_blocks import Int16Blocks
from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    Expr,
    Value,
    accumulator,
    inside,
    lift,
)
from tvm_ep.compiler.ir.graph import Tensor, current, weight
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    ceildiv,
    product,
    round_up,
    typical,
    unravel,
)
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    cast,
    filled,
    in_row_major,
    move_axis,
    precomputed,
    reshape,
    summed,
    transpose,
)
from tvm_ep.compiler.ir.windows import Window, sources
from tvm_ep.runtime.program.recipe import Recipe

_FEWEST_CHANNELS = 16
_TILE_BLOCK = 24
_FLOAT32 = Plain.of("float32")
_MOST_PRODUCTS = 36  # in a tile; more would round too much
# In multiply-adds.
_COST_OF_A_TRANSFORM = 16  # for each point and channel
_COST_OF_A_WEIGHT = 12  # of fetching it, while the multiply-adds go on
_WORTHWHILE = 0.9
_WORTHWHILE_FOR_BYTES = 0.7  # which the direct convolution multiplies four at a time
_LONGEST_BLOCK = 64  # of 16-bit integers
_MOST_GROWTH = 2.5  # of a large weight's memory, by being transformed
_LARGE_WEIGHT = 1 << 20  # bytes
_LIKELY_SAMPLES, _LIKELY_FRAMES = 2048, 128


def _group_size(w: Tensor, groups: int) -> tuple[int, int]:
    """Its filters and channels."""
    return w.static_shape[0] // groups, w.static_shape[1]


def workload_of(w: Tensor, windows: Sequence[Window], groups: int) -> str:
    """The key of a convolution that can be transformed, or ""."""
    if not w.recipe or not _gains(w.dtype) or min(_group_size(w, groups)) < _FEWEST_CHANNELS:
        return ""
    if any(each.stride > 1 for each in windows) or not transforms_for(w, windows, 2):
        return ""
    geometry: dict[str, Size] = {f"taps{axis}": each.taps for axis, each in enumerate(windows)}
    geometry |= {f"size{axis}": each.outputs for axis, each in enumerate(windows)}
    return describe("winograd", w.dtype, groups=groups, n=w.shape[0], k=w.shape[1], **geometry)


def _gains(dtype: str) -> bool:
    """Transformed bytes take 16 bits, which loses to an exact instruction for bytes."""
    has_byte_dot = any(
        d.group == 4 and d.result == "total" for d in dots.available(current_target())
    )
    return dtype == "float32" or (dtype == "int8" and not has_byte_dot)


def transforms_for(w: Tensor, windows: Sequence[Window], outputs: int) -> tuple[Transform, ...]:
    """For tiles of that many outputs along each axis. None if there are no such."""
    kind = WholeTransform if w.dtype == "int8" else Transform
    each = tuple(kind(outputs if window.taps > 1 else 1, window.taps) for window in windows)
    if not all(t.exists for t in each) or not 1 < math.prod(t.size for t in each) <= _MOST_PRODUCTS:
        return ()
    largest_sum = math.prod(w.static_shape[1:]) * MIDDLE_BYTE**2
    return each if kind is Transform or largest_sum <= largest_exact_sum(each) else ()


def possible_outputs(w: Tensor, windows: Sequence[Window]) -> list[int]:
    """Along each axis of a tile. 1 is the direct convolution."""
    return [1, *(outputs for outputs in (2, 4) if transforms_for(w, windows, outputs))]


def _format(w: Tensor, filters: Size, knobs: Knobs) -> Format:
    """Transforms magnify rounding, so they take integers in short blocks, and never bfloat16."""
    target, channels, int16 = current_target(), w.static_shape[1], DTYPES["int16"].values
    if w.dtype == "int8":
        return Integers(dots.for_integers(target, int16, int16), "int16")
    found: dict[str, Format] = {"float32": _FLOAT32}
    if "int16" in precision.candidates(target, w, channels):
        found["int16"] = Int16Blocks.of(target, channels, _LONGEST_BLOCK)
    return precision.choose(target, found, channels, filters, knobs)


def count_tiles(
    sides: Sequence[int], windows: Sequence[Window], transforms: Sequence[Transform]
) -> int:
    each = zip(sides, windows, transforms, strict=True)
    return math.prod(-(-side // (t.outputs * w.dilation)) * w.dilation for side, w, t in each)


def cost_of(
    w: Tensor, windows: Sequence[Window], groups: int, transforms: Sequence[Transform]
) -> float:
    """The multiply-adds of one image, with those transforms or with none."""
    filters, channels = _group_size(w, groups)
    filters = -(-filters // 8) * 8
    if len(windows) == 1:  # after long strides, such as an STFT's, a signal may be a few frames
        guess = min(max(typical(windows[0].outputs, _LIKELY_SAMPLES), 1), _LIKELY_FRAMES)
    else:  # networks halve an image as they double its channels
        guess = min(max(3584 // (groups * channels), 7), 56)
    extents = [each.outputs if isinstance(each.outputs, int) else guess for each in windows]
    if not transforms:
        weights = math.prod(each.taps for each in windows) * filters * channels
        share = _WORTHWHILE_FOR_BYTES if w.dtype == "int8" else _WORTHWHILE
        pixels = math.prod(extents) * (share_of_work(windows) if w.dtype != "int8" else 1)
        return share * weights * max(pixels, _COST_OF_A_WEIGHT)
    growth = math.prod(t.size / t.taps for t in transforms) * (2 if w.dtype == "int8" else 1)
    size = math.prod(w.static_shape) * DTYPES[w.dtype].bits // 8
    if growth > _MOST_GROWTH and size > _LARGE_WEIGHT:
        return math.inf
    tiles = count_tiles(extents, windows, transforms)
    each = filters * channels * max(tiles, _COST_OF_A_WEIGHT)
    each += tiles * (filters + channels) * _COST_OF_A_TRANSFORM
    return math.prod(t.size for t in transforms) * each


def best_transforms(
    w: Tensor, windows: Sequence[Window], groups: int, outputs: int | None, largest_tile: int = 4
) -> tuple[Transform, ...]:
    """The transforms for the knob's `outputs`, or else the cheapest. Empty where direct is best."""
    if outputs is not None:
        return transforms_for(w, windows, outputs)
    allowed = (transforms_for(w, windows, each) for each in (1, 2, 4) if each <= largest_tile)
    return min(allowed, key=lambda transforms: cost_of(w, windows, groups, transforms))


def convolve(
    x: Tensor,
    w: Tensor,
    windows: Sequence[Window],
    groups: int,
    transforms: Sequence[Transform],
    knobs: Knobs,
    padding: Value,
) -> Tensor:
    """A dilated convolution is several interleaved plain ones, so its tiles are spread out."""
    (filters, channels), kernel = _group_size(w, groups), w.shape[2:]
    pairs = list(zip(windows, transforms, strict=True))
    grid = [n for v, t in pairs for n in (ceildiv(v.outputs, t.outputs * v.dilation), v.dilation)]
    inner, outer = [t.outputs for t in transforms], [t.size for t in transforms]
    # No check spans two images, so that neither's answer depends on the other.
    tiles = round_up(product(grid), tiles_of_a_check(transforms) if x.dtype == "float32" else 1)
    extents = x.shape[0] * tiles, product(inner), product(outer), channels, filters
    tile, corner, point, channel, filter_ = map(Axis, extents)
    group = Axis(groups)
    own_filter = group * filters + filter_
    image, number = unravel(tile, (x.shape[0], tiles))
    place = unravel(number, (tiles, *grid[1:]))  # a spare tile lies beyond the first axis
    blocks = zip(pairs, place[::2], place[1::2], strict=True)
    origins = [block * t.outputs * v.dilation + phase for (v, t), block, phase in blocks]
    places = zip(origins, unravel(corner, inner), windows, strict=True)
    outputs = [origin + offset * each.dilation for origin, offset, each in places]
    at = sources(windows, origins, unravel(point, outer))
    y = Tensor((x.shape[0], w.shape[0], *(v.outputs for v in windows)), DTYPES[x.dtype].accumulator)
    conv = TiledConvolution(
        y[(image, own_filter, *outputs)],
        accumulator(y.dtype),
        *(group, tile, corner, point, channel, filter_),
        pixel=Row(x[(image, group * channels + channel, *at)], channel),
        inside_input=inside(at, x.shape[2:]),
        is_stored=inside(outputs, y.shape[2:]),
        padding=lift(padding),
    )
    current().add(conv, _schedule(conv, w, tuple(transforms), knobs))
    if w.dtype != "int8":
        return y
    sums = reshape(summed(cast(w, "int32"), range(1, w.rank)), (w.shape[0], *[1] * len(kernel)))
    return arithmetic("add", y, precomputed(Expr.__mul__, sums, filled(MIDDLE_BYTE, "int32")))


def _schedule(
    conv: TiledConvolution, w: Tensor, transforms: tuple[Transform, ...], knobs: Knobs
) -> Winograd:
    groups, points, channels = (axis.extent for axis in (conv.group, conv.point, conv.channel))
    by_tap = in_row_major(transpose(w, (*range(2, w.rank), 1, 0)))
    format = _format(w, conv.filter.extent, knobs)
    tile = Tile.choose(current_target(), format, conv.filter.extent, knobs.get("vectors"))

    def panels(format: Format, matrices: Tensor, taps: Size = 1) -> Row:
        return Row(format.pack(matrices, tile.width, taps)[conv.group, 0, 0, 0])

    transformed = _transformed(cast(by_tap, "float32"), transforms, groups)
    matrices, by_point = format.balanced(transformed, (groups, points), channels)
    factors = Row(by_point[conv.group, conv.point, 0]) if by_point else None
    fallback = None
    if w.dtype == "float32":
        direct = reshape(by_tap, (product(w.shape[2:]), channels, w.shape[0]))
        bounds, ceiling = bounds_of(direct, transforms)
        of_check, of_taps = (panels(_FLOAT32, _by_group(x, groups)) for x in (bounds, direct))
        fallback = Fallback(of_check, of_taps, ceiling)
    block = knobs.get("tile_block") or _TILE_BLOCK
    return Winograd(transforms, tile, block, panels(format, matrices, points), factors, fallback)


def _transformed(by_tap: Tensor, transforms: Sequence[Transform], groups: Size) -> Tensor:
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
    return _by_group(by_tap, groups)


def _by_group(matrices: Tensor, groups: Size) -> Tensor:
    """[..., filter] as [group, all else, filter of the group]."""
    *depth, filters = matrices.shape
    return move_axis(reshape(matrices, (product(depth), groups, filters // groups)), 1, 0)
