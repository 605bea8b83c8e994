"""What a float32 convolution costs with its channels last, and in planes, in multiply-adds."""

import itertools
import math
from collections.abc import Sequence

from tvm_ep.compiler.cpu.convolution import planar, planar_phases, transposed, winograd
from tvm_ep.compiler.cpu.convolution.padding import share_of_work
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.products import Convolution, TransposedConvolution
from tvm_ep.compiler.ir.sizes import Size, typical
from tvm_ep.compiler.ir.windows import Window

AnyConvolution = Convolution | TransposedConvolution

_TRANSPOSING = 14  # an element
_TRANSPOSING_BESIDE_WIDE_VECTORS = 22  # which multiply faster than memory follows
_STAGING = 3  # an element
_STAGING_A_LINE = 80
_STARTING_A_FREE_BLOCK = 6000  # whose sizes are worked out in the run, as are its lines' masks
_POINTING = 50  # at one tap of one pixel
_FINISHING_A_PIXEL, _FINISHING_A_LINE = 100, 60
_PACKING = 60  # a weight that is not constant
_TRANSFORMING = 16  # a point of a channel
_INTERLEAVING = 10  # an output's phases
_IN_A_NARROW_FORMAT = 0.6  # of the time in float32, with `matmul_precision`
_MOST_TAPS = 512
_LONGEST_LIKELY_SIDE = 128
_SIDE_BY_CHANNELS = 7168


def _guess(size: Size, side: int) -> int:
    """What a size comes to, if the partition's inputs have that side."""
    return max(typical(size, side), 1)


