"""Softmax along the last axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel
from tvm_ep.compiler.cpu.pieces import finish
from tvm_ep.compiler.ir.attention import Softmax
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, const
from tvm_ep.compiler.ir.sizes import Axis, Size, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

COST_OF_A_SCORE = 32  # in multiply-adds


@dataclass(frozen=True)
class RowSoftmax(Softmax, Kernel):
    @property
    def work(self) -> Size:
        return self.row.extent * self.column.extent * COST_OF_A_SCORE

    def emit(self, code: CodeWriter) -> None:
        length = self.column.extent
        powers = code.scratch(self.score.dtype, length + code.wide)
        rows = code.shared([], self.row.extent, split_runs=True)
        with rows as (_, start, count), code.loop(count, start) as row:
            score = substitute(self.score, {self.row: row})
            peak = store_scores(code, powers, length, lambda j: substitute(score, {self.column: j}))
            scale = code.variable(1.0 / exponentiate(code, powers, length, peak))
            for j in code.vectors(length):
                finish(code, self, {self.row: row, self.column: j}, powers[j] * scale)


def store_scores(
    code: CodeWriter, row: Pointer, length: Size, score: Callable[[Size], Expr]
) -> Expr:
    """Returns the largest. The row needs room for `code.wide` more, which count for nothing."""
    lane = code.lane(length, 2 * code.lanes)
    largest = code.variable(const(-math.inf, row.dtype), lane)
    for j in code.masked_vectors(length, lane):
        value = code.variable(score(j))
        code.store(row[j], value)
        code.assign(largest, apply("max_of_numbers", value, largest))  # a NaN shows in the sum
    code.store(row[length + code.lane(length, code.wide)], const(-math.inf, row.dtype))
    return code.across("max_of_numbers", largest)


def exponentiate(code: CodeWriter, row: Pointer, length: Size, peak: Expr) -> Expr:
    """Sets a row of scores to exp(score - peak). Returns their sum."""
    lane, peak = code.lane(length, code.wide), code.variable(peak)
    width = lane.extent if isinstance(lane, Axis) else 1
    total = code.variable(const(0, row.dtype), lane)
    for j in code.masked_vectors(round_up(length, width), lane):
        power = code.variable(apply("exp_nonpositive", row[j] - peak))
        code.store(row[j], power)
        code.assign(total, total + power)
    return code.across("add", total)
