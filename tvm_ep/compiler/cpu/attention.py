"""softmax(Q K) V as one kernel, a few queries at a time, so that the scores stay in the cache."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.microkernel import Tile, point_at_rows
from tvm_ep.compiler.cpu.pieces import finish
from tvm_ep.compiler.cpu.softmax import COST_OF_A_SCORE, exponentiate, store_scores
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.cpu.transposing import can_transpose, transpose_strip
from tvm_ep.compiler.ir.attention import Attention
from tvm_ep.compiler.ir.axes import is_dense_along
from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    Pointer,
    accumulator,
    address_of,
    apply,
    below,
    by_reciprocals,
    const,
    fill,
    guarded,
    lift,
    where,
)
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_QUERY_BLOCK = 24
_COST_OF_PACKING = 16  # in queries


@dataclass(frozen=True)
class BlockedAttention(Attention, TiledKernel):
    key_tile: Tile | None = None
    value_tile: Tile | None = None
    query_block: int = 0

    @property
    def work(self) -> Size:
        scores = self.head.extent * (self.query.extent + _COST_OF_PACKING) * self.key.extent
        return scores * (self.depth.extent + self.feature.extent + COST_OF_A_SCORE)

    @property
    def workload(self) -> str:
        extents = {"queries": self.query, "keys": self.key, "k": self.depth, "v": self.feature}
        return describe("attention", self.keys.dtype, **extents)

    def scheduled(self, target: Target, knobs: Knobs) -> BlockedAttention:
        dtype = self.keys.dtype
        return dataclasses.replace(
            self,
            key_tile=Tile.choose(target, dtype, self.key.extent, knobs.get("vectors")),
            value_tile=Tile.choose(target, dtype, self.feature.extent),
            query_block=knobs.get("query_block", _QUERY_BLOCK),
        )

    def emit(self, code: CodeWriter) -> None:
        key_tile, value_tile, dtype = self.key_tile, self.value_tile, self.keys.dtype
        assert key_tile is not None
        assert value_tile is not None
        block, length, depth = self.query_block, self.key.extent, self.depth.extent
        padded = round_up(length, key_tile.width)
        features = round_up(self.feature.extent, value_tile.width)
        pitch = padded + code.wide + code.lanes  # so that the rows do not share cache sets
        keys, values = code.scratch(dtype, padded * depth), code.scratch(dtype, length * features)
        scores, sums = code.scratch(dtype, block * pitch), code.scratch(dtype, block * features)
        peaks, scales = code.scratch(dtype, block), code.scratch(dtype, block)
        query_rows, score_rows = code.scratch("int64", block), code.scratch("int64", block)
        point_at_rows(code, score_rows, scores, pitch, block)
        blocks = ceildiv(self.query.extent, block)
        with code.shared([self.head.extent], blocks) as ((head,), start, count):
            here = {self.head: head}
            _pack(code, key_tile, keys, substitute(self.keys, here), self.depth, self.key)
            _pack(code, value_tile, values, substitute(self.values, here), self.key, self.feature)
            with code.loop(count, start) as number:
                first = number * block
                rows = code.index(minimum(block, self.query.extent - first))
                with code.loop(rows) as i:
                    at = here | {self.query: first + i, self.depth: 0}
                    code.store(
                        query_rows[i], lift(substitute(address_of(self.queries.element), at))
                    )
                key_tile.multiply_panels(code, query_rows, rows, depth, keys, length, scores, pitch)
                # In two loops, so that one row's chain of latencies overlaps the next one's.
                with code.loop(rows) as i:
                    at = here | {self.query: first + i}
                    code.store(peaks[i], self._score(code, scores + i * pitch, at))
                with code.loop(rows) as i:
                    at = here | {self.query: first + i}
                    code.store(scales[i], self._weigh(code, scores + i * pitch, peaks[i], at))
                value_tile.multiply_panels(
                    code, score_rows, rows, length, values, self.feature.extent, sums, features
                )
                with code.loop(rows) as i:
                    for j in code.vectors(self.feature.extent):
                        at = here | {self.query: first + i, self.feature: j}
                        finish(code, self, at, sums[i * features + j] * scales[i])

    def _score(self, code: CodeWriter, row: Pointer, at: Mapping[Axis, Size]) -> Expr:
        """Turns a row of products into scores. Returns the largest."""

        def score(j: Size) -> Expr:
            return fill(substitute(by_reciprocals(self.score), {**at, self.key: j}), row[j])

        return store_scores(code, row, self.key.extent, score)

    def _weigh(self, code: CodeWriter, row: Pointer, peak: Expr, at: Mapping[Axis, Size]) -> Expr:
        """Turns a row of scores into weights. Returns the factor that they still lack."""
        length, one, plain = self.key.extent, const(1, row.dtype), accumulator(row.dtype)
        scale = exponentiate(code, row, length, peak)
        if self.probability is plain:
            return guarded(below(0, length), scale, one)
        factor = code.variable(scale)
        # PyTorch zeroes the NaN of a row that is wholly masked. Other rows need no pass for that.
        only_mends = self.probability is where(apply("is_nan", plain), 0, plain)
        with code.when(~((scale > 0) & (scale < math.inf)) if only_mends else TRUE):
            for j in code.vectors(length):
                probability = substitute(self.probability, {**at, self.key: j})
                code.store(row[j], fill(probability, row[j] * scale))
            code.assign(factor, one)
        return factor


def _pack(
    code: CodeWriter, tile: Tile, panels: Pointer, element: Expr, step: Axis, column: Axis
) -> None:
    """Columns past the end repeat the last one, or are zero. Their results are never read."""
    is_transposed = is_dense_along(element, step) and not is_dense_along(element, column)
    with code.loop(ceildiv(column.extent, tile.width)) as panel:

        def place(i: Size, j: Size) -> Expr:
            return panels[(panel * step.extent + i) * tile.width + j]

        if is_transposed and can_transpose(element):
            i, j = Axis(step.extent), Axis(tile.width)
            position = minimum(panel * tile.width + j, column.extent - 1)
            with code.loop(ceildiv(step.extent, code.lanes)) as strip:
                value = substitute(element, {step: i, column: position})
                transpose_strip(code, place(i, j), value, i, j, strip)
            return
        with code.loop(step.extent) as row:
            for lane in code.vectors(tile.width, tile.lanes):
                position = panel * tile.width + lane
                given = substitute(element, {step: row, column: position})
                code.store(place(row, lane), guarded(below(position, column.extent), given, 0))
