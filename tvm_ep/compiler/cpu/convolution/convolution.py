"""Convolutions, each as the kernel that suits it. All of them work with the channels last."""

import itertools
import math
import operator
from collections.abc import Sequence

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.convolution import depthwise, winograd
from tvm_ep.compiler.cpu.matmul.matmul import add_product
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    Value,
    accumulator,
    below,
    guarded,
    inside,
    lift,
    reduce,
)
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, ceildiv, product, unravel
from tvm_ep.compiler.ir.tensors import (
    compute,
    in_row_major,
    move_axis,
    pad_end,
    replaced,
    reshape,
    transpose,
    window,
)
from tvm_ep.compiler.ir.windows import Window, sources

_SHORT_RUN = 16  # channels: with fewer, a tap is not worth a pointer of its own


def convolve(
    x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, padding: Value = 0
) -> Tensor:
    """x is [batch, channel, ...] and w is [filter, channel of the group, ...], as in ONNX."""
    knobs = Knobs.of(workload_of(x, w, windows, groups))
    if _is_depthwise(w, groups):
        if windows[-1].taps > depthwise.MOST_TAPS:
            return _by_channel(x, w, windows, groups, padding)
        return depthwise.convolve(_repeat_channels(x, w.shape[0] // groups), w, windows, padding)
    if winograd.workload_of(w, windows, groups):
        outputs = knobs.get("outputs", winograd.possible_outputs(w, windows))
        if transforms := winograd.best_transforms(w, windows, groups, outputs):
            return winograd.convolve(x, w, windows, groups, transforms, knobs, padding)
    if _has_short_runs(w, windows, groups):
        return _direct(*_join_last_taps(x, w, windows, padding), groups, knobs, padding)
    return _direct(x, w, windows, groups, knobs, padding)


def workload_of(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> str:
    """The key of its tuning record. It is that of its product, even if it runs in planes."""
    filters, channels, *kernel = w.shape
    pixels = x.shape[0] * product(each.outputs for each in windows)
    if _is_depthwise(w, groups):
        return describe("depthwise", x.dtype, m=pixels, n=filters, taps=product(kernel))
    if _has_short_runs(w, windows, groups):
        channels *= kernel.pop()
    extents = {"m": pixels, "n": filters // groups, "k": channels, "taps": product(kernel)}
    direct = describe("gemm", x.dtype, batch=groups, **extents)
    return winograd.workload_of(w, windows, groups) or direct


def _is_depthwise(w: Tensor, groups: int) -> bool:
    return w.shape[1] == 1 and groups > 1 and w.dtype != "int8"


def _has_short_runs(w: Tensor, windows: Sequence[Window], groups: int) -> bool:
    """Whether it has so few channels that the taps along a row are better read as one."""
    last, is_short = windows[-1], bounds(w.shape[1])[1] < _SHORT_RUN
    return is_short and groups == 1 and last.taps > 1 and last.dilation == 1


def _direct(
    x: Tensor,
    w: Tensor,
    windows: Sequence[Window],
    groups: int,
    knobs: Knobs,
    padding: Value = 0,
) -> Tensor:
    filters, channels, *kernel = w.shape
    places = (x.shape[0], *(each.outputs for each in windows))
    extents = groups, product(places), filters // groups, product(kernel), channels
    group, row, column, tap, depth = map(Axis, extents)
    image, *outputs = unravel(row, places)
    at = sources(windows, outputs, unravel(tap, kernel))
    by_group = reshape(w, (groups, column.extent, channels, tap.extent))
    matrices = reshape(
        transpose(by_group, (0, 3, 2, 1)), (groups, tap.extent * channels, column.extent)
    )
    y = Tensor((places[0], filters, *places[1:]), DTYPES[x.dtype].accumulator)
    store = y[(image, group * column.extent + column, *outputs)]
    left = Row(x[(image, group * channels + depth, *at)], depth)
    right = Row(matrices[group, tap * channels + depth, column])
    inside_input = is_inside_input(x, windows, at)
    axes = group, row, column, tap, depth
    operands = left, right, inside_input, TRUE, lift(padding)
    return add_product(Product(store, accumulator(y.dtype), *axes, *operands), knobs)


def is_inside_input(x: Tensor, windows: Sequence[Window], at: Sequence[Size]) -> Expr:
    """Whether a tap falls on the image. Along an axis that has no padding, it always does."""
    padded = [axis for axis, each in enumerate(windows) if each.before != 0 or each.after != 0]
    return inside([at[axis] for axis in padded], [x.shape[2 + axis] for axis in padded])


def _join_last_taps(
    x: Tensor, w: Tensor, windows: Sequence[Window], padding: Value
) -> tuple[Tensor, Tensor, list[Window]]:
    """In a padded image with the channels last, the taps along a row are one run of memory."""
    *others, last = windows
    pixels = move_axis(x, 1, -1)
    *outer, width, channels = pixels.shape
    wide = (*outer, width + last.before + last.after, channels)
    padded = in_row_major(window(pixels, [0] * len(outer) + [-last.before, 0], wide, padding))
    flat = reshape(padded, (*outer, wide[-2] * channels))
    runs = compute(
        (outer[0], last.taps * channels, *outer[1:], last.outputs),
        lambda n, k, *at: flat[(n, *at[:-1], at[-1] * last.stride * channels + k)],
    )
    joined = reshape(move_axis(w, -1, 1), (w.shape[0], runs.shape[1], *w.shape[2:-1], 1))
    return runs, joined, [*others, Window(1, 1, 1, 0, 0, last.outputs)]


def _repeat_channels(x: Tensor, count: Size) -> Tensor:
    if count == 1:
        return x
    shape = replaced(x.shape, 1, x.shape[1] * count)
    return compute(shape, lambda n, channel, *at: x[(n, channel // count, *at)])


def _by_channel(
    x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, padding: Value
) -> Tensor:
    filters, _, *kernel = w.shape
    by_tap = in_row_major(move_axis(reshape(w, (filters, *kernel)), 0, -1))

    def element(image: Size, channel: Size, *outputs: Size) -> Expr:
        def term(*taps: Size) -> Expr:
            at = sources(windows, outputs, taps)
            pixel = x[(image, channel // (filters // groups), *at)]
            return (
                guarded(is_inside_input(x, windows, at), pixel, padding).astype(w.dtype)
                * by_tap[(*taps, channel)]
            )

        return reduce("add", kernel, term)

    return compute((x.shape[0], filters, *(each.outputs for each in windows)), element)


def transposed_workload_of(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> str:
    """As `workload_of`, for a transposed convolution."""
    phases, kernel = _phases(windows)
    if _has_few_filters(w, windows, groups):
        blocks = [size + taps - 1 for size, taps in zip(x.shape[2:], kernel, strict=True)]
        batch, columns = 1, w.shape[1] * product(phases)
    else:
        blocks = [ceildiv(each.outputs, count) for each, count in zip(windows, phases, strict=True)]
        batch, columns = groups * math.prod(phases), w.shape[1]
    extents = {"m": x.shape[0] * product(blocks), "n": columns, "k": w.shape[0] // groups}
    return describe("gemm", x.dtype, batch=batch, **extents, taps=product(kernel))


def _phases(windows: Sequence[Window]) -> tuple[list[int], list[int]]:
    """The phases along each axis of a transposed convolution, and the most taps that one has."""
    phases = [each.stride if each.dilation == 1 else 1 for each in windows]
    return phases, [-(-each.taps // count) for each, count in zip(windows, phases, strict=True)]


def _has_few_filters(w: Tensor, windows: Sequence[Window], groups: int) -> bool:
    are_phases_alike = all(each.taps % each.stride == 0 and each.dilation == 1 for each in windows)
    return are_phases_alike and groups == 1 and bounds(w.shape[1])[1] < _SHORT_RUN


def convolve_transposed(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """w is [channel, filter of the group, ...]. Each window leads from an input to outputs.

    The outputs that are a stride apart see the same taps. Each such phase is a plain convolution.
    """
    knobs = Knobs.of(transposed_workload_of(x, w, windows, groups))
    if _has_few_filters(w, windows, groups):
        return _phases_as_filters(x, w, windows, knobs)
    channels, filters = w.shape[0] // groups, w.shape[1]
    phases, kernel = _phases(windows)
    places = (x.shape[0], *map(ceildiv, (each.outputs for each in windows), phases))
    extents = groups * product(phases), product(places), filters, product(kernel), channels
    batch, row, column, tap, depth = map(Axis, extents)
    group, *phase = unravel(batch, (groups, *phases))
    image, *blocks = unravel(row, places)
    outputs, at, inside_input, is_stored = [], [], TRUE, TRUE
    for each, count, own, block, own_tap in zip(
        windows, phases, phase, blocks, unravel(tap, kernel), strict=True
    ):
        outputs.append(block * count + (own - each.before) % count)
        distance = outputs[-1] + each.before - (own_tap * count + own) * each.dilation
        at.append(distance // each.stride)
        inside_input &= below(distance % each.stride, 1) if count < each.stride else TRUE
        inside_input &= below(own_tap * count + own, each.taps)
        is_stored &= below(outputs[-1], each.outputs) if each.outputs % count != 0 else TRUE
    matrices = _by_phase(w, groups, phases, kernel)
    y = Tensor((places[0], groups * filters, *(each.outputs for each in windows)), x.dtype)
    store = y[(image, group * filters + column, *outputs)]
    left = Row(x[(image, group * channels + depth, *at)], depth)
    right = Row(matrices[batch, tap * channels + depth, column])
    inside_input &= inside(at, x.shape[2:])
    axes = batch, row, column, tap, depth
    operands = left, right, inside_input, is_stored
    return add_product(Product(store, accumulator(y.dtype), *axes, *operands), knobs)


def _phases_as_filters(x: Tensor, w: Tensor, windows: Sequence[Window], knobs: Knobs) -> Tensor:
    """A few filters would leave most lanes idle, so one convolution gives all their phases."""
    rank, (channels, filters, *_) = x.rank - 2, w.shape
    phases, kernel = _phases(windows)
    split = reshape(w, (channels, filters, *itertools.chain(*zip(kernel, phases, strict=True))))
    ordered = transpose(split, (1, *range(3, split.rank, 2), 0, *range(2, split.rank, 2)))
    backwards = [
        Window(taps, 1, -1, 0, taps - 1, size + taps - 1)
        for taps, size in zip(kernel, x.shape[2:], strict=True)
    ]
    flat = _direct(
        x, reshape(ordered, (filters * product(phases), channels, *kernel)), backwards, 1, knobs
    )
    blocks = flat.shape[2:]
    order = (0, 1, *(n for axis in range(2, rank + 2) for n in (axis + rank, axis)))
    mixed = transpose(reshape(flat, (x.shape[0], filters, *phases, *blocks)), order)
    full = reshape(mixed, (x.shape[0], filters, *map(operator.mul, blocks, phases)))
    starts = (0, 0, *(each.before for each in windows))
    return window(full, starts, (*full.shape[:2], *(each.outputs for each in windows)))


def _by_phase(w: Tensor, groups: int, phases: Sequence[int], kernel: Sequence[Size]) -> Tensor:
    """As [group and phase, tap and channel, filter]."""
    channels, filters, pairs = (
        w.shape[0] // groups,
        w.shape[1],
        list(zip(kernel, phases, strict=True)),
    )
    padded = pad_end(w, (*w.shape[:2], *(taps * count for taps, count in pairs)))
    split = reshape(padded, (groups, channels, filters, *(size for pair in pairs for size in pair)))
    ordered = transpose(split, (0, *range(4, split.rank, 2), *range(3, split.rank, 2), 1, 2))
    return reshape(ordered, (groups * product(phases), product(kernel) * channels, filters))
