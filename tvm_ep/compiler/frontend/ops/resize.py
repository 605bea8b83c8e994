"""Resize and Upsample, mostly an axis at a time. Coordinates are rounded just as in ORT."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ep.compiler.frontend.ops.creation import as_shape
from tvm_ep.compiler.frontend.ops.operands import Ints, as_axes, as_floats, expect, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.signature import ANY, FLOATS
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, clamp, const, lift, reduce, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, minimum, never_negative, typical
from tvm_ep.compiler.ir.tensors import compute, replaced

_SHORT_NUMERATOR = 64  # times any real size, such a scale is exact in float32
_TIE = 1e-6  # ORT takes a coordinate this close to halfway for a tie
_STEEP_SHRINKING = 5  # from here, a pass over whole rows mostly computes what is never read
_Floats = Tensor | Sequence[float]


def _real(size: Size | float) -> Expr:
    return lift(size, "float32")


@dataclass(frozen=True)
class _Stretch:
    """How one axis is resized."""

    axis: int
    old: Size
    new: Size
    factor: float | None  # the scale, if it is known
    region: tuple[float, float]
    transformation: str

    @property
    def scale(self) -> Expr:
        return _real(self.new) / _real(self.old) if self.factor is None else _real(self.factor)

    @property
    def may_shrink(self) -> bool:
        return self.factor < 1 if self.factor else not never_negative(self.new - self.old)

    def coordinate(self, index: Size) -> Expr:
        """Where an output lies on the input."""
        x, old, new, (start, end) = _real(index), _real(self.old), _real(self.new), self.region
        centred = (x + 0.5) / self.scale - 0.5
        span, cropped = old - 1.0, _real(end) - start
        in_region = span * start + x * cropped * span / (new - 1.0)
        offset = old / 2.0 * (1.0 - new / (self.scale * old))
        shift, place, scale = (each.astype("float64") for each in (offset, x, self.scale))
        coordinates = {
            "half_pixel": centred,
            "half_pixel_symmetric": (shift + (place + 0.5) / scale - 0.5).astype("float32"),
            "pytorch_half_pixel": where(new > 1.0, centred, 0),
            "align_corners": where(new > 1.0, x * span / (new - 1.0), 0),
            "asymmetric": x / self.scale,
            "tf_half_pixel_for_nn": (x + 0.5) / self.scale,
            "tf_crop_and_resize": where(new > 1.0, in_region, span * (0.5 * (start + end))),
        }
        supported_if(self.transformation in coordinates, f"{self.transformation} is not supported")
        return where(self.scale.equals(1), x, coordinates[self.transformation])  # as in ORT

    def on_image(self, position: Expr) -> Expr:
        return clamp(position.astype("int64"), 0, self.old - 1)


def _rounded(x: Expr, ties_up: bool) -> Expr:
    below = apply("floor", x)
    excess = x - below - 0.5
    return where(excess >= -_TIE if ties_up else excess > _TIE, below + 1.0, below)


_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: _rounded(x, ties_up=False),
    "round_prefer_ceil": lambda x: _rounded(x, ties_up=True),
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
}


def _regular_sources(each: _Stretch, rounding: str) -> Callable[[Size], Size] | None:
    """Each output's input, if inputs are simply repeated or skipped. That needs no gather."""
    if not each.factor:
        return None
    repeats, stride = int(each.factor), int(1 / each.factor)
    is_centred = each.transformation == "half_pixel" and rounding.startswith("round")
    if repeats == each.factor and each.new == each.old * repeats:
        starts_plain = rounding == "floor" or (repeats, rounding) == (2, "round_prefer_floor")
        is_plain = each.transformation == "asymmetric" and starts_plain
        return (lambda i: i // repeats) if is_plain or is_centred else None
    if stride * each.factor == 1 and stride.bit_count() == 1 and each.new == each.old // stride:
        if is_centred:  # halfway between two inputs
            return lambda i: i * stride + stride // 2 - (rounding == "round_prefer_floor")
        return (lambda i: i * stride) if each.transformation == "asymmetric" else None
    return None


def _nearest(x: Tensor, stretches: Sequence[_Stretch], rounding: str) -> Tensor:
    def mode_of(each: _Stretch) -> str:
        return rounding or ("ceil" if (each.factor or 1) < 1 else "floor")  # before opset 11

    def source(each: _Stretch) -> Callable[[Size], Size]:
        if regular := _regular_sources(each, mode_of(each)):
            return regular
        rounded = _ROUNDINGS[mode_of(each)]
        table = compute([each.new], lambda i: each.on_image(rounded(each.coordinate(i))))
        return lambda i: as_index(table[i])

    *others, last = sorted(stretches, key=lambda each: each.axis)
    gathers = last.axis == x.rank - 1 and not _regular_sources(last, mode_of(last))
    if gathers and others and all(typical(each.new) >= 2 * typical(each.old) for each in others):
        return _nearest(_nearest(x, [last], rounding), others, rounding)  # gather each line once
    sources, shape = {each.axis: source(each) for each in stretches}, list(x.shape)
    for each in stretches:
        shape[each.axis] = each.new
    return compute(shape, lambda *at: x[[sources.get(n, lambda i: i)(i) for n, i in enumerate(at)]])


def _cubic(distance: Expr, a: float) -> Expr:
    near = ((distance * (a + 2) - (a + 3)) * distance) * distance + 1.0
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1.0, near, where(distance < 2.0, far, 0))


