"""Transposes rows that lie in memory, by shuffling squares of them in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, Pointer, below, lift, where
from tvm_ep.compiler.ir.sizes import Size, bounds, ceildiv, maximum, minimum

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

SMALLEST_SIDE = 4  # below it, gathering is cheaper than transposing
SQUARES_AHEAD = 2  # that are prefetched
PART_BYTES = 16  # of a vector: x86's cheap shuffles stay within that many
_NEAR, _FAR = 32, 128  # pitches


class Plane(NamedTuple):
    address: Size
    pitch: Size

    def at(self, dtype: str, row: Size, column: Size) -> Pointer:
        return Pointer(self.address, dtype) + row * self.pitch + column


@dataclass(frozen=True)
class Squares:
    """Side by side in the destination, so that they share vectors. One may be its own source."""

    dtype: str
    side: int
    count: int = 1

    @property
    def width(self) -> int:
        return self.side * self.count

    def emit(self, code: CodeWriter, *arguments: Size) -> None:
        source, destination = Plane(*arguments[:2]), Plane(*arguments[2:])
        side, lane = self.side, code.lane(self.width, self.width)
        offset = lane // side * side * source.pitch + lane % side
        rows = code.variables([source.at(self.dtype, i, 0)[offset] for i in range(side)])
        is_one_part = side * np.dtype(self.dtype).itemsize <= PART_BYTES
        for block in (side >> shift for shift in range(1, side.bit_length())):
            rows = self._zip(code, rows) if is_one_part else self._swap(code, rows, block)
        for i, row in enumerate(rows):
            code.store(destination.at(self.dtype, i, 0)[lane], row)

    def _swap(self, code: CodeWriter, rows: list[Expr], block: int) -> list[Expr]:
        """The off-diagonal blocks of one size."""
        upper = [j - block + self.width if j & block else j for j in range(self.width)]
        lower = [j + block for j in upper]
        return [
            code.shuffle(rows[i & ~block], rows[i | block], lower if i & block else upper)
            for i in range(self.side)
        ]

    def _zip(self, code: CodeWriter, rows: list[Expr]) -> list[Expr]:
        """Interleaves the two halves, which within a part is one instruction a row."""
        side, half = self.side, self.side // 2
        picks = [j - j % side + j % side // 2 + j % 2 * self.width for j in range(self.width)]
        return [
            code.shuffle(rows[i], rows[i + half], [start + pick for pick in picks])
            for i in range(half)
            for start in (0, half)
        ]


@dataclass(frozen=True)
class Rectangle:
    """In the first kind of squares that fits. Those at its far edges overlap their neighbours."""

    dtype: str
    kinds: tuple[Squares, ...]
    far_apart: Squares | None  # for rows that are so, of which it uses up whole lines of the cache

    @staticmethod
    def of(dtype: str, side: int, height: Size, width: Size, is_large: bool) -> Rectangle:
        """For the parts of a destination of that height and width."""
        part = max(min(PART_BYTES // np.dtype(dtype).itemsize, side), SMALLEST_SIDE)
        shapes = [
            (a, b)
            for a in (16, 8, SMALLEST_SIDE)
            if a <= part
            for b in (16, 8, 4)
            if a <= b <= side
        ]
        kinds = []
        for rows, columns in shapes:
            if rows <= bounds(height)[1] and columns <= bounds(width)[1]:
                kinds.append(Squares(dtype, rows, columns // rows))
                if rows <= bounds(height)[0] and columns <= bounds(width)[0]:
                    break
        may_be_far = is_large and min(bounds(height)[1], bounds(width)[1]) >= side
        return Rectangle(dtype, tuple(kinds), Squares(dtype, side) if may_be_far else None)

    def emit(self, code: CodeWriter, height: Size, width: Size, *arguments: Size) -> None:
        source, destination = Plane(*arguments[:2]), Plane(*arguments[2:])
        is_open = code.variable(lift(True, "bool"))
        pitches = source.pitch, destination.pitch
        are_far = below(_NEAR, minimum(*pitches)) & below(_FAR, maximum(*pitches))
        for kind in (self.far_apart, *self.kinds):
            is_far = kind is self.far_apart
            if kind:
                fits = below(kind.side - 1, height) & below(kind.width - 1, width) & is_open
                with code.when(fits & are_far if is_far else fits):
                    code.assign(is_open, lift(False, "bool"))
                    self._cover(code, kind, height, width, source, destination, is_far)
        with code.when(is_open):
            self._one_by_one(code, height, width, source, destination)

    def _cover(
        self,
        code: CodeWriter,
        kind: Squares,
        height: Size,
        width: Size,
        source: Plane,
        destination: Plane,
        prefetches: bool,
    ) -> None:
        with code.loop(ceildiv(height, kind.side)) as strip:
            i = code.index(minimum(strip * kind.side, height - kind.side))
            ahead = minimum(i + SQUARES_AHEAD * kind.side, height - kind.side)
            with code.loop(ceildiv(width, kind.width)) as number:
                j = code.index(minimum(number * kind.width, width - kind.width))
                upcoming = [(source, j, ahead), (destination, ahead, j)] if prefetches else []
                for rows, row, column in upcoming:
                    with code.when(below(_FAR, rows.pitch)), code.loop(kind.side) as down:
                        code.prefetch(rows.at(self.dtype, row + down, column).address)
                corners = source.at(self.dtype, j, i), destination.at(self.dtype, i, j)
                kind.emit(
                    code, corners[0].address, source.pitch, corners[1].address, destination.pitch
                )

    def _one_by_one(
        self, code: CodeWriter, height: Size, width: Size, source: Plane, destination: Plane
    ) -> None:
        """The inner loop takes the longer side."""
        is_tall = below(width, height)
        short, long = code.index(minimum(height, width)), code.index(maximum(height, width))

        def strides(down: Size, across: Size) -> list[Size]:
            """How far the outer loop moves, and how far the inner."""
            pairs = (across, down), (down, across)
            return [code.integer(where(is_tall, lift(a), b)) for a, b in pairs]

        reading, writing = strides(1, source.pitch), strides(destination.pitch, 1)
        with code.loop(short) as i, code.loop(long) as j:
            element = source.at(self.dtype, 0, i * reading[0] + j * reading[1])[0]
            code.store(destination.at(self.dtype, 0, i * writing[0] + j * writing[1])[0], element)
