"""Computes a tensor inside the kernel that reads it, wherever that repeats no real work.

A reduction goes in too, if it can be hoisted out of the inner loops. That makes one kernel of a
layer norm or an RMS norm, however it was spelt.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tvm_ep.compiler.ir.computation import rows_within
from tvm_ep.compiler.ir.expr import Expr, reductions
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
_COSTLY = {"reduce", "div", "sqrt", "exp", "log", "tanh", "erf", "sigmoid", "pow", "guarded"}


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
        row.element.args[0] for step in graph.steps for row in rows_within(step.computation)
    )
    accesses_of: dict[Tensor, set[tuple[_Group, Expr, _Context]]] = defaultdict(set)
    groups: list[_Group] = []

    def note(group: _Group, value: Any, context: _Context) -> None:
        group.terms += count_operations(value)
        for load, where in _accesses(value, context):
            accesses_of[load.args[0]].add((group, load, where))

    for step in reversed(graph.steps):
        accesses = accesses_of[step.writes[0]]
        if uses.is_definition(step) and step.writes[0] not in pinned and _fits(step, accesses):
            for group, load, context in accesses:
                group.members.append(step)
                group.values[load] = value_at(step, load.args[1:])
                note(group, group.values[load], context)
        else:
            groups.append(_Group(step))
            fields = parts(step.computation)
            loops = frozenset(
                term for term in walk(fields, _is_not_reduction) if isinstance(term, Axis)
            )
            note(groups[-1], fields, _Context(loops))
    graph.steps = [_fused(group) for group in reversed(groups)]


def _is_not_reduction(term: Term) -> bool:
    return not (isinstance(term, Expr) and term.op == "reduce")


def _accesses(value: Any, context: _Context) -> Iterator[tuple[Expr, _Context]]:
    def is_plain(term: Term) -> bool:
        return not isinstance(term, Expr) or term.op not in ("reduce", "guarded")

    for term in walk(value, is_plain):
        if isinstance(term, Expr) and term.op == "load":
            yield term, context
        elif not is_plain(term) and term.op == "guarded":
            yield from _accesses(term.args, _Context(context.loops, is_guarded=True))
        elif not is_plain(term):
            inner = _Context(term.axes.union(term.args[2:]), context.is_guarded)
            yield from _accesses(term.args[1], inner)


def _fits(step: Step, accesses: set[tuple[_Group, Expr, _Context]]) -> bool:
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
    """Whether computing it again costs no more than reading it back."""
    value, size = step.computation.value, step.writes[0].size
    is_simple = all(getattr(term, "op", "") not in _COSTLY for term in walk(value))
    large = sum(load.args[0].size == size for load in loads(value))
    return is_simple and large <= 1 and count_operations(value) <= _CHEAP


def _runs_once(step: Step, group: _Group, load: Expr, context: _Context) -> bool:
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


def _is_a_part(load: Expr, context: _Context) -> bool:
    """Whether it is read as one piece of a concatenation or a padding, and so never twice."""
    index = [i for i in load.args[1:] if isinstance(i, Term)]
    shifted = all(len(i.axes) == 1 and _is_shift(i) for i in index if i.axes)
    return shifted and load.axes == context.loops


def _is_shift(index: Any) -> bool:
    (axis,) = index.axes
    rest = index - axis
    return not isinstance(rest, Term) or not rest.axes


def _keeps_order(step: Step, kernel: Loops, load: Expr, context: _Context) -> bool:
    if not context.loops <= set(kernel.axes):
        return False
    if not step.computation.nest or context.loops != set(kernel.axes):
        return True
    innermost = load.args[step.computation.store.args.index(step.computation.nest[-1])]
    return isinstance(innermost, Term) and kernel.axes[-1] in innermost.axes


def _fused(group: _Group) -> Step:
    def replace(term: Term, visit: Callable[[Any], Any]) -> Any:
        return visit(group.values[term]) if term in group.values else None

    kernel = rewrite(group.root.computation, replace)
    return Step(kernel, joined(*reversed(group.members), group.root), group.root.branch)