@dataclass(frozen=True)
class _Filter:
    """What the outputs along one axis read. Both tables are [tap, output]."""

    axis: int
    positions: Tensor
    weights: Tensor


def _filter(
    each: _Stretch, dtype: str, cubic: float | None, antialias: int, exclude_outside: int
) -> _Filter:
    """The filter of an axis: linear, or cubic with that coefficient."""
    sharpness = 1.0
    if antialias:  # the filter widens as the image shrinks
        fixed = functools.partial(sizes().fixed, what="the scale")
        sharpness = min(each.factor or fixed(each.new) / max(fixed(each.old), 1), 1.0)
    reach = math.ceil((1 if cubic is None else 2) / sharpness)

    def tap(i: Size, t: Size) -> tuple[Expr, Expr]:
        centre = each.coordinate(i)
        if antialias:
            centre = where(_real(each.old).equals(_real(each.new)), _real(i), centre)
        elif cubic is None:
            centre = clamp(centre, 0, _real(each.old - 1))
        position = apply("floor", centre) + _real(t + 1 - reach)
        distance = abs(position - centre) * sharpness
        weight = (
            where(distance < 1.0, 1.0 - distance, 0) if cubic is None else _cubic(distance, cubic)
        )
        is_outside = (position < 0) | (position >= _real(each.old))
        return position, where(is_outside, 0, weight) if exclude_outside else weight

    def weight(i: Size, t: Size) -> Expr:
        is_scaled = antialias or exclude_outside
        total = (
            reduce("add", [2 * reach], lambda u: tap(i, u)[1]) if is_scaled else const(1, "float32")
        )
        return (tap(i, t)[1] / total).astype(dtype)

    positions = compute((2 * reach, each.new), lambda t, i: each.on_image(tap(i, t)[0]))
    return _Filter(each.axis, positions, compute(positions.shape, lambda t, i: weight(i, t)))


def _interpolate(x: Tensor, filters: Sequence[_Filter]) -> Tensor:
    """Applies the filters along all their axes, in one pass."""

    def element(index: Shape, rest: Sequence[_Filter]) -> Expr:
        if not rest:
            return x[index]
        each, *inner = rest

        def term(tap: Size) -> Expr:
            at = tap, index[each.axis]
            source = replaced(index, each.axis, as_index(each.positions[at]))
            return element(source, inner) * each.weights[at]

        return reduce("add", each.weights.shape[:1], term)

    shape = x.shape
    for each in filters:
        shape = replaced(shape, each.axis, each.weights.shape[1])
    return compute(shape, lambda *index: element(index, filters))


def _passes(stretches: Sequence[_Stretch], has_two_taps: bool) -> list[list[_Stretch]]:
    """The axes of each pass. The last axis needs gathers, so it goes on the smallest image."""
    shrinks = [each for each in stretches if each.may_shrink]
    grows = [[each] for each in stretches[::-1] if each not in shrinks]
    if has_two_taps and len(shrinks) == 2:
        _, columns = shrinks
        if typical(columns.old) >= _STEEP_SHRINKING * typical(columns.new):
            return [shrinks, *grows]
    return [[each] for each in shrinks] + grows


