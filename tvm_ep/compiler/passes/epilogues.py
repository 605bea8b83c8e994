"""Fuses the pointwise steps that follow a matrix product, or a kernel like it, into its store."""

import dataclasses
from collections.abc import Sequence

from tvm_ep.compiler.ir.expr import Expr, Load, reductions
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.term import rewrite
from tvm_ep.compiler.passes.uses import (
    MOST_DIVISIONS,
    MOST_OPERATIONS,
    Uses,
    count_divisions,
    count_operations,
    joined,
    value_at,
)

_LONGEST = 40  # steps in an epilogue


def fuse_epilogues(graph: Graph) -> None:
    uses = Uses(graph)
    replaced: dict[Step, Step | None] = {}
    for step in graph.steps:
        if step.computation.takes_epilogue:
            absorbed, fused = with_epilogue(step, uses, replaced)
            # It runs where its last step did, by when all that the epilogue reads is ready.
            replaced |= dict.fromkeys(absorbed[:-1]) | {absorbed[-1]: fused}
    graph.replace(replaced)


def with_epilogue(
    start: Step, uses: Uses, taken: dict[Step, Step | None]
) -> tuple[list[Step], Step]:
    """The steps that become one, `start` first, and that one. None of them is among the `taken`.

    It follows the readers in order, and ends at the last one that leaves a single live result.
    """
    members: dict[Tensor, tuple[Load, Expr]] = {
        start.writes[0]: (Load.of(start.computation.store), start.computation.value)
    }
    steps, best = [start], ([start], start)
    waiting = set(uses.readers[start.writes[0]])
    while waiting and len(steps) <= _LONGEST and steps[-1].writes[0] not in uses.pinned:
        step = min(waiting, key=uses.position.__getitem__)
        is_pointwise = isinstance(step.computation, Loops) and uses.writes_alone(step)
        if step in taken or step.branch != start.branch or not is_pointwise:
            break
        index = _position(step, members)
        if index is None:
            break
        result = step.writes[0]
        value = members[step.reads[0]][1] if step.inverse else _value(step, index, members)
        if (
            count_operations(value) > MOST_OPERATIONS
            or count_divisions(tuple(index)) > MOST_DIVISIONS
        ):
            break
        members[result] = Load.of(result[index]), value
        steps.append(step)
        waiting.remove(step)
        # A trailing view costs nothing where it is, unless it would be a copy into an output.
        if not waiting and (not step.inverse or result in uses.pinned):
            fused = dataclasses.replace(start.computation, store=result[index], value=value)
            best = steps.copy(), dataclasses.replace(start, computation=fused, nodes=joined(*steps))
        waiting.update(uses.readers[result])
    return best


def _position(step: Step, members: dict[Tensor, tuple[Load, Expr]]) -> Sequence[Size] | None:
    """The one element of the step's result that the kernel's current element goes into."""
    if step.inverse:
        return step.inverse(members[step.reads[0]][0].index)
    own_index = step.computation.result_index
    found = set()
    for load in loads(step.computation.value):
        if load.tensor in members:
            if load.index != own_index or load.tensor.shape != step.writes[0].shape:
                return None
            found.add(members[load.tensor][0].index)
    return found.pop() if len(found) == 1 and not reductions(step.computation.value) else None


def _value(step: Step, index: Sequence[Size], members: dict[Tensor, tuple[Load, Expr]]) -> Expr:
    def replace(term: object, _: object) -> Expr | None:
        return (
            members[term.tensor][1] if isinstance(term, Load) and term.tensor in members else None
        )

    return rewrite(value_at(step, index), replace)
