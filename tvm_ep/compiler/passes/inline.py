"""Computes a tensor inside the kernel that reads it, wherever that repeats no real work.

A reduction goes in too, if it can be hoisted out of the inner loops. That makes one kernel of a
layer norm or an RMS norm, however it was spelt.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tvm_ep.compiler.ir.computation import rows_within
from tvm_ep.compiler.ir.expr import Expr, Guarded, Load, Reduction, operands_of, reductions
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, product, typical
from tvm_ep.compiler.ir.term import Term, parts, rewrite, walk
from tvm_ep.compiler.passes.uses import (
    MOST_DIVISIONS,
    MOST_OPERATIONS,
    Uses,
    count_divisions,
    count_operations,
    is_rearrangement,
    joined,
    value_at,
)

_CHEAP = 6  # terms that may be computed a few times over
_MOST_REPEATS = 3
_COSTLY = ("div", "sqrt", "exp", "log", "tanh", "erf", "sigmoid", "pow")


@dataclass(frozen=True)
class _Context:
    """Where a load stands."""

    loops: frozenset[Axis]
    is_guarded: bool = False


@dataclass(eq=False)
class _Group:
    """A step that stays, and the definitions that have gone into it."""

    root: Step
    terms: int = 0
    members: list[Step] = field(default_factory=list)
    values: dict[Expr, Expr] = field(default_factory=dict)


def inline(graph: Graph) -> None:
    uses = Uses(graph)
    pinned = uses.pinned.union(
        (row.tensor for step in graph.steps for row in rows_within(step.computation)),
        (load.tensor for step in graph.steps for load in loads(step.schedule)),
    )
    accesses_of: dict[Tensor, set[tuple[_Group, Load, _Context]]] = defaultdict(set)
    groups: list[_Group] = []

    def note(group: _Group, value: Any, context: _Context) -> None:
        group.terms += count_operations(value)
        for load, where in _accesses(value, context):
            accesses_of[load.tensor].add((group, load, where))

    for step in reversed(graph.steps):
        accesses = accesses_of[step.writes[0]]
        if uses.is_definition(step) and step.writes[0] not in pinned and _fits(step, accesses):
            for group, load, context in accesses:
                group.members.append(step)
                group.values[load] = value_at(step, load.index)
                note(group, group.values[load], context)
        else:
            groups.append(_Group(step))
            fields = parts(step.computation)
            outside_reductions = walk(fields, lambda term: not isinstance(term, Reduction))
            loops = frozenset(term for term in outside_reductions if isinstance(term, Axis))
            note(groups[-1], fields, _Context(loops))
    graph.steps = [_fused(group) for group in reversed(groups)]


def _accesses(value: Any, context: _Context) -> Iterator[tuple[Load, _Context]]:
    for term in walk(value, lambda term: not isinstance(term, Reduction | Guarded)):
        if isinstance(term, Load):
            yield term, context
        elif isinstance(term, Guarded):
            yield from _accesses(parts(term), _Context(context.loops, is_guarded=True))
        elif isinstance(term, Reduction):
            inner = _Context(term.axes.union(term.over), context.is_guarded)
            yield from _accesses(term.body, inner)


def _fits(step: Step, accesses: set[tuple[_Group, Load, _Context]]) -> bool:
    """Whether a definition is better computed at each of these accesses than stored."""
    groups = {group for group, _, _ in accesses}
    if len(groups) != 1:
        return False
    (group,) = groups
    value = step.computation.value
    if is_rearrangement(value):  # it was not dissolved as a view, so it is there for its order
        return False
    repeats = len({load for _, load, _ in accesses})
    if (
        group.root.branch != step.branch
        or group.terms + repeats * count_operations(value) > MOST_OPERATIONS
    ):
        return False
    if count_divisions(value) and any(
        count_divisions((value, load)) > MOST_DIVISIONS for _, load, _ in accesses
    ):
        return False
    if repeats > 1 and not (repeats <= _MOST_REPEATS and _is_cheap(step)):
        return False
    if reductions(value) and not isinstance(group.root.computation, Loops):
        return False
    return all(_runs_once(step, group, load, context) for _, load, context in accesses)


def _is_cheap(step: Step) -> bool:
    """Whether computing a definition again costs no more than reading it back."""
    value, size = step.computation.value, step.writes[0].size
    is_costly = any(
        isinstance(term, Reduction | Guarded) or operands_of(term, *_COSTLY) for term in walk(value)
    )
    large = sum(load.tensor.size == size for load in loads(value))
    return not is_costly and large <= 1 and count_operations(value) <= _CHEAP


def _runs_once(step: Step, group: _Group, load: Load, context: _Context) -> bool:
    """Whether each element would be computed at most once."""

    def count(axes: frozenset[Axis]) -> int:
        return typical(product(axis.extent for axis in axes))

    kernel, size = group.root.computation, typical(step.writes[0].size)
    if isinstance(kernel, Loops):
        if count(context.loops) <= size or (context.is_guarded and _is_a_part(load, context)):
            # Under a reduction, another would keep the lanes from running along either.
            return not reductions(step.computation.value) or _keeps_order(
                step, kernel, load, context
            )
        is_hoisted = load.axes == set(kernel.axes[: len(load.axes)]) and not context.is_guarded
        return is_hoisted and bool(load.axes) and count(load.axes) <= size
    return set(kernel.nest) <= load.axes and count(load.axes) <= size


def _is_a_part(load: Load, context: _Context) -> bool:
    """Whether a load is one piece of a concatenation or a padding, and so reads nothing twice."""
    index = [i for i in load.index if isinstance(i, Term)]
    shifted = all(len(i.axes) == 1 and _is_shift(i) for i in index if i.axes)
    return shifted and load.axes == context.loops


def _is_shift(index: Any) -> bool:
    (axis,) = index.axes
    rest = index - axis
    return not isinstance(rest, Term) or not rest.axes


def _keeps_order(step: Step, kernel: Loops, load: Load, context: _Context) -> bool:
    """Whether a definition's innermost axis would also be that of the loops that it goes into."""
    if not context.loops <= set(kernel.axes):
        return False
    if not step.computation.nest or context.loops != set(kernel.axes):
        return True
    innermost = load.index[step.computation.result_index.index(step.computation.nest[-1])]
    return isinstance(innermost, Term) and kernel.axes[-1] in innermost.axes


def _fused(group: _Group) -> Step:
    def replace(term: Term, visit: Callable[[Any], Any]) -> Any:
        return visit(group.values[term]) if term in group.values else None

    root, members = group.root, group.members[::-1]
    workload = next((step.workload for step in (root, *members) if step.workload), "")
    computation, nodes = rewrite(root.computation, replace), joined(*members, root)
    return dataclasses.replace(root, computation=computation, nodes=nodes, workload=workload)
