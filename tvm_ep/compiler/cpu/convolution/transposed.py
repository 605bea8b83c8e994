"""Transposed convolutions with the channels last."""

import itertools
import math
import operator
from collections.abc import Sequence

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.convolution.convolution import SHORT_RUN, convolve_directly
from tvm_ep.compiler.cpu.convolution.padding import WORTH_SKIPPING
from tvm_ep.compiler.cpu.matmul.matmul import add_product
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    accumulator,
    below,
    guarded,
    inside,
    reduce,
)
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import Product, as_product
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, ceildiv, product, typical, unravel
from tvm_ep.compiler.ir.tensors import (
    compute,
    in_row_major,
    move_axis,
    pad_end,
    reshape,
    transpose,
    window,
)
from tvm_ep.compiler.ir.windows import Window

_COST_OF_A_TERM = 32  # of storing it and adding it up, in multiply-adds
_COST_OF_REORDERING = 60  # a weight that is an input
_MOST_SPREAD = 1 << 20  # terms of one image; more would not stay in the cache


def workload_of(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> str:
    """The key of its tuning record, which is that of the product of its phases."""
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
    return are_phases_alike and groups == 1 and bounds(w.shape[1])[1] < SHORT_RUN


def convolve(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """w is [channel, filter of the group, ...]. Each window leads from an input to outputs.

    The outputs that are a stride apart see the same taps. Each such phase is a plain convolution.
    """
    knobs = Knobs.of(workload_of(x, w, windows, groups))
    by_phases, spread = costs_of(x, w, windows, groups)
    asked = knobs.get("spread") if spread < math.inf else 0
    if spread < by_phases if asked is None else asked:
        return _spread(x, w, windows, groups, knobs)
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
    skips = math.prod(map(_share_inside, windows, x.shape[2:])) < WORTH_SKIPPING
    return add_product(Product(store, accumulator(y.dtype), *axes, *operands), knobs, skips)


def _share_inside(window: Window, size: Size) -> float:
    """The share of the phases' taps along one axis that are real, and meet an input."""
    (count,), (taps,) = _phases([window])
    done = typical(ceildiv(window.outputs, count)) * count * taps
    return min(typical(size) * window.taps / max(done, 1), 1)


def costs_of(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> tuple[float, float]:
    """The multiply-adds for a filter and an image: by phases, and spread if that can be done."""
    channels, taps = typical(w.shape[0] // groups), math.prod(each.taps for each in windows)
    outputs = typical(product(each.outputs for each in windows))
    skipping = math.prod(map(_share_inside, windows[:-1], x.shape[2:]))  # A tile runs along a line.
    by_phases = outputs * math.prod(_phases(windows)[1]) * skipping * channels
    packing = 0 if w.recipe else _COST_OF_REORDERING * channels * taps
    terms = product(x.shape[2:]) * taps
    if not isinstance(terms, int) or not 0 < typical(terms * groups * w.shape[1]) <= _MOST_SPREAD:
        return by_phases + packing, math.inf
    return by_phases + packing, terms * (channels + _COST_OF_A_TERM) + packing / 4


def _spread(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, knobs: Knobs) -> Tensor:
    """Multiplies each input by all the taps, and then sums the terms that land on each output.

    No product is by padding, and weights that are an input are read as they lie.
    """
    (batch, _, *sides), channels, filters = x.shape, w.shape[0] // groups, w.shape[1]
    kernel, pixels = [each.taps for each in windows], batch * product(sides)
    rows = move_axis(reshape(move_axis(x, 1, -1), (pixels, groups, channels)), 1, 0)
    ordered = move_axis(w, 1, -1) if w.recipe else w
    matrices = reshape(ordered, (groups, channels, filters * product(kernel)))
    flat = Tensor((groups, pixels, matrices.shape[-1]), x.dtype)
    add_product(as_product(rows, matrices, flat), knobs)
    terms = reshape(flat, (groups, batch, *sides, *ordered.shape[1:]))
    if not w.recipe:
        terms = in_row_major(move_axis(terms, x.rank, -1))
    phases, own_taps = _phases(windows)
    # The sum runs over the inputs or over the taps of the output's phase, whichever are fewer.
    turns = [min(typical(side), taps) for side, taps in zip(sides, own_taps, strict=True)]

    def element(image: Size, channel: Size, *outputs: Size) -> Expr:
        def term(*index: Size) -> Expr:
            inputs, taps, lands = [], [], TRUE
            for each, side, count, output, i, extent in zip(
                windows, sides, phases, outputs, index, turns, strict=True
            ):
                place = output + each.before
                if extent == side:
                    source, tap = i, (place - i * each.stride) // each.dilation
                else:
                    tap = i * count + place % count
                    source = (place - tap * each.dilation) // each.stride
                if each.dilation > 1:
                    lands &= below(place - source * each.stride - tap * each.dilation, 1)
                inputs.append(source)
                taps.append(tap)
            at = (channel // filters, image, *inputs, *taps, channel % filters)
            return guarded(lands & inside([*inputs, *taps], [*sides, *kernel]), terms[at], 0)

        return reduce("add", turns, term)

    shape = (batch, *(each.outputs for each in windows), groups * filters)
    by_pixel = compute(shape, lambda image, *at: element(image, at[-1], *at[:-1]))
    return move_axis(by_pixel, -1, 1)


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
    flat = convolve_directly(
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
    channels, filters = w.shape[0] // groups, w.shape[1]
    pairs = list(zip(kernel, phases, strict=True))
    padded = pad_end(w, (*w.shape[:2], *(taps * count for taps, count in pairs)))
    split = reshape(padded, (groups, channels, filters, *(size for pair in pairs for size in pair)))
    ordered = transpose(split, (0, *range(4, split.rank, 2), *range(3, split.rank, 2), 1, 2))
    return reshape(ordered, (groups * product(phases), product(kernel) * channels, filters))
