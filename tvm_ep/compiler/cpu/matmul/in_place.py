"""The product of a few rows and a matrix that is read where it lies, such as a long cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.cpu.matmul.operands import Operand, Range, Rows
from tvm_ep.compiler.cpu.matmul.panels import Matrix
from tvm_ep.compiler.ir.expr import Expr, Pointer, const, fma
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, minimum, typical

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_RUN = 64  # lines whose part of a matrix stays in the first-level cache for all the rows
_RUN_OF_WIDE_ROWS = 8  # about as many streams as the hardware follows
_THIN = 256  # columns
_CHAINS = 4  # of multiply-adds, that hide each other's latency
_AHEAD = 24  # keys or values of float32 between the one that is read and the one that is prefetched
_QUAD = 4  # lanes among which a shuffle is cheap on every CPU


@dataclass(frozen=True)
class InPlace(Operand):
    """It reads the matrix from memory once."""

    matrix: Matrix
    group: int  # The rows come in whole groups of this size, whose sums are in registers together.

    def multiply(self, code: CodeWriter, rows: Rows, columns: Range) -> None:
        matrix = self.matrix.part(self.matrix.depth, rows.start, rows.table.depth)
        multiply = _by_dot_products if matrix.is_transposed else _by_scaled_rows
        multiply(code, rows, matrix.part(matrix.column, *columns), self.group)


def _group(code: CodeWriter, rows: Rows, first: Size, group: int) -> list[Pointer]:
    return [
        Pointer(code.integer(rows.table.pointers[first + i]), rows.sums.dtype) for i in range(group)
    ]


def _ahead(matrix: Matrix) -> int:
    """The distance of a prefetch, which is as many bytes for narrow keys or values."""
    return _AHEAD * max(4 // np.dtype(matrix.element.dtype).itemsize, 1)


def _by_scaled_rows(code: CodeWriter, rows: Rows, matrix: Matrix, group: int) -> None:
    depth, columns, zero = matrix.depth.extent, matrix.column.extent, const(0, rows.sums.dtype)
    most_vectors = min((code.target.registers - 2) // (group + 1), 2 * _CHAINS)
    width = code.lanes << (most_vectors.bit_length() - 1)
    with code.loop(rows.count) as i:
        for j in code.vectors(columns):
            code.store(rows.sums[i * rows.pitch + j], zero)
    is_wide = typical(columns) > _THIN
    length = _RUN_OF_WIDE_ROWS if is_wide else _RUN
    with code.loop(ceildiv(depth, length)) as run, code.loop(rows.count // group) as number:
        lefts = _group(code, rows, number * group, group)
        for j in code.vectors(columns, width):
            totals = code.variables([zero] * group, j)
            with code.loop(minimum(depth - run * length, length), run * length) as k:
                if not is_wide:
                    matrix.prefetch(code, minimum(k + _ahead(matrix), depth - 1), j)
                right = code.variable(matrix[k, j].astype(zero.dtype))
                for left, total in zip(lefts, totals, strict=True):
                    code.assign(total, fma(left[k], right, total))
            for i, total in enumerate(totals):
                place = rows.sums[(number * group + i) * rows.pitch + j]
                code.store(place, place + total)


def _by_dot_products(code: CodeWriter, rows: Rows, matrix: Matrix, group: int) -> None:
    """A vector of columns at a time, so that the sums across lanes can be taken together."""
    depth, columns, dtype = matrix.depth.extent, matrix.column.extent, rows.sums.dtype
    lanes = code.lanes
    lane = code.lane(lanes, lanes)
    # A vector of narrow elements is only a part of a cache line, which one prefetch brings.
    is_fetched_whole = isinstance(depth, int) and depth <= _THIN and _ahead(matrix) > _AHEAD

    def totals_of(lefts: Sequence[Pointer], first: Size, count: int) -> list[Expr]:
        """For each row, a vector in which each of `count` columns has its partial sums."""
        if count * group < 2 * _CHAINS or count == 1:
            totals = [code.variables([const(0, dtype)] * group, lane) for _ in range(count)]
            later = [minimum(first + j + _ahead(matrix), columns - 1) for j in range(count)]
            for column in later if is_fetched_whole else ():
                matrix.prefetch(code, Axis(depth), column)
            for k in code.masked_vectors(depth, lane):
                for j, of_column in enumerate(totals):
                    if not is_fetched_whole:
                        matrix.prefetch(code, k, later[j])
                    right = code.variable(matrix[k, first + j].astype(dtype))
                    for left, total in zip(lefts, of_column, strict=True):
                        code.assign(total, fma(left[k], right, total))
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
        for k in code.masked_vectors(depth, lane):
            code.assign(total, fma(left[k], matrix[k, j].astype(dtype), total))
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
