"""softmax(Q K) V as one kernel, a few queries at a time, so that the scores stay in the cache."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Knobs, Schedule, describe
from tvm_ep.compiler.cpu.attention.masks import (
    UNDERFLOW,
    hidden_tail,
    largest_magnitude,
    may_hide_keys,
    steepness,
)
from tvm_ep.compiler.cpu.attention.operands import KeysOrValues, Tiles, group_of
from tvm_ep.compiler.cpu.attention.softmax import COST_OF_A_SCORE, exponentiate, store_scores
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats.format import RowTable
from tvm_ep.compiler.cpu.matmul.operands import Range, Rows, point_at_rows
from tvm_ep.compiler.cpu.matmul.panels import Matrix
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.cpu.teams import Team, in_teams
from tvm_ep.compiler.ir.attention import Attention
from tvm_ep.compiler.ir.expr import (
    FALSE,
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
    larger,
    lift,
    operands_of,
    reduce,
    where,
)
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    axes_of,
    ceildiv,
    maximum,
    minimum,
    round_up,
)
from tvm_ep.compiler.ir.term import substitute, walk

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_QUERY_BLOCK = 24
_FEW_QUERIES = 12  # up to here, packing the keys and values costs more than it saves
_COST_OF_READING = 8  # the keys and values, in queries
_KEYS_OF_A_MEMBER = 256  # for which it pays to wait for the rest of a team
_SCORE, _EXPONENTIATE, _MIX, _FINISH, _ROUNDS = range(5)
# Of the ceiling on the error, as standard deviations. Together they stay five of them below it.
_SHARE_OF_SCORES, _SHARE_OF_SUMS = 0.3, 0.16


def kernel_for(step: Attention) -> Kernel:
    extents = {"queries": step.query, "keys": step.key, "k": step.depth, "v": step.feature}
    target, knobs = current_target(), Knobs.of(describe("attention", step.score.dtype, **extents))
    block, few = knobs.get("query_block") or _QUERY_BLOCK, knobs.get("few_queries")
    if few is None:
        few = _FEW_QUERIES if group_of(step.query.extent) > 1 else _FEW_QUERIES // 2
    tiles = Tiles.for_keys(step, target, knobs.get("vectors")), Tiles.for_values(step, target)
    few = min(few, block)
    may_skip = below(few, step.query.extent) is not FALSE and may_hide_keys(step)
    kinds = (SkippingAttention, BlockedAttention) if may_skip else (BlockedAttention,)
    return knobs.choose(kind(*tiles, block, few).offered_for(step) for kind in kinds)


@dataclass(frozen=True)
class BlockedAttention(Schedule[Attention]):
    strategy = "all keys"
    key_tiles: Tiles
    value_tiles: Tiles
    query_block: int
    few_queries: int  # up to which the keys and values are read where they lie

    def work(self, step: Attention) -> Size:
        scores = step.head.extent * (step.query.extent + _COST_OF_READING) * step.likely_keys
        return scores * (step.depth.extent + step.feature.extent + COST_OF_A_SCORE)

    def most_tasks(self, step: Attention) -> Size:
        blocks = ceildiv(step.query.extent, self.query_block)
        return step.head.extent * maximum(blocks, self._largest_team(step))

    def _largest_team(self, step: Attention) -> Size:
        """A few queries may have too few heads for the tasks. Then a team shares a head's keys."""
        are_few = minimum(maximum(self.few_queries + 1 - step.query.extent, 0), 1)
        return are_few * (step.likely_keys // _KEYS_OF_A_MEMBER)

    def emit(self, code: CodeWriter, step: Attention) -> None:
        blocks = ceildiv(step.query.extent, self.query_block)
        with (
            in_teams(code, step.head.extent, self._largest_team(step), _ROUNDS) as team,
            code.shared([step.head.extent], blocks) as ((head,), start, count),
        ):
            writer = _HeadWriter(code, team, substitute(step, {step.head: head}), self)
            writer.prepare(start * self.query_block, count * self.query_block)
            with code.loop(count, start) as block:
                writer.attend(block * self.query_block)


@dataclass(frozen=True)
class SkippingAttention(BlockedAttention):
    """It leaves out the last keys once a bound on their scores shows that they weigh nothing."""

    strategy = "skipped keys"


@dataclass(frozen=True)
class _Block:
    """Some queries, and the range of keys that holds all that they see."""

    first_query: Size
    rows: Size
    first_key: Size
    keys: Size


class _HeadWriter:
    """Writes the code for some of the queries of one head."""

    def __init__(
        self, code: CodeWriter, team: Team, step: Attention, schedule: BlockedAttention
    ) -> None:
        self.code, self.team, self.step, self.schedule = code, team, step, schedule
        self.dtype, block = step.score.dtype, schedule.query_block
        keys = Matrix(step.keys, step.depth, step.key)
        values = Matrix(step.values, step.key, step.feature)
        self.keys = KeysOrValues(code, step, keys, schedule.key_tiles, block, schedule.few_queries)
        self.values = KeysOrValues(
            code, step, values, schedule.value_tiles, block, schedule.few_queries
        )
        self.packed_keys: Range = 0, 0
        self.unit = math.lcm(self.keys.column_unit, self.values.depth_unit)  # of a range of keys
        spare = max(self.keys.column_unit, self.values.depth_unit) + code.wide
        # An odd number of vectors, so that the rows do not share cache sets.
        self.pitch = round_up(step.key.extent + spare, 2 * code.lanes) + code.lanes
        self.features = round_up(step.feature.extent, self.values.column_unit)
        self.scores = code.scratch(self.dtype, block * self.pitch)
        self.sums = code.scratch(self.dtype, block * self.features)
        self.peaks, self.totals, self.scales = (code.scratch(self.dtype, block) for _ in range(3))
        self.query_rows, self.score_rows = (code.scratch("int64", block) for _ in range(2))
        self.largest_key = code.variable(const(-1, self.dtype))  # until it is needed

    def _block(self, first_query: Size, most_rows: Size) -> _Block:
        code, step = self.code, self.step
        rows = code.index(minimum(most_rows, step.query.extent - first_query))

        def extreme(kind: str, limit: Size) -> Size:
            if step.query not in axes_of(limit):
                return code.index(limit)
            return code.integer(
                reduce(
                    kind, [rows], lambda i: lift(substitute(limit, {step.query: first_query + i}))
                )
            )

        first = code.index(extreme("min", step.first_key) // self.unit * self.unit)
        keys = code.index(maximum(extreme("max", step.end_key) - first, 0))
        return _Block(first_query, rows, first, keys)

    def prepare(self, first_query: Size, most_rows: Size) -> None:
        """Notes the keys and values that those queries see, and rounds them if that pays."""
        code, step = self.code, self.step
        point_at_rows(code, self.score_rows, self.scores, self.pitch, self.schedule.query_block)
        if self.keys.is_packed is FALSE:
            return
        own = self._block(first_query, most_rows)
        count, unit = own.keys, self.values.depth_unit
        if unit > 1:  # the scale of a block of values must not depend on this task's share
            head = self._block(0, step.query.extent)
            most = maximum(head.first_key + head.keys - own.first_key, 0)
            count = code.index(minimum(round_up(count, unit), most))
        self.packed_keys = own.first_key, count
        self.keys.pack(self.packed_keys)
        self.values.pack(self.packed_keys)

    def attend(self, first_query: Size) -> None:
        code, team, step = self.code, self.team, self.step
        whole = self._block(first_query, self.schedule.query_block)
        block = self._own_part(whole)
        keys = code.variable(lift(block.keys))
        with team.in_round(_SCORE):
            with code.loop(block.rows) as i:
                query = substitute(
                    step.queries.element, {step.query: first_query + i, step.depth: 0}
                )
                code.store(self.query_rows[i], lift(address_of(query)))
            if isinstance(self.schedule, SkippingAttention):
                code.assign(keys, lift(self._score_unmasked(block).keys))
            else:
                self._score(block)
        if isinstance(self.schedule, SkippingAttention):
            block = dataclasses.replace(block, keys=code.integer(keys))
        # In loops of their own, so that one row's chain of latencies overlaps the next one's.
        with team.in_round(_EXPONENTIATE), code.loop(block.rows) as i:
            start, length = self._visible(block, i)
            row, peak = self.scores + (i * self.pitch + start), self._of_team("max", self.peaks, i)
            code.store(self.totals[i], exponentiate(code, row, length, peak))
        with team.in_round(_MIX):
            with code.loop(block.rows) as i:
                code.store(self.scales[i], self._weigh(whole, block, i))
            table = RowTable(self.score_rows, block.rows, block.keys)
            weights, seen = Rows(table, self.sums, self.features), (block.first_key, block.keys)
            self.values.multiply(weights, seen, self.packed_keys, self._allowed_in_sums)
        with team.in_round(_FINISH), code.when(team.is_leader), code.loop(block.rows) as i:
            sums = self.sums + i * self.features
            if team.size != 1:
                with code.loop(team.size - 1, 1) as member:
                    theirs = team.theirs(member, sums)
                    for j in code.vectors(step.feature.extent):
                        code.store(sums[j], sums[j] + theirs[j])
            for j in code.vectors(step.feature.extent):
                at = {step.query: first_query + i, step.feature: j}
                finish(code, step, at, sums[j] * self.scales[i])

    def _own_part(self, whole: _Block) -> _Block:
        """The same queries, and this member's share of their keys."""
        if self.team.size == 1:
            return whole
        first, count = self.team.share(ceildiv(whole.keys, self.unit))
        keys = maximum(minimum(count * self.unit, whole.keys - first * self.unit), 0)
        first_key = self.code.index(whole.first_key + first * self.unit)
        return dataclasses.replace(whole, first_key=first_key, keys=self.code.index(keys))

    def _of_team(self, kind: str, values: Pointer, row: Size) -> Expr:
        """The "max" or "add" of what the members have found for a row."""
        code, team = self.code, self.team
        result = code.variable(team.theirs(0, values)[row])
        if team.size != 1:
            with code.loop(team.size - 1, 1) as member:
                code.assign(result, apply(kind, result, team.theirs(member, values)[row]))
        return result

    def _allowed_in_products(self, block: _Block, row: Size) -> Expr:
        """The error in a row's products by the keys, which becomes a relative one in a weight."""
        slope = substitute(steepness(self.step), {self.step.query: block.first_query + row})
        assert slope is not None
        return self.schedule.key_tiles.ceiling * _SHARE_OF_SCORES / slope

    def _allowed_in_sums(self, row: Size) -> Expr:
        """The error in a row's weighted sums of values, which follows from the largest of them."""
        sums, features = self.sums + row * self.features, self.step.feature.extent
        largest = reduce("max", [features], lambda j: abs(sums[j]))
        return largest * (self.schedule.value_tiles.ceiling * _SHARE_OF_SUMS)

    def _visible(self, block: _Block, row: Size) -> tuple[Size, Size]:
        """The keys that a row sees, as a start among the block's and a length."""
        code, step = self.code, self.step
        limits = step.first_key, step.end_key
        if step.first_key == 0 and step.query not in axes_of(step.end_key):
            return 0, block.keys
        first, end = substitute(limits, {step.query: block.first_query + row})
        skipped = 0 if first == 0 else maximum(first - block.first_key, 0)
        start = code.index(minimum(skipped, block.keys))
        return start, code.index(maximum(minimum(end - block.first_key, block.keys) - start, 0))

    def _score_of(self, block: _Block, product: Expr, row: Size, key: Size) -> Expr:
        at = {self.step.query: block.first_query + row, self.step.key: block.first_key + key}
        return fill(substitute(by_reciprocals(self.step.score), at), product)

    def _sink(self, block: _Block, row: Size) -> Expr | None:
        return substitute(self.step.sink, {self.step.query: block.first_query + row})

    def _score(self, block: _Block) -> None:
        """Leaves each row's scores, and the largest of them."""
        code = self.code
        queries = Rows(
            RowTable(self.query_rows, block.rows, self.step.depth.extent), self.scores, self.pitch
        )
        allowed = functools.partial(self._allowed_in_products, block)
        self.keys.multiply(queries, (block.first_key, block.keys), self.packed_keys, allowed)
        with code.loop(block.rows) as i:
            start, length = self._visible(block, i)
            row = self.scores + (i * self.pitch + start)
            peak = store_scores(
                code, row, length, lambda j: self._score_of(block, row[j], i, start + j)
            )
            sink = self._sink(block, i)
            code.store(self.peaks[i], larger(peak, sink) if sink else peak)

    def _score_unmasked(self, block: _Block) -> _Block:
        """As `_score`, but only up to the last key that matters. Returns that smaller block."""
        code = self.code
        bound = code.variable(const(math.inf, self.dtype))
        corner = self._score_of(block, const(0, self.dtype), block.rows - 1, block.keys - 1)
        with code.when(
            guarded(self.keys.is_packed & below(0, block.keys), corner < UNDERFLOW, FALSE)
        ):
            code.assign(bound, self._bound_on_products(block))
        keys, hidden = hidden_tail(
            code, lambda *args: self._score_of(block, *args), bound, block.rows, block.keys
        )
        # A row that is wholly masked has its peak down there too. Then it takes all the keys.
        is_pending = code.variable(TRUE)
        with code.repeat(is_pending):
            self._score(dataclasses.replace(block, keys=code.integer(keys)))
            lowest = code.variable(reduce("min", [block.rows], lambda i: self.peaks[i]))
            code.assign(is_pending, (keys < block.keys) & ~(hidden - lowest < UNDERFLOW))
            code.assign(keys, where(is_pending, block.keys, keys))
        return dataclasses.replace(block, keys=code.integer(keys))

    def _bound_on_products(self, block: _Block) -> Expr:
        """A bound on the products, or NaN if a value is not finite, which even 0 passes on."""
        code, step = self.code, self.step
        with code.when(self.largest_key < 0):
            key, value = (
                largest_magnitude(code, each.part(self.packed_keys))
                for each in (self.keys, self.values)
            )
            code.assign(self.largest_key, key + value * 0)
        queries = Matrix(step.queries.element, step.depth, step.query)
        largest_query = largest_magnitude(
            code, queries.part(step.query, block.first_query, block.rows)
        )
        terms = lift(step.depth.extent + 1, self.dtype)  # one more covers the rounding
        return largest_query * self.largest_key * terms

    def _weigh(self, whole: _Block, block: _Block, i: Size) -> Expr:
        """Turns a row's exponentials into weights. Returns the factor that they still lack."""
        code, step = self.code, self.step
        start, length = self._visible(block, i)
        row, total = self.scores + i * self.pitch, self._of_team("add", self.totals, i)
        if sink := self._sink(block, i):
            total = total + apply("exp_nonpositive", sink - self._of_team("max", self.peaks, i))
        sees_any = below(0, self._visible(whole, i)[1])
        scale = code.variable(guarded(sees_any, 1.0 / total, 1))
        if step.probability is not accumulator(self.dtype):
            at = {step.query: block.first_query + i}
            probability = substitute(step.probability, at)
            with code.when(_changes_weights(probability, step.key, scale)):
                for j in code.vectors(length):
                    here = substitute(probability, {step.key: block.first_key + start + j})
                    code.store(row[start + j], fill(here, row[start + j] * scale))
                code.assign(scale, const(1, self.dtype))
        end = round_up(block.keys, self.values.depth_unit)
        for first, count in ((0, start), (start + length, end - start - length)):
            if count != 0:
                for j in code.vectors(count):
                    code.store(row[first + j], const(0, self.dtype))
        return scale


def _changes_weights(probability: Expr, key: Axis, scale: Expr) -> Expr:
    """Whether a row needs a pass for `probability`, which mostly zeroes a masked row's NaN."""
    plain = accumulator(scale.dtype)
    choice = operands_of(probability, "select")
    if choice[1:] != (const(0, scale.dtype), plain):
        return TRUE
    condition = choice[0]
    if condition is apply("is_nan", plain):
        return ~((scale > 0) & (scale < math.inf))
    return TRUE if key in condition.axes or plain in walk(condition) else condition
