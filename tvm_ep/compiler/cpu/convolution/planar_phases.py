"""A transposed convolution as planar ones. Outputs a stride apart, a phase, see the same taps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ep.compiler.cpu.convolution import planar
from tvm_ep.compiler.ir.expr import Expr, below, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, product, ravel
from tvm_ep.compiler.ir.tensors import compute, crop, pad_end, reshape, transpose
from tvm_ep.compiler.ir.windows import Window


@dataclass(frozen=True)
class Phases:
    """Those along one axis that have equally many taps. Taps of zero would spread a NaN."""

    first: int
    count: int
    window: Window  # over the input

    @staticmethod
    def of(window: Window) -> list["Phases"]:
        taps, longer = divmod(window.taps, window.stride)
        skipped = window.before // window.stride
        blocks = (window.outputs - 1 + window.before) // window.stride + 1 - skipped
        kinds = (0, longer, taps + 1), (longer, window.stride - longer, taps)
        return [
            Phases(first, count, Window(own_taps, 1, -1, -skipped, 0, blocks))
            for first, count, own_taps in kinds
            if count
        ]


def can_convolve(windows: Sequence[Window]) -> bool:
    return all(each.dilation == 1 and each.taps >= each.stride for each in windows)


def convolve(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """w is [channel, filter of the group, ...]. Each window leads from an input to outputs."""
    by_axis = [Phases.of(each) for each in windows]
    parts = {
        chosen: planar.convolve(
            x, _filters(w, windows, groups, chosen), [each.window for each in chosen], groups
        )
        for chosen in itertools.product(*by_axis)
    }
    if all(each.stride == 1 for each in windows):
        return parts.popitem()[1]

    def element(image: Size, filter_: Size, *outputs: Size) -> Expr:
        places = [o + each.before % each.stride for o, each in zip(outputs, windows, strict=True)]
        phases = [place % each.stride for place, each in zip(places, windows, strict=True)]
        blocks = [place // each.stride for place, each in zip(places, windows, strict=True)]

        def among(*chosen: Phases) -> Expr:
            if (axis := len(chosen)) < len(windows):
                sides = [among(*chosen, each) for each in by_axis[axis]]
                is_first = below(phases[axis], by_axis[axis][0].count)
                return where(is_first, *sides) if len(sides) > 1 else sides[0]
            own = [
                phase if each.count == whole.stride else _nearest(phase, each)
                for phase, each, whole in zip(phases, chosen, windows, strict=True)
            ]
            counts = [each.count for each in chosen]
            return parts[chosen][(image, filter_ * product(counts) + ravel(own, counts), *blocks)]

        return among()

    return compute((x.shape[0], groups * w.shape[1], *(each.outputs for each in windows)), element)


def _nearest(phase: Size, phases: Phases) -> Size:
    """Its number among them. Another phase reads one of them too, and ignores it."""
    return minimum(maximum(phase - phases.first, 0), phases.count - 1)


def _filters(w: Tensor, windows: Sequence[Window], groups: int, chosen: Sequence[Phases]) -> Tensor:
    """As [filter and phase, channel of the group, tap...]."""
    pairs = [(ceildiv(each.taps, each.stride), each.stride) for each in windows]
    padded = pad_end(w, (*w.shape[:2], *map(product, pairs)))
    channels = w.shape[0] // groups
    split = reshape(padded, (groups, channels, w.shape[1], *itertools.chain(*pairs)))
    for axis, each in enumerate(chosen):
        split = crop(split, 3 + 2 * axis, 0, each.window.taps)
        split = crop(split, 4 + 2 * axis, each.first, each.count)
    ordered = transpose(split, (0, 2, *range(4, split.rank, 2), 1, *range(3, split.rank, 2)))
    filters = groups * w.shape[1] * product(each.count for each in chosen)
    return reshape(ordered, (filters, channels, *(each.window.taps for each in chosen)))
