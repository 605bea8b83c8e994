"""Loop nests that read along one axis and write along another, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.ir.axes import is_dense_along, reads
from tvm_ep.compiler.ir.expr import (
    FALSE,
    Expr,
    Pointer,
    address_of,
    below,
    lift,
    reductions,
    where,
)
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, ceildiv, minimum, product, stride
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_NARROWEST = 4  # below it, gathering is cheaper than transposing
_RUN = 128  # elements: long enough to stream, and few enough lines to stay in the cache
_SQUARES_AHEAD = 2
_BYTES_IN_A_SQUARE = 16  # along a side: x86's byte shuffles stay within that many
_CARRIERS = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}  # by their size


def axis_to_read_along(value: Expr, axes: Sequence[Axis]) -> Axis | None:
    """The axis along which the operands are dense, if they would be gathered along the last."""
    *others, last = axes
    moving = tuple(read for read in reads(value) if last in read.axes)
    if bounds(last.extent)[1] < _NARROWEST:
        return None
    most_axes = max((len(read.axes) for read in moving), default=0)
    if any(stride(r.args[1], last) == 1 and len(r.axes) == most_axes > 1 for r in moving):
        return None
    if len(moving) == 1 and is_dense_along(moving, last):
        return None
    for axis in others:
        # Any other reduction is better computed once, outside the loops that it ignores.
        are_elementwise = all({axis, last} <= each.axes for each in reductions(value))
        if bounds(axis.extent)[1] > _NARROWEST and is_dense_along(moving, axis) and are_elementwise:
            return axis
    return None


def emit_transposed(
    code: CodeWriter, store: Expr, value: Expr, axes: Sequence[Axis], read: Axis
) -> None:
    """The inner loop takes a run of the written axis: scattered stores cost more than loads."""
    written, itemsize = axes[-1], np.dtype(value.dtype).itemsize
    others = [axis for axis in axes[:-1] if axis is not read]
    side = _BYTES_IN_A_SQUARE if itemsize == 1 else code.target.lanes(max(itemsize, 4))
    while side > _NARROWEST and side // 2 >= min(bounds(a.extent)[1] for a in (read, written)):
        side //= 2
    is_large = bounds(product(a.extent for a in axes))[1] * itemsize > code.target.cache_bytes // 2
    squares, per_run = ceildiv(written.extent, side), _RUN // side
    extents = [*(axis.extent for axis in others), ceildiv(squares, per_run)]
    with (
        code.shared(extents, ceildiv(read.extent, side)) as ((*index, run), start, count),
        code.loop(count, start) as strip,
        code.loop(minimum(squares - run * per_run, per_run), run * per_run) as number,
    ):
        store, value = substitute((store, value), dict(zip(others, index, strict=True)))
        corner = {read: strip * side, written: number * side}
        if is_large:
            ahead = corner | {read: minimum((strip + _SQUARES_AHEAD) * side, read.extent - side)}
            _prefetch(code, [store], ahead, read, side)
            operands = [r for r in reads(value) if {read, written} <= r.axes <= value.axes]
            _prefetch(code, operands, ahead, written, side)
        _move_square(code, store, value, read, written, corner, side)


def can_transpose(value: Expr) -> bool:
    """With `transpose_strip`."""
    return np.dtype(value.dtype).itemsize <= 4


def transpose_strip(
    code: CodeWriter, store: Expr, value: Expr, read: Axis, written: Axis, strip: Size
) -> None:
    """Stores a value for all of the axis `written`, and one vector of the axis `read`."""
    side = code.lanes
    with code.loop(ceildiv(written.extent, side)) as number:
        corner = {read: strip * side, written: number * side}
        _move_square(code, store, value, read, written, corner, side)


def _prefetch(
    code: CodeWriter, places: Sequence[Expr], corner: dict[Axis, Size], across: Axis, side: int
) -> None:
    """A square's lines are far apart, which the hardware's prefetchers do not follow."""
    with code.loop(side) as i:
        for place in places:
            if not reads(place.args):  # an index that is data could not be read beyond the end
                code.prefetch(substitute(address_of(place), corner | {across: corner[across] + i}))


def _move_square(
    code: CodeWriter,
    store: Expr,
    value: Expr,
    read: Axis,
    written: Axis,
    corner: dict[Axis, Size],
    side: int,
) -> None:
    """Values that must be computed go through scratch, as do the squares at the edges."""
    square, itemsize = code.scratch(value.dtype, side * side), np.dtype(value.dtype).itemsize
    height, width = (
        side if axis.extent % side == 0 else minimum(axis.extent - corner[axis], side)
        for axis in (read, written)
    )
    is_whole = below(side - 1, height) & below(side - 1, width)

    def rows_of(place: Expr, along: Axis, across: Axis) -> tuple[Expr, Size, Size]:
        """Whether the square's rows are vectors in memory; then their address and pitch."""
        pitch = stride(place.args[1], across) if place.op == "read" else None
        if pitch is None or stride(place.args[1], along) != 1:
            return FALSE, square.address, side
        address = where(is_whole, lift(substitute(address_of(place), corner)), square.address)
        return is_whole, code.integer(address), code.integer(where(is_whole, lift(pitch), side))

    is_read_in_place, *source = rows_of(value, read, written)
    is_written_in_place, *destination = rows_of(store, written, read)
    with code.when(~is_read_in_place), code.loop(width) as j:
        for i in code.vectors(height, side):
            at = {read: corner[read] + i, written: corner[written] + j}
            code.store(square[j * side + i], substitute(value, at))
    code.call(_Transpose(_CARRIERS[itemsize], side), *source, *destination)
    with code.when(~is_written_in_place), code.loop(height) as i:
        for j in code.vectors(width, side):
            at = {read: corner[read] + i, written: corner[written] + j}
            code.store(substitute(store, at), square[i * side + j])


@dataclass(frozen=True)
class _Transpose:
    """A square, which may be its own destination."""

    dtype: str
    side: int

    def emit(self, code: CodeWriter, *arguments: Size) -> None:
        source, source_pitch, destination, destination_pitch = arguments
        side, lane = self.side, code.lane(self.side, self.side)
        rows = code.variables(
            [Pointer(source, self.dtype)[i * source_pitch + lane] for i in range(side)]
        )
        for block in (side >> shift for shift in range(1, side.bit_length())):
            rows = self._zip(code, rows) if self.dtype == "uint8" else self._swap(code, rows, block)
        for i, row in enumerate(rows):
            code.store(Pointer(destination, self.dtype)[i * destination_pitch + lane], row)

    def _swap(self, code: CodeWriter, rows: list[Expr], block: int) -> list[Expr]:
        """The off-diagonal blocks of one size."""
        upper = [j - block + self.side if j & block else j for j in range(self.side)]
        lower = [j + block for j in upper]
        return [
            code.shuffle(rows[i & ~block], rows[i | block], lower if i & block else upper)
            for i in range(self.side)
        ]

    def _zip(self, code: CodeWriter, rows: list[Expr]) -> list[Expr]:
        """Interleaves the two halves, which for bytes is one instruction a row."""
        half = self.side // 2
        picks = [j // 2 + j % 2 * self.side for j in range(2 * self.side)]
        return [
            code.shuffle(rows[i], rows[i + half], picks[start : start + self.side])
            for i in range(half)
            for start in (0, self.side)
        ]
