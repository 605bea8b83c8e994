"""GridSample. The places and weights of the neighbours are found once, for all the channels."""

import functools
import itertools
from dataclasses import dataclass

from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, clamp, larger, lift, smaller, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import compute


@dataclass(frozen=True)
class _Neighbour:
    """A pixel beside each point of the grid, along one axis."""

    place: Tensor  # always on the image
    weight: Tensor


def _reflected(position: Expr, size: Expr, align_corners: int) -> Expr:
    period = larger(2.0 * size - 2.0, 1.0) if align_corners else 2.0 * size
    rest = position - apply("floor", position / period) * period
    return smaller(rest, period - rest - (0.0 if align_corners else 1.0))


def _neighbour(
    centres: Tensor, size: Size, side: int | None, padding_mode: str, align_corners: int
) -> _Neighbour:
    """The pixel below each centre if `side` is 0, above it if 1, and the nearest if None."""
    length = lift(size, centres.dtype)

    def position(*at: Size) -> Expr:
        return apply("round", centres[at]) if side is None else apply("floor", centres[at]) + side

    def place(*at: Size) -> Expr:
        found = position(*at)
        if padding_mode == "reflection":
            found = _reflected(found, length, align_corners)
        return clamp(clamp(found, 0, length).astype("int64"), 0, size - 1)

    def weight(*at: Size) -> Expr:
        found = position(*at)
        share = lift(1, centres.dtype) if side is None else 1.0 - abs(centres[at] - found)
        is_inside = (found >= 0) & (found < length)
        return where(is_inside, share, 0) if padding_mode == "zeros" else share

    return _Neighbour(compute(centres.shape, place), compute(centres.shape, weight))


@lowers("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    supported_if(mode in ("linear", "bilinear", "nearest"), f"mode {mode} is not supported")
    expect(x.rank == grid.rank > 2, "the ranks of the input and the grid differ")
    batch, channels, *image = x.shape
    points = grid.shape[1:-1]
    expect_shape(grid, (batch, *points, len(image)), "the grid")

    def neighbours(axis: int, size: Size) -> list[_Neighbour]:
        def centre(*at: Size) -> Expr:
            shifted, length = grid[(*at, len(image) - 1 - axis)] + 1.0, lift(size, grid.dtype)
            return shifted / 2.0 * (length - 1.0) if align_corners else (shifted * length - 1) / 2

        sizes().require(size, 1, "the image is empty")
        centres = compute((batch, *points), centre)
        sides = (None,) if mode == "nearest" else (0, 1)
        return [_neighbour(centres, size, side, padding_mode, align_corners) for side in sides]

    corners = list(itertools.product(*itertools.starmap(neighbours, enumerate(image))))

    def element(number: Size, channel: Size, *point: Size) -> Expr:
        def term(corner: tuple[_Neighbour, ...]) -> Expr:
            at = (number, *point)
            pixel = x[(number, channel, *(as_index(each.place[at]) for each in corner))]
            weight = functools.reduce(Expr.__mul__, (each.weight[at] for each in corner))
            return where(weight.equals(0), 0, pixel * weight.astype(x.dtype))  # padding, not NaN

        return functools.reduce(Expr.__add__, map(term, corners))

    return compute((batch, channels, *points), element)
