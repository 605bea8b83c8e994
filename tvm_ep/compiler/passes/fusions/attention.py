"""Finds attention however it was spelt, and the query heads that share their keys and values."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from tvm_ep.compiler.ir.attention import Attention, Softmax
from tvm_ep.compiler.ir.expr import Expr, Load
from tvm_ep.compiler.ir.graph import Graph, Step
from tvm_ep.compiler.ir.products import MatMul, Product, as_product
from tvm_ep.compiler.ir.sizes import Axis, Size, ravel, terms_of
from tvm_ep.compiler.ir.tensors import at_load
from tvm_ep.compiler.ir.term import Term, rewrite, substitute
from tvm_ep.compiler.passes.epilogues import with_epilogue
from tvm_ep.compiler.passes.uses import MOST_DIVISIONS, Uses, count_divisions, joined, value_at

_MOST_MEMBERS = 128  # query heads for one key head


def fuse(graph: Graph) -> None:
    _join_products(graph)
    _share_key_heads(graph)


def _join_products(graph: Graph) -> None:
    """A product, a softmax and a product in a row, whatever their epilogues scale and mask."""
    uses = Uses(graph)
    replaced: dict[Step, Step | None] = {}
    for step in graph.steps:
        if step in replaced or not (first := _over_indices(step)):
            continue
        scoring, first = with_epilogue(first, uses, replaced)
        middle = uses.only_reader(first)
        if not (middle and isinstance(middle.computation, Softmax)):
            continue
        weighing, middle = with_epilogue(middle, uses, replaced)
        end = uses.only_reader(middle)
        last = _over_indices(end) if end and end not in replaced else None
        if end and last and (attention := _match(first, middle, last)):
            fused = Step(attention, joined(first, middle, last), last.branch)
            if {*first.writes, *middle.writes}.isdisjoint(fused.reads):
                replaced |= dict.fromkeys([step, *scoring[1:], *weighing]) | {end: fused}
    graph.replace(replaced)


def _over_indices(step: Step) -> Step | None:
    """The step as a `Product`, if it multiplies floats by something other than weights."""
    match step.computation:
        case MatMul(left=a, right=b, exact=None, result=result) if not b.recipe:
            return dataclasses.replace(step, computation=as_product(at_load(a), b, result))
    return None


def _match(first: Step, middle: Step, last: Step) -> Attention | None:
    scores, weights, mix = first.computation, middle.computation, last.computation
    if not (
        isinstance(scores, Product) and isinstance(weights, Softmax) and isinstance(mix, Product)
    ):
        return None
    pairs = {scores.batch: mix.batch, scores.row: mix.row, scores.column: mix.depth}
    dtypes = {scores.left.element.dtype, weights.score.dtype, mix.left.element.dtype}
    if len(dtypes) > 1 or any(ours.extent != theirs.extent for ours, theirs in pairs.items()):
        return None
    score_at = Load.of(substitute(scores.store, pairs))
    row = ravel(score_at.index[:-1], first.writes[0].shape[:-1])
    in_row: dict[Axis, Size] = {weights.row: row, weights.column: mix.depth}
    if not (
        _same_element(substitute(weights.score, in_row), score_at)
        and _same_element(substitute(weights.store, in_row), mix.left.element)
        and weights.column.extent == mix.depth.extent
    ):
        return None
    axes = mix.batch, mix.row, mix.depth, scores.depth, mix.column
    queries, keys, score = substitute((scores.left, scores.right.element, scores.value), pairs)
    functions = score, substitute(weights.value, in_row)
    operands = queries, keys, mix.right.element
    return Attention(mix.store, mix.value, *axes, *operands, *functions, 0, mix.depth.extent)


def _same_element(a: Expr, b: Expr) -> bool:
    if not (isinstance(a, Load) and isinstance(b, Load) and a.tensor is b.tensor):
        return False
    return ravel(a.index, a.tensor.shape) == ravel(b.index, b.tensor.shape)


def _share_key_heads(graph: Graph) -> None:
    """Heads with the same keys and values become one with more queries, which reads them once."""
    uses = Uses(graph)
    for step in graph.rebuilding():
        attention = step.computation
        if isinstance(attention, Attention) and (members := _members(attention, uses)) > 1:
            graph.add(_regrouped(attention, members))
        else:
            graph.steps.append(step)


def _regrouped(attention: Attention, members: int) -> Attention:
    head, query = Axis(attention.head.extent // members), Axis(attention.query.extent * members)
    keys, values = substitute((attention.keys, attention.values), {attention.head: head * members})
    member = Axis(members)  # whose range lets the divisions of the old head cancel
    apart = substitute(attention, {attention.head: head * members + member})
    moved = substitute(apart, {member: query % members, attention.query: query // members})
    return dataclasses.replace(moved, head=head, query=query, keys=keys, values=values)


def _members(attention: Attention, uses: Uses) -> int:
    """How many neighbouring heads read the same memory, through views such as an Expand."""

    def resolve(term: Term, visit: Callable[[Any], Any]) -> Expr | None:
        if not (isinstance(term, Load) and (writers := uses.writers[term.tensor])):
            return None
        if not (uses.is_definition(writers[0]) and isinstance(writers[0].computation.value, Load)):
            return None
        source = value_at(writers[0], term.index)
        return visit(source) if count_divisions(source) <= MOST_DIVISIONS else None

    heads = attention.head.extent
    factor = math.gcd(*terms_of(heads).values())
    for members in range(min(factor, _MOST_MEMBERS), 1, -1):
        if factor % members == 0:
            member = Axis(members)
            at = {attention.head: Axis(heads // members) * members + member}
            operands = rewrite(substitute((attention.keys, attention.values), at), resolve)
            if all(member not in operand.axes for operand in operands):
                return members
    return 1
