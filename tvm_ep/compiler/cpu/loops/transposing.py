"""Loop nests that read along one axis and write along another, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Kernel, Offer
from tvm_ep.compiler.cpu.loops.schedule import LoopSchedule
from tvm_ep.compiler.cpu.loops.squares import (
    PART_BYTES,
    SMALLEST_SIDE,
    SQUARES_AHEAD,
    Rectangle,
    Squares,
)
from tvm_ep.compiler.ir.axes import is_dense_along, reads
from tvm_ep.compiler.ir.expr import (
    FALSE,
    Expr,
    Read,
    address_of,
    below,
    lift,
    reductions,
    where,
)
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, ceildiv, maximum, minimum, product, stride
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_RUN = 128  # elements: long enough to stream, and few enough lines to stay in the cache
_CARRIERS = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}  # by their size


@dataclass(frozen=True)
class BySquares(LoopSchedule):
    strategy = "squares"
    read: Axis

    @staticmethod
    def offer(loops: Loops) -> Offer[Kernel] | None:
        read = _axis_to_read_along(loops.value, loops.axes)
        return BySquares(read).offered_for(loops) if read else None

    def emit(self, code: CodeWriter, loops: Loops) -> None:
        _emit_transposed(code, loops.store, loops.value, loops.axes, self.read)


def _axis_to_read_along(value: Expr, axes: Sequence[Axis]) -> Axis | None:
    """The axis along which the operands are dense, if they would be gathered along the last."""
    *others, last = axes
    moving = tuple(read for read in reads(value) if last in read.axes)
    if bounds(last.extent)[1] < SMALLEST_SIDE:
        return None
    most_axes = max((len(read.axes) for read in moving), default=0)
    if any(stride(r.offset, last) == 1 and len(r.axes) == most_axes > 1 for r in moving):
        return None
    if len(moving) == 1 and is_dense_along(moving, last):
        return None
    for axis in others:
        # Any other reduction is better computed once, outside the loops that it ignores.
        are_elementwise = all({axis, last} <= each.axes for each in reductions(value))
        is_long = bounds(axis.extent)[1] >= SMALLEST_SIDE + (not isinstance(value, Read))
        if is_long and is_dense_along(moving, axis) and are_elementwise:
            return axis
    return None


def _emit_transposed(
    code: CodeWriter, store: Expr, value: Expr, axes: Sequence[Axis], read: Axis
) -> None:
    """The inner loop takes a run of the written axis: scattered stores cost more than loads."""
    written, itemsize = axes[-1], np.dtype(value.dtype).itemsize
    others = [axis for axis in axes[:-1] if axis is not read]
    longest = side = PART_BYTES if itemsize == 1 else code.target.lanes(max(itemsize, 4))
    while side > SMALLEST_SIDE and side // 2 >= min(bounds(a.extent)[1] for a in (read, written)):
        side //= 2
    is_large = bounds(product(a.extent for a in axes))[1] * itemsize > code.target.cache_bytes // 2
    # The last square overlaps its neighbour, unless the result may have replaced an operand.
    may_overlap = all(each.offset != Read.of(store).offset for each in reads(value))
    runs = maximum(written.extent // _RUN, 1)
    extents = [*(axis.extent for axis in others), runs]
    with (
        code.when(below(0, written.extent)),
        code.shared(extents, ceildiv(read.extent, side)) as ((*index, run), start, count),
    ):
        store, value = substitute((store, value), dict(zip(others, index, strict=True)))
        first = run * _RUN
        width = code.integer(where(below(run, runs - 1), lift(_RUN), written.extent - first))
        pitches = _pitch(value, read, written), _pitch(store, written, read)
        if pitches[0] is not None and pitches[1] is not None:
            top = code.index(_not_beyond(start * side, read.extent, side))
            height = minimum((start + count) * side, read.extent) - top
            source, destination = (
                substitute(address_of(each), {read: top, written: first}) for each in (value, store)
            )
            routine = Rectangle.of(
                _CARRIERS[itemsize], longest, read.extent, written.extent, is_large
            )
            code.call(routine, height, width, source, pitches[0], destination, pitches[1])
            return
        with code.loop(count, start) as strip, code.loop(ceildiv(width, side)) as number:
            corner = {read: strip * side, written: first + number * side}
            if is_large:
                ahead = minimum((strip + SQUARES_AHEAD) * side, read.extent - side)
                _prefetch(code, [store], corner | {read: ahead}, read, side)
                operands = [r for r in reads(value) if {read, written} <= r.axes <= value.axes]
                _prefetch(code, operands, corner | {read: ahead}, written, side)
            if may_overlap:
                corner = {a: code.index(_not_beyond(i, a.extent, side)) for a, i in corner.items()}
            _move_square(code, store, value, read, written, corner, side, may_overlap)


def _pitch(place: Expr, along: Axis, across: Axis) -> Size | None:
    """From one row to the next, if they are vectors in memory."""
    if isinstance(place, Read) and stride(place.offset, along) == 1:
        return stride(place.offset, across)
    return None


def _not_beyond(start: Size, extent: Size, side: int) -> Size:
    return start if extent % side == 0 else maximum(minimum(start, extent - side), 0)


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
            if not reads(
                Read.of(place).offset
            ):  # an index that is data could not be read beyond the end
                code.prefetch(substitute(address_of(place), corner | {across: corner[across] + i}))


def _move_square(
    code: CodeWriter,
    store: Expr,
    value: Expr,
    read: Axis,
    written: Axis,
    corner: dict[Axis, Size],
    side: int,
    overlaps: bool = False,
) -> None:
    """Values that must be computed go through scratch, as do squares that are not whole."""
    square, itemsize = code.scratch(value.dtype, side * side), np.dtype(value.dtype).itemsize
    height, width = (
        side
        if axis.extent % side == 0
        else minimum(axis.extent - (0 if overlaps else corner[axis]), side)
        for axis in (read, written)
    )
    is_whole = below(side - 1, height) & below(side - 1, width)

    def rows_of(place: Expr, along: Axis, across: Axis) -> tuple[Expr, Size, Size]:
        """Whether the square's rows are vectors in memory; then their address and pitch."""
        if (pitch := _pitch(place, along, across)) is None:
            return FALSE, square.address, side
        address = where(is_whole, lift(substitute(address_of(place), corner)), square.address)
        return is_whole, code.integer(address), code.integer(where(is_whole, lift(pitch), side))

    is_read_in_place, *source = rows_of(value, read, written)
    is_written_in_place, *destination = rows_of(store, written, read)
    with code.when(~is_read_in_place), code.loop(width) as j:
        for i in code.vectors(height, side):
            at = {read: corner[read] + i, written: corner[written] + j}
            code.store(square[j * side + i], substitute(value, at))
    code.call(Squares(_CARRIERS[itemsize], side), *source, *destination)
    with code.when(~is_written_in_place), code.loop(height) as i:
        for j in code.vectors(width, side):
            at = {read: corner[read] + i, written: corner[written] + j}
            code.store(substitute(store, at), square[i * side + j])
