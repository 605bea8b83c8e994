"""Rounds rows of float32 to the narrow format that an instruction takes, a block at a time.

8 bits: a block's largest element becomes 127, as in ORT. 16 bits: its length is kept under the
square root of 2**31, as is that of a block of weights, so that no sum of their products overflows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel
from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import (
    ROUNDER,
    Expr,
    Pointer,
    accumulator,
    address_of,
    apply,
    below,
    clamp,
    const,
    fma,
    guarded,
    larger,
    lift,
    reduce,
    smaller,
    where,
)
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, product, round_up, unravel
from tvm_ep.compiler.ir.tensors import compute, replaced
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_AN_ELEMENT = 16  # in multiply-adds
_ORDINARY = 2.0**50  # and its reciprocal: the magnitudes whose squares can be summed
_RESCALING = 2.0**80  # brings any other among those


def longest(block: int) -> float:
    """The length to which a block is scaled for 16 bits. Rounding adds at most the rest."""
    return 46339 - math.sqrt(block) / 2


def bfloat16_bits(x: Expr) -> Expr:
    bits = x.reinterpret("int32")
    nearest = bits + 0x7FFF + (bits >> 16 & 1)
    return (where(apply("is_nan", x), -1, nearest) >> 16).astype("uint16")


def round_row(
    code: CodeWriter,
    arithmetic: Arithmetic,
    source: Size,
    depth: int,
    destination: Size,
    factors: Row | None = None,
) -> None:
    """Between two addresses. It writes `arithmetic.steps(depth)` whole steps.

    The row is first multiplied by the `factors` that were taken out of balanced weights.
    """
    more = [address_of(factors.element)] if factors else []
    code.call(_RoundRow(arithmetic, depth, bool(more)), source, destination, *more)


def rounded(
    x: Tensor,
    axis: int,
    groups: Size,
    depth: int,
    arithmetic: Arithmetic,
    factors: Callable[[Shape, Size], Row] | None = None,
) -> Tensor:
    """Along that axis, x has `groups` rows. Without factors, all its readers share the result.

    `factors` takes the index in x of a row's start, and the row's group.
    """

    def make() -> Tensor:
        if arithmetic.block:
            return _in_blocks(x, axis, groups, depth, arithmetic, factors)
        length = round_up(depth, arithmetic.step_depth)

        def element(*index: Size) -> Expr:
            if length == depth:
                return bfloat16_bits(x[index])
            group, k = unravel(index[axis], (groups, length))
            value = x[replaced(index, axis, group * depth + k)]
            return bfloat16_bits(guarded(below(k, depth), value, 0))

        return compute(replaced(x.shape, axis, groups * length), element)

    return current().once((x, axis, depth, arithmetic, factors), make)


def _in_blocks(
    x: Tensor,
    axis: int,
    groups: Size,
    depth: int,
    arithmetic: Arithmetic,
    factors: Callable[[Shape, Size], Row] | None,
) -> Tensor:
    length = arithmetic.steps(depth) * arithmetic.row_step_bytes // 4
    y = Tensor(replaced(x.shape, axis, groups * length), "int32")
    outer = (*replaced(x.shape, axis), groups)
    row, word, k = Axis(product(outer)), Axis(length), Axis(depth)
    *index, group = unravel(row, outer)
    store = y[(*index[:axis], group * length + word, *index[axis:])]
    source = Row(x[(*index[:axis], group * depth + k, *index[axis:])], k)
    own = factors and factors((*index[:axis], 0, *index[axis:]), group)
    current().add(
        RoundedRows(store, accumulator("int32"), row, word, source, depth, arithmetic, own)
    )
    return y


@dataclass(frozen=True)
class RoundedRows(Kernel):
    row: Axis
    word: Axis
    source: Row
    depth: int
    arithmetic: Arithmetic
    factors: Row | None

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.word

    @property
    def work(self) -> Size:
        return self.row.extent * self.depth * _COST_OF_AN_ELEMENT

    def emit(self, code: CodeWriter) -> None:
        rows = code.shared([], self.row.extent, split_runs=True)
        with rows as (_, start, count), code.loop(count, start) as row:
            at = {self.row: row, self.word: 0, self.source.axis: 0}
            source, store, factors = substitute((self.source.element, self.store, self.factors), at)
            round_row(
                code, self.arithmetic, address_of(source), self.depth, address_of(store), factors
            )


@dataclass(frozen=True)
class _RoundRow:
    arithmetic: Arithmetic
    depth: int
    has_factors: bool

    def emit(self, code: CodeWriter, source: Size, destination: Size, factors: Size = 0) -> None:
        way, row = self.arithmetic, Pointer(source, "float32")
        if not way.block:
            halves = Pointer(destination, "uint16")
            for k in code.vectors(self.depth):
                code.store(halves[k], bfloat16_bits(row[k]))
            if self.depth % 2:
                code.store(halves[self.depth], const(0, "uint16"))
            return

        def element(k: Size) -> Expr:
            return row[k] * Pointer(factors, "float32")[k] if self.has_factors else row[k]

        whole, rest = divmod(self.depth, way.block)
        copy = code.on_stack("float32", way.block)
        with code.loop(way.steps(self.depth)) as step:
            start = code.variable(lift((row + step * way.block).address))
            if self.has_factors:
                with code.when(below(step, whole)):
                    for k in code.vectors(way.block):
                        code.store(copy[k], element(step * way.block + k))
                    code.assign(start, lift(copy.address))
            if rest:
                with code.when(below(whole - 1, step)):
                    for k in code.vectors(way.block):
                        code.store(
                            copy[k], guarded(below(k, rest), element(whole * way.block + k), 0)
                        )
                    code.assign(start, lift(copy.address))
            block = destination + step * way.row_step_bytes
            if way.row_values == "int16":
                self._to_halves(code, start, copy, block)
            else:
                self._to_bytes(code, Pointer(code.integer(start), "float32"), block)

    def _measure(self, code: CodeWriter, block: Pointer) -> tuple[Expr, Expr]:
        """Its largest magnitude, among which NaN counts, and its length."""
        lane = code.lane(self.arithmetic.block, 2 * code.lanes)
        bits = code.variable(const(0, "int32"), lane)
        squares = code.variable(const(0, "float32"), lane)
        for k in code.masked_vectors(self.arithmetic.block, lane):
            x = code.variable(block[k])
            code.assign(bits, larger(bits, abs(x).reinterpret("int32")))
            code.assign(squares, fma(x, x, squares))
        largest = code.across("max", bits).reinterpret("float32")
        return largest, apply("sqrt", code.across("add", squares))

    def _by_magnitude(
        self, code: CodeWriter, block: Pointer
    ) -> tuple[Expr, Callable[[Expr], Expr]]:
        """The scale, and what counts an element in steps of it."""
        largest = code.variable(self._measure(code, block)[0])
        factor = code.variable(where(127.0 / largest < math.inf, 127.0 / largest, 0.0))
        return largest / 127.0, lambda x: x * factor

    def _by_range(self, code: CodeWriter, block: Pointer) -> tuple[Expr, Callable[[Expr], Expr]]:
        """As DynamicQuantizeLinear does, less the zero point."""
        count = [self.arithmetic.block]
        low = code.variable(smaller(reduce("min", count, lambda k: block[k]), 0))
        high = code.variable(larger(reduce("max", count, lambda k: block[k]), 0))
        scale = code.variable(where(high.equals(low), 1, (high - low) / 255.0))
        zero = code.variable(apply("round", -low / scale))
        return scale, lambda x: clamp(x / scale, -zero, 255.0 - zero)

    def _to_bytes(self, code: CodeWriter, block: Pointer, destination: Size) -> None:
        way = self.arithmetic
        rule = self._by_magnitude if way.row_values == "int8" else self._by_range
        scale, in_steps = rule(code, block)
        width = max(code.lanes, way.per_word)
        lane = code.lane(way.block, width)
        total = code.variable(const(0, "int32"), lane)
        # Each part of a panel's word meets the elements that it was taken with.
        order = [p + e * way.parts for p in range(way.parts) for e in range(way.dot.group)]
        picks = [start + i for start in range(0, width, way.per_word) for i in order]
        for k in code.masked_vectors(way.block, lane):
            bits = (in_steps(block[k]) + ROUNDER).reinterpret("int32")
            codes = code.variable(bits - const(ROUNDER, "float32").reinterpret("int32"))
            code.assign(total, total + codes)
            ordered = code.shuffle(codes, codes, picks)
            code.store(Pointer(destination, way.dot.left)[k], ordered.astype(way.dot.left))
        trailer = Pointer(destination + way.row_codes_bytes, "float32")
        code.store(trailer[0], scale)
        if way.zero is None:
            code.store(trailer[1], (-code.across("add", total)).astype("float32"))
        elif way.zero:
            code.store(trailer[1], (code.across("add", total) * -way.zero).reinterpret("float32"))

    def _to_halves(self, code: CodeWriter, start: Expr, copy: Pointer, destination: Size) -> None:
        way, block = self.arithmetic, Pointer(code.integer(start), "float32")
        largest, length = code.variables(self._measure(code, block))
        unit = code.variable(const(1, "float32"))
        with code.when(~(largest < _ORDINARY) | ((largest > 0) & (largest < 1 / _ORDINARY))):
            # Beside an infinity nothing else counts, so it becomes the unit.
            is_finite = largest < math.inf
            finite = where(largest > 1, const(_RESCALING, "float32"), 1 / _RESCALING)
            code.assign(unit, where(is_finite, finite, largest))
            for k in code.vectors(way.block):
                sign = where(abs(block[k]) < math.inf, 0.0, apply("copysign", 1.0, block[k]))
                code.store(copy[k], where(is_finite, block[k] / unit, sign))
            code.assign(start, lift(copy.address))
            for variable, value in zip((largest, length), self._measure(code, copy), strict=True):
                code.assign(variable, value)
        step = code.variable(larger(length * (1 / longest(way.block)), largest * (1 / 32767)))
        factor = code.variable(where(step > 0, 1.0 / step, 0.0))
        block = Pointer(code.integer(start), "float32")
        for k in code.vectors(way.block, 2 * code.lanes):
            bits = fma(block[k], factor, ROUNDER).reinterpret("int32")
            code.store(Pointer(destination, "int16")[k], bits.astype("int16"))
        code.store(Pointer(destination + way.row_codes_bytes, "float32")[0], step * unit)
