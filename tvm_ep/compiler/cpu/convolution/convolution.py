"""Convolutions, each as the kernel that suits it. All of them work with the channels last."""

from collections.abc import Sequence

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.convolution import depthwise, winograd
from tvm_ep.compiler.cpu.convolution.padding import WORTH_SKIPPING, share_inside
from tvm_ep.compiler.cpu.matmul.matmul import add_product
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    Value,
    accumulator,
    guarded,
    inside,
    lift,
    reduce,
)
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, product, unravel
from tvm_ep.compiler.ir.tensors import (
    compute,
    in_row_major,
    move_axis,
    replaced,
    reshape,
    transpose,
    window,
)
from tvm_ep.compiler.ir.windows import Window, sources

SHORT_RUN = 16  # channels: with fewer, a tap is not worth a pointer of its own


def convolve(
    x: Tensor,
    w: Tensor,
    windows: Sequence[Window],
    groups: int,
    padding: Value = 0,
    largest_tile: int = 4,
) -> Tensor:
    """x is [batch, channel, ...] and w is [filter, channel of the group, ...], as in ONNX.

    `largest_tile` limits the outputs of a tile of Winograd's, and so the memory of its weights.
    """
    knobs = Knobs.of(workload_of(x, w, windows, groups))
    if _is_depthwise(w, groups):
        if windows[-1].taps > depthwise.MOST_TAPS:
            return _by_channel(x, w, windows, groups, padding)
        return depthwise.convolve(_repeat_channels(x, w.shape[0] // groups), w, windows, padding)
    if winograd.workload_of(w, windows, groups):
        outputs = knobs.get("outputs", winograd.possible_outputs(w, windows))
        if transforms := winograd.best_transforms(w, windows, groups, outputs, largest_tile):
            return winograd.convolve(x, w, windows, groups, transforms, knobs, padding)
    if _has_short_runs(w, windows, groups):
        return convolve_directly(*_join_last_taps(x, w, windows, padding), groups, knobs, padding)
    return convolve_directly(x, w, windows, groups, knobs, padding)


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
    last, is_short = windows[-1], bounds(w.shape[1])[1] < SHORT_RUN
    return is_short and groups == 1 and last.taps > 1 and last.dilation == 1


def convolve_directly(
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
    skips = share_inside(windows) < WORTH_SKIPPING
    axes = group, row, column, tap, depth
    operands = left, right, inside_input, TRUE, lift(padding)
    return add_product(Product(store, accumulator(y.dtype), *axes, *operands), knobs, skips)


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
