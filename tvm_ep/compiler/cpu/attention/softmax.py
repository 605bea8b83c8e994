"""Softmax along the last axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.ir.attention import Softmax
from tvm_ep.compiler.ir.axes import reads
from tvm_ep.compiler.ir.expr import Expr, Pointer, Read, address_of, apply, const, lift
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

COST_OF_A_SCORE = 32  # in multiply-adds
_BLOCK = 2048  # scores, which stay in the first-level cache
_MOST_ROWS = 8


@dataclass(frozen=True)
class RowSoftmax(Schedule[Softmax]):
    strategy = "softmax by rows"

    def work(self, softmax: Softmax) -> Size:
        return softmax.row.extent * softmax.column.extent * COST_OF_A_SCORE

    def emit(self, code: CodeWriter, softmax: Softmax) -> None:
        """A few short rows go through each pass together, so that their latencies overlap."""
        length, dtype = softmax.column.extent, softmax.score.dtype
        block = maximum(minimum(_BLOCK // maximum(length, 1), _MOST_ROWS), 1)
        pitch = round_up(length, code.lanes) + code.wide
        powers, figures = code.scratch(dtype, block * pitch), code.scratch(dtype, _MOST_ROWS)
        rows = code.shared([], softmax.row.extent, split_runs=True)
        with rows as (_, start, count), code.loop(ceildiv(count, block)) as number:
            first = code.index(start + number * block)
            height = code.index(minimum(block, count - number * block))

            def score(row: Size, j: Size) -> Expr:
                return substitute(softmax.score, {softmax.row: first + row, softmax.column: j})

            with code.loop(height) as i:
                peak = store_scores(code, powers + i * pitch, length, functools.partial(score, i))
                code.store(figures[i], peak)
            with code.loop(height) as i:
                result = substitute(softmax.store, {softmax.row: first + i, softmax.column: 0})
                following = score(minimum(i + block, softmax.row.extent - 1 - first), 0)
                upcoming = [
                    x
                    for x in (Read.of(result), *reads(following)[:1])
                    if not reads((x.pointer, x.offset))
                ]
                total = exponentiate(code, powers + i * pitch, length, figures[i], upcoming)
                code.store(figures[i], 1.0 / total)
            with code.loop(height) as i:
                scale = code.variable(figures[i])
                for j in code.vectors(length):
                    at = {softmax.row: first + i, softmax.column: j}
                    finish(code, softmax, at, powers[i * pitch + j] * scale)


def store_scores(
    code: CodeWriter, row: Pointer, length: Size, score: Callable[[Size], Expr]
) -> Expr:
    """Stores a row of scores and returns the largest. The row needs room for `code.wide` more."""
    lane, lowest = code.lane(length, 2 * code.lanes), const(-math.inf, row.dtype)
    largest = code.variable(lowest, lane)
    for j in code.masked_vectors(length, lane):
        value = code.variable(score(j))
        code.store(row[j], value)
        code.assign(largest, apply("max_of_numbers", value, largest))  # a NaN shows in the sum
    code.store(row[length + code.lane(length, code.wide)], lowest)
    return code.across("max_of_numbers", largest)


def exponentiate(
    code: CodeWriter,
    row: Pointer,
    length: Size,
    peak: Expr,
    upcoming: Sequence[Expr] = (),
) -> Expr:
    """Sets a row of scores to exp(score - peak), and returns their sum.

    Meanwhile it fetches rows of the same length, which start at the `upcoming` elements.
    """
    lane, peak = code.lane(length, code.wide), code.variable(peak)
    width = code.width_of(lift(lane))
    starts = [Pointer(code.index(address_of(each)), each.dtype) for each in upcoming]
    total = code.variable(const(0, row.dtype), lane)
    for j in code.masked_vectors(round_up(length, width), lane):
        for first in starts:
            for line in range(
                0, width * np.dtype(first.dtype).itemsize, code.target.cache_line_bytes
            ):
                code.prefetch((first + substitute(j, {lane: 0})).address + line)
        power = code.variable(apply("exp_nonpositive", row[j] - peak))
        code.store(row[j], power)
        code.assign(total, total + power)
    return code.across("add", total)
