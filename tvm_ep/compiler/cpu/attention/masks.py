"""Finds the keys that a mask hides, from the scores' own expression, so its spelling is no matter.

A mask adds a large negative number or selects one. A product of a query and a key has a bound, so
the scores have one too, and where that lies far below a row's peak, the weight is exactly zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.matmul.panels import Matrix
from tvm_ep.compiler.ir.attention import Attention
from tvm_ep.compiler.ir.expr import (
    Expr,
    Guarded,
    Operation,
    accumulator,
    apply,
    const,
    larger,
    lift,
    operands_of,
    where,
)
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.term import parts, substitute, walk

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

UNDERFLOW = -750.0
"""The exponential of less is zero, even in float64."""

_MONOTONIC = {"add", "sub", "mul", "neg", "tanh", "min", "max"}  # in one operand at a time


def may_hide_keys(step: Attention) -> bool:
    """Whether the scores depend on the key's place, in a way that `hidden_tail` can bound."""
    raw = accumulator(step.score.dtype)
    if step.key not in step.score.axes:
        return False
    return _is_monotonic(step.score, raw) and _keeps_zero(step.probability, raw)


def _moving_operands(value: Expr, raw: Expr) -> list[Expr] | None:
    """The operands that depend on the raw product, or None if it is not monotonic in them."""
    operands = [each for each in parts(value) if raw in walk(each)]
    match value:
        case Guarded(condition=condition) | Operation("select", (condition, _, _)):
            is_monotonic = condition not in operands
        case Operation("div", (_, divisor)):
            is_monotonic = divisor not in operands
        case _:
            is_monotonic = len(operands) == 1 and bool(operands_of(value, *_MONOTONIC))
    return operands if is_monotonic else None


def _is_monotonic(value: Expr, raw: Expr) -> bool:
    if value is raw or raw not in walk(value):
        return True
    moving = _moving_operands(value, raw)
    return moving is not None and all(_is_monotonic(each, raw) for each in moving)


def steepness(step: Attention) -> Expr | None:
    """The most by which a score moves when its product moves by 1, if one number bounds that."""
    raw = accumulator(step.score.dtype)

    def of(value: Expr) -> Expr | None:
        if value is raw:
            return const(1, raw.dtype)
        moving = _moving_operands(value, raw) or []
        slopes = [slope for slope in map(of, moving) if slope is not None]
        if not slopes or len(slopes) < len(moving):
            return None
        if isinstance(value, Operation) and value.name in ("mul", "div"):
            (factor,) = (each for each in value.operands if each not in moving)
            return None if step.key in factor.axes else apply(value.name, slopes[0], abs(factor))
        return functools.reduce(larger, slopes)

    return of(step.score)


def _keeps_zero(value: Expr, raw: Expr) -> bool:
    if choice := operands_of(value, "select"):
        return all(_keeps_zero(side, raw) for side in choice[1:])
    return value is raw or value is const(0, raw.dtype)


def largest_magnitude(code: CodeWriter, matrix: Matrix) -> Expr:
    """The matrix's largest magnitude, or NaN if it has one, whose bits are larger still."""
    dtype = "float64" if matrix.element.dtype == "float64" else "float32"
    bits = dtype.replace("float", "int")
    outer, inner = (matrix.depth, matrix.column)[:: -1 if matrix.is_transposed else 1]
    lane = code.lane(inner.extent, 2 * code.lanes)
    largest = code.variable(const(0, bits), lane)
    with code.loop(outer.extent) as i:
        for j in code.masked_vectors(inner.extent, lane):
            element = substitute(matrix.element, {outer: i, inner: j}).astype(dtype)
            code.assign(largest, larger(largest, abs(element).reinterpret(bits)))
    return code.across("max", largest).reinterpret(dtype)


def hidden_tail(
    code: CodeWriter, score: Callable[[Expr, Size, Size], Expr], bound: Expr, rows: Size, keys: Size
) -> tuple[Expr, Expr]:
    """Where the keys start that are masked for all the rows, and the most that they could score.

    `score` takes a product, a row and a key. No product is beyond `bound`, whose being infinite or
    NaN keeps all keys.
    """
    lowest, lane = const(-math.inf, bound.dtype), code.lane(code.lanes, code.lanes)
    start, highest = code.variable(lift(keys)), code.variable(lowest)
    is_hidden = code.variable(bound < math.inf)
    with code.repeat(is_hidden & (start > code.lanes)):
        end = code.integer(start)
        first = code.index((end - 1) // code.lanes * code.lanes)
        tops = code.variable(lowest, lane)
        with code.loop(rows) as row:
            for j in code.masked_vectors(end - first, lane):
                extremes = (score(product, row, first + j) for product in (bound, -bound))
                code.assign(tops, larger(tops, larger(*extremes)))
        top = code.across("max", tops)
        code.assign(is_hidden, top < UNDERFLOW)
        code.assign(start, where(is_hidden, first, start))
        code.assign(highest, where(is_hidden, larger(highest, top), highest))
    return start, highest