def _scaled(size: Size, scale: float) -> Size:
    expect(0 < scale < math.inf, "a scale is not positive")
    numerator, denominator = scale.as_integer_ratio()
    if numerator <= _SHORT_NUMERATOR:
        return size * numerator // denominator
    known = sizes().fixed(size, f"a size that is scaled by {scale:.3g}")
    return int(np.float32(known) * np.float32(scale))


def _ratio(old: Size, new: Size) -> float | None:
    """The scale, if it is sure to be a small whole number."""
    factor = new // old if old != 0 else 0
    is_whole = isinstance(factor, int) and 0 < factor <= _SHORT_NUMERATOR and old * factor == new
    return float(factor) if isinstance(factor, int) and is_whole else None


def _fit(old: Sequence[Size], new: Sequence[Size], policy: str) -> list[tuple[Size, float | None]]:
    """Each axis's new size and scale."""
    if policy == "stretch":
        return [(b, _ratio(a, b)) for a, b in zip(old, new, strict=True)]
    before, after = (
        np.array([sizes().fixed(n, "a size") for n in each], "float32") for each in (old, new)
    )
    scale = (after / before).min() if policy == "not_larger" else (after / before).max()
    return [(int(size * scale + 0.5), float(scale)) for size in before]


@lowers("Resize", dtypes=ANY)
def resize(
    x: Tensor,
    roi: _Floats | None = None,
    scales: _Floats | None = None,
    target: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    transformation = coordinate_transformation_mode
    if opset < 11:
        scales, transformation, nearest_mode = roi, "asymmetric", ""
    chosen = range(x.rank) if axes is None else as_axes(axes, x.rank)
    old, is_cropped = [x.shape[axis] for axis in chosen], transformation == "tf_crop_and_resize"
    if target and target.size != 0:
        lengths = list(as_shape(target))
        # A fixed size in the place of a free batch is nearly always the batch's own.
        is_image = x.rank > 3 and chosen[0] == 0 and keep_aspect_ratio_policy == "stretch"
        if is_image and sizes().usually_equal(old[:1], lengths[:1]):
            lengths[0] = old[0]
        plans = _fit(old, lengths, keep_aspect_ratio_policy)
    else:
        factors = as_floats(scales or (), "list of scales")
        plans = [(_scaled(size, factor), factor) for size, factor in zip(old, factors, strict=True)]
    ends = as_floats(roi, "region") if is_cropped and roi else [0.0] * len(old) + [1.0] * len(old)
    stretches = []
    for axis, size, (new, factor), *region in zip(
        chosen, old, plans, ends, ends[len(old) :], strict=False
    ):
        sizes().require(size, minimum(new, 1), "it stretches an empty axis")
        if size != new or factor not in (1, None) or region != [0, 1]:
            stretches.append(
                _Stretch(axis, size, new, factor, (region[0], region[1]), transformation)
            )
    if all(each.old == each.new for each in stretches):
        return x
    if mode == "nearest":
        y = _nearest(x, stretches, nearest_mode)
    else:
        supported_if(x.dtype in FLOATS, "integers are only resized to the nearest")
        y, cubic = x, cubic_coeff_a if mode == "cubic" else None
        # With antialiasing, ORT skips an axis that keeps its length, whatever its scale.
        moved = [each for each in stretches if not antialias or each.old != each.new]
        for together in _passes(moved, has_two_taps=cubic is None and not antialias):
            filters = [_filter(e, x.dtype, cubic, antialias, exclude_outside) for e in together]
            y = _interpolate(y, filters)
    return _extrapolate(y, stretches, extrapolation_value) if is_cropped else y


def _extrapolate(y: Tensor, stretches: Sequence[_Stretch], filler: float) -> Tensor:
    def element(*index: Size) -> Expr:
        value = y[index]
        for each in stretches:
            at = each.coordinate(index[each.axis])
            value = where((at < 0) | (at > _real(each.old - 1)), filler, value)
        return value

    return compute(y.shape, element)


@lowers("Upsample", dtypes=ANY)
def upsample(x: Tensor, scales: _Floats, *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, opset=10)