def likely_side() -> int:
    """A guess at the side of the partition's inputs. Networks halve it as they double channels."""
    images = (x for x in current().inputs if x.rank > 3 and not x.is_static)
    channels = max((x.shape[1] for x in images if isinstance(x.shape[1], int)), default=1)
    return min(_SIDE_BY_CHANNELS // max(channels, 1), _LONGEST_LIKELY_SIDE)


def _batch(tensor: Tensor) -> int:
    return tensor.shape[0] if isinstance(tensor.shape[0], int) else 1


def transposing(tensor: Tensor, target: Target, side: int) -> float:
    """The cost of turning an image from one order into the other."""
    if tensor.rank < 3:
        return 0
    channels, *sides = (_guess(size, side) for size in tensor.shape[1:])
    pixels = math.prod(sides)
    is_wide = target.vector_bytes == 64 and not target.splits_vectors
    each = _TRANSPOSING_BESIDE_WIDE_VECTORS if is_wide else _TRANSPOSING
    return each * _batch(tensor) * max(channels, 4) * pixels * (min(channels, pixels) > 1)


def can_be_planar(conv: AnyConvolution) -> bool:
    x, w = conv.image, conv.weights
    if x.dtype != "float32" or w.dtype != "float32":
        return False
    if not w.is_static or w.size == 0 or math.prod(w.static_shape[2:]) > _MOST_TAPS:
        return False
    if conv.groups == 1 and current().stored_as(w) != w.dtype:
        return False
    return isinstance(conv, Convolution) or planar_phases.can_convolve(conv.windows)


def _group_size(conv: AnyConvolution) -> tuple[int, int]:
    """The filters and the channels of one group."""
    first, second = conv.weights.static_shape[:2]
    pair = first // conv.groups, second
    return pair if isinstance(conv, Convolution) else pair[::-1]


def in_planes(conv: AnyConvolution, target: Target, side: int) -> float:
    filters, _ = _group_size(conv)
    sides = [_guess(each.outputs, side) for each in conv.windows]
    if isinstance(conv, Convolution):
        return _planar(conv, conv.windows, sides, filters, target)
    blocks = [-(-n // each.stride) for n, each in zip(sides, conv.windows, strict=True)]
    total = _INTERLEAVING * _batch(conv.image) * conv.groups * filters * math.prod(sides)
    return total + sum(
        _planar(
            conv,
            [p.window for p in some],
            blocks,
            filters * math.prod(p.count for p in some),
            target,
        )
        for some in itertools.product(*map(planar_phases.Phases.of, conv.windows))
    )


def _planar(
    conv: AnyConvolution, windows: Sequence[Window], sides: list[int], filters: int, target: Target
) -> float:
    channels, taps = _group_size(conv)[1], math.prod(each.taps for each in windows)
    if planar.is_pointwise(conv.image, windows):
        sides = [math.prod(sides)]
    lanes, splits = target.lanes(), [planar.Taps.of(each) for each in windows]
    lines, pitch = math.prod(sides[:-1]), sides[-1] + splits[-1].halo
    pixels = math.ceil(lines * pitch / lanes) * lanes
    height, vectors = planar.register_tile(target, filters)
    vectors = max(min(vectors, pixels // lanes), 1)
    # A load that straddles two lines of the cache takes two turns.
    loads = vectors * (2 if windows[-1].taps > 1 else 1) + height / 2
    turns = max(1.1, (loads + 1) / (height * vectors))
    if len(sides) > 1 and planar.shares_lines(filters, windows[-2]):
        pixels, turns = lines * math.ceil(sides[-1] / lanes) * lanes, 1.3
    products = filters * channels * taps * pixels * turns
    staged_lines = channels * lines * math.prod(len(each.starts) for each in splits)
    staging = staged_lines * (pitch * _STAGING + _STAGING_A_LINE)
    finishing = filters * lines * _FINISHING_A_LINE
    starting = 0.0
    if not all(isinstance(each.outputs, int) for each in windows):
        starting = _STARTING_A_FREE_BLOCK + staged_lines * _STAGING_A_LINE + finishing
    return _batch(conv.image) * conv.groups * (products + staging + finishing + starting)


def with_channels_last(conv: AnyConvolution, target: Target, side: int) -> float:
    (filters, channels), w = _group_size(conv), conv.weights
    sides = [_guess(each.outputs, side) for each in conv.windows]
    pixels, taps = _batch(conv.image) * math.prod(sides), math.prod(w.static_shape[2:])
    lanes = target.lanes() // (2 if target.splits_vectors else 1)
    packing = 0 if w.recipe else _PACKING * math.prod(w.static_shape)
    share = share_of_work(conv.windows) if isinstance(conv, Convolution) else 1
    if isinstance(conv, TransposedConvolution):
        taps = math.prod(-(-each.taps // each.stride) for each in conv.windows)
        by_phases, spread = transposed.costs_of(conv.image, w, conv.windows, conv.groups)
        if spread < by_phases:
            return _batch(conv.image) * conv.groups * math.ceil(filters / lanes) * lanes * spread
    elif channels == 1 and conv.groups > 1:
        width = math.ceil(conv.groups * filters / lanes) * lanes
        repeating = conv.groups * filters * _TRANSPOSING * (filters > 1)
        # Dilated taps share few of their loads.
        products = share * width * taps * 1.2 * math.sqrt(abs(conv.windows[-1].dilation))
        return pixels * (products + _POINTING * taps / 2 + repeating) + packing
    width = math.ceil(filters / lanes) * lanes
    # A tile of one vector has a load for every multiply-add.
    products = share * taps * channels * width * (1.3 if width <= target.lanes() else 1.05)
    if isinstance(conv, Convolution) and winograd.workload_of(w, conv.windows, conv.groups):
        transforms = winograd.best_transforms(w, conv.windows, conv.groups, None)
        if transforms:
            points = winograd.count_tiles(sides, conv.windows, transforms) / math.prod(sides)
            points *= math.prod(each.size for each in transforms)
            products = points * (1.1 * channels * width + _TRANSFORMING * (channels + width))
    if current().settings.matmul_precision != "highest" and channels >= 32:
        products *= _IN_A_NARROW_FORMAT
    return pixels * conv.groups * (products + taps * _POINTING + _FINISHING_A_PIXEL) + packing
