"""Sizes that a loop's iteration computes, such as the length of one of an EmbeddingBag's bags.

No memory can be planned for a tensor of such a size. So it is never stored: its definition goes
into the steps that read it, where the size is read from the tensor that holds it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tvm_ep.compiler.frontend.ops.operands import supported_if
from tvm_ep.compiler.ir.expr import Expr, as_index, larger
from tvm_ep.compiler.ir.graph import Step, Tensor, current, redirect_loads
from tvm_ep.compiler.ir.loops import Check, Loops
from tvm_ep.compiler.ir.sizes import Size, Sym
from tvm_ep.compiler.ir.term import replace_terms, walk
from tvm_ep.compiler.passes.uses import MOST_OPERATIONS, count_operations, joined, value_at

_REASON = "a shape in its body depends on values computed there, other than by a slice's length"


def dissolve_ragged(
    first_step: int, elements: Mapping[Sym, Expr], results: Sequence[Tensor]
) -> None:
    """Removes those symbols from the current graph's steps. Each stands for a tensor's element."""

    def is_ragged(value: Any) -> bool:
        return any(term in elements for term in walk(value))

    graph = current()
    supported_if(not any(is_ragged(guard.size) for guard in graph.sizes.guards.values()), _REASON)
    supported_if(not any(is_ragged(result.shape) for result in results), _REASON)
    values = {symbol: _as_size(element) for symbol, element in elements.items()}
    definitions: dict[Tensor, Step] = {}
    steps, graph.steps[first_step:] = graph.steps[first_step:], []
    for step in steps:
        read = {tensor: definitions[tensor] for tensor in step.reads if tensor in definitions}
        writes_ragged = any(is_ragged(tensor.shape) for tensor in step.writes)
        if not (read or writes_ragged or is_ragged(step.computation)):
            graph.steps.append(step)
            continue
        supported_if(type(step.computation) in (Loops, Check), _REASON)
        by_definition = {tensor: partial(value_at, source) for tensor, source in read.items()}
        computation = redirect_loads(step.computation, by_definition)
        nodes = joined(*read.values(), step)
        supported_if(count_operations(computation) <= MOST_OPERATIONS, _REASON)
        if writes_ragged:
            supported_if(step.writes[0] not in definitions, _REASON)
            definitions[step.writes[0]] = Step(computation, nodes)
        else:
            graph.steps.append(Step(replace_terms(computation, values), nodes, step.branch))


def _as_size(element: Expr) -> Size:
    """An integer of either sign, from two indices, which are never negative."""
    value = element.astype("int64")
    return as_index(larger(value, 0)) - as_index(larger(-value, 0))
