"""Attention's two products: by packed panels for many queries, and straight from memory for few."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.cpu.microkernel import Tile
from tvm_ep.compiler.cpu.transposing import can_transpose, transpose_strip
from tvm_ep.compiler.ir.axes import is_dense_along, reads
from tvm_ep.compiler.ir.expr import Expr, Pointer, address_of, below, const, fma, guarded
from tvm_ep.compiler.ir.sizes import Axis, Size, axes_of, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_RUN = 64  # steps whose part of a matrix stays in the first-level cache for all the rows
_CHAINS = 4  # of multiply-adds, that hide each other's latency
_AHEAD = 24  # keys or values between the one that is read and the one that is prefetched
_CACHE_LINE = 64
_QUAD = 4  # lanes among which a shuffle is cheap on every CPU

Range = tuple[Size, Size]
"""A start and a length."""


@dataclass(frozen=True)
class Matrix:
    """The right-hand side of a product, which sums along `step`."""

    element: Expr
    step: Axis
    column: Axis

    def __getitem__(self, index: tuple[Size, Size]) -> Expr:
        return substitute(self.element, dict(zip((self.step, self.column), index, strict=True)))

    @property
    def is_transposed(self) -> bool:
        """Whether it is the steps that are dense in memory."""
        element = self.element
        return is_dense_along(element, self.step) and not is_dense_along(element, self.column)

    def prefetch(self, code: CodeWriter, step: Size, column: Size) -> None:
        """What a vector will read there. A cache that is far away then arrives much sooner."""
        for read in reads(self[step, column])[:1]:
            lane = next((a for a in axes_of(step + column) if a not in code.bound), None)
            start = substitute(address_of(read), {lane: 0}) if lane else address_of(read)
            size = (int(lane.high) + 1 if lane else 1) * np.dtype(read.dtype).itemsize
            for offset in range(0, size, _CACHE_LINE):
                code.prefetch(start + offset)

    def part(self, axis: Axis, first: Size, count: Size) -> Matrix:
        narrow = Axis(count)
        axes = (narrow if each is axis else each for each in (self.step, self.column))
        return Matrix(substitute(self.element, {axis: first + narrow}), *axes)


@dataclass(frozen=True)
class Rows:
    """The left-hand side of a product, as a table of pointers, and the place for its result."""

    table: Pointer
    count: Size
    sums: Pointer
    pitch: Size  # of the sums, which have room for whole panels


@dataclass(frozen=True)
class Panels:
    """Scratch for a matrix, or for a part of it, in the order in which a tile reads it."""

    tile: Tile
    memory: Pointer
    steps: Size  # for which each panel has room

    @staticmethod
    def declare(code: CodeWriter, tile: Tile, steps: Size, columns: Size) -> Panels:
        return Panels(tile, code.scratch(tile.dtype, steps * round_up(columns, tile.width)), steps)

    def _at(self, panel: Size, step: Size) -> Pointer:
        return self.memory + (panel * self.steps + step) * self.tile.width

    def pack(self, code: CodeWriter, matrix: Matrix) -> None:
        """Columns past the end repeat the last one, or are zero. Their results are never read."""
        tile, steps, columns = self.tile, matrix.step.extent, matrix.column.extent
        dtype = self.memory.dtype
        with code.loop(ceildiv(columns, tile.width)) as panel:
            if matrix.is_transposed and can_transpose(matrix.element):
                i, j = Axis(steps), Axis(tile.width)
                place = self._at(panel, 0)[i * tile.width + j]
                value = matrix[i, minimum(panel * tile.width + j, columns - 1)]
                with code.loop(ceildiv(steps, code.lanes)) as strip:
                    transpose_strip(code, place, value.astype(dtype), i, j, strip)
                return
            with code.loop(steps) as step:
                for lane in code.vectors(tile.width, tile.lanes):
                    column = panel * tile.width + lane
                    value = guarded(below(column, columns), matrix[step, column], 0)
                    code.store(self._at(panel, step)[lane], value.astype(dtype))

    def multiply(self, code: CodeWriter, rows: Rows, steps: Range, columns: Range) -> None:
        """By a part of what was packed. The columns start with a panel."""
        tile = self.tile
        with code.loop(ceildiv(columns[1], tile.width)) as panel:
            start = self._at(columns[0] // tile.width + panel, steps[0]).address
            sums = rows.sums + panel * tile.width
            tile.multiply(
                code, rows.table, rows.count, steps[1], start, sums, sums_stride=rows.pitch
            )


def multiply_unpacked(code: CodeWriter, rows: Rows, matrix: Matrix, group: int) -> None:
    """Reads the matrix from memory once. The rows go in whole groups of that size."""
    if matrix.is_transposed:
        _by_dot_products(code, rows, matrix, group)
    else:
        _by_scaled_rows(code, rows, matrix, group)


def _group(code: CodeWriter, rows: Rows, first: Size, group: int) -> list[Pointer]:
    return [Pointer(code.integer(rows.table[first + i]), rows.sums.dtype) for i in range(group)]


def _by_scaled_rows(code: CodeWriter, rows: Rows, matrix: Matrix, group: int) -> None:
    steps, columns, zero = matrix.step.extent, matrix.column.extent, const(0, rows.sums.dtype)
    most_vectors = min((code.target.registers - 2) // (group + 1), 2 * _CHAINS)
    width = code.lanes << (most_vectors.bit_length() - 1)
    with code.loop(rows.count) as i:
        for j in code.vectors(columns):
            code.store(rows.sums[i * rows.pitch + j], zero)
    with code.loop(ceildiv(steps, _RUN)) as run, code.loop(rows.count // group) as number:
        lefts = _group(code, rows, number * group, group)
        for j in code.vectors(columns, width):
            totals = code.variables([zero] * group, j)
            with code.loop(minimum(steps - run * _RUN, _RUN), run * _RUN) as step:
                matrix.prefetch(code, step + _AHEAD, j)
                right = code.variable(matrix[step, j].astype(zero.dtype))
                for left, total in zip(lefts, totals, strict=True):
                    code.assign(total, fma(left[step], right, total))
            for i, total in enumerate(totals):
                place = rows.sums[(number * group + i) * rows.pitch + j]
                code.store(place, place + total)


def _by_dot_products(code: CodeWriter, rows: Rows, matrix: Matrix, group: int) -> None:
    """A vector of columns at a time, so that the sums across lanes can be taken together."""
    steps, columns, dtype = matrix.step.extent, matrix.column.extent, rows.sums.dtype
    lanes = code.lanes
    lane = code.lane(lanes, lanes)

    def totals_of(lefts: Sequence[Pointer], first: Size, count: int) -> list[Expr]:
        """For each row, a vector in which each of `count` columns has its partial sums."""
        if count * group < 2 * _CHAINS or count == 1:
            totals = [code.variables([const(0, dtype)] * group, lane) for _ in range(count)]
            for step in code.masked_vectors(steps, lane):
                for j, of_column in enumerate(totals):
                    matrix.prefetch(code, step, first + j + _AHEAD)
                    right = code.variable(matrix[step, first + j].astype(dtype))
                    for left, total in zip(lefts, of_column, strict=True):
                        code.assign(total, fma(left[step], right, total))
            return [_folded(code, each, 1) for each in zip(*totals, strict=True)]
        half = count // 2
        halves = totals_of(lefts, first, half), totals_of(lefts, first + half, half)
        return [_folded(code, pair, half) for pair in zip(*halves, strict=True)]

    whole = code.index(columns // lanes)
    with code.loop(whole) as block, code.loop(rows.count // group) as number:
        lefts = _group(code, rows, number * group, group)
        for i, total in enumerate(totals_of(lefts, block * lanes, lanes)):
            code.store(rows.sums[(number * group + i) * rows.pitch + block * lanes + lane], total)
    with code.loop(columns - whole * lanes, whole * lanes) as j, code.loop(rows.count) as row:
        (left,) = _group(code, rows, row, 1)
        total = code.variable(const(0, dtype), lane)
        for step in code.masked_vectors(steps, lane):
            code.assign(total, fma(left[step], matrix[step, j].astype(dtype), total))
        code.store(rows.sums[row * rows.pitch + j], code.across("add", total))


def _folded(code: CodeWriter, vectors: Sequence[Expr], columns: int) -> Expr:
    """Joins vectors that each hold partial sums of that many columns, by adding their lanes."""
    if len(vectors) == 1:
        return vectors[0]
    half, lanes = len(vectors) // 2, code.lanes
    a, b = _folded(code, vectors[:half], columns), _folded(code, vectors[half:], columns)
    if half * columns < _QUAD:
        gap, quads = 1, range(0, lanes, _QUAD)
        picks = [side + quad + i for quad in quads for side in (0, lanes) for i in (0, 2)]
    else:
        gap = _QUAD
        picks = [quad + i for quad in range(0, 2 * lanes, 2 * _QUAD) for i in range(_QUAD)]
    return code.variable(code.shuffle(a, b, picks) + code.shuffle(a, b, [i + gap for i in picks]))
