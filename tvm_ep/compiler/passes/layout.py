"""Chooses each tensor's order in memory, and dissolves views into those who read them.

A tensor takes the order in which its kernel makes it, and a loop nest follows its largest
operand. So a convolution's channels-last layout carries on, and a Transpose costs nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, axes_of, stride, typical
from tvm_ep.compiler.ir.tensors import axes_in, new_index
from tvm_ep.compiler.ir.term import Term, rewrite, walk
from tvm_ep.compiler.passes.uses import MOST_DIVISIONS, Uses, count_divisions, value_at

T = TypeVar("T")

_CHEAP = 4  # operations, in a definition that reads no memory


def lay_out(graph: Graph) -> None:
    uses = Uses(graph)
    views: dict[Tensor, Step] = {}
    copies: dict[tuple[Any, ...], Tensor] = {}

    def resolve(value: T) -> T:
        def replace(term: Term, visit: Callable[[Any], Any]) -> Expr | None:
            if isinstance(term, Expr) and term.op == "load" and term.args[0] in views:
                return value_at(views[term.args[0]], visit(term.args[1:]))
            return None

        return rewrite(value, replace)

    def make_dense(row: Row, axis: Axis) -> Row:
        direct = resolve(row)
        if _is_dense(direct.element, axis):
            return direct
        tensor, *index = row.element.args
        inner = [number for number, i in enumerate(index) if axis in axes_of(i)]
        key = (tensor, *inner, graph.branch)
        if key not in copies:
            copy = copies[key] = Tensor(tensor.shape, tensor.dtype)
            copy.order = (*(number for number in range(tensor.rank) if number not in inner), *inner)
            at = new_index(tensor.shape)
            graph.add(Loops(copy[at], resolve(tensor[at]), axes_in([at[n] for n in copy.order])))
        return Row(copies[key][index], axis)

    for output in graph.outputs:
        output.order = tuple(range(output.rank))
    for step in graph.rebuilding():
        rows: dict[str, Any] = {
            name: make_dense(r, r.axis) for name, r in step.computation.rows.items() if r.axis
        }
        kernel = resolve(dataclasses.replace(step.computation, **rows))
        result = step.writes[0]
        is_free = result.order is None and result not in uses.pinned
        if uses.is_definition(step) and is_free and _is_view(kernel.value):
            views[result] = dataclasses.replace(step, computation=kernel)
        else:
            graph.add(_ordered(kernel))


def _is_view(value: Expr) -> bool:
    inner = [term for term in walk(value) if isinstance(term, Expr)]
    if value.op == "load":
        return len(inner) == 1 and count_divisions(value) <= MOST_DIVISIONS
    return not any(term.op in ("load", "reduce") for term in inner) and len(inner) <= _CHEAP


def _is_dense(element: Expr, axis: Axis) -> bool:
    if element.op != "load":
        return False
    return axis.extent == 1 or stride(element.args[0].offset(element.args[1:]), axis) == 1


def _ordered(kernel: Computation) -> Computation:
    if isinstance(kernel, Loops):
        is_set = kernel.store.args[0].order is not None
        guide = kernel.store if is_set else max(loads(kernel.value), key=_weight, default=None)
        if guide is not None:
            kernel = dataclasses.replace(kernel, axes=_following(guide, kernel.axes))
    for store in kernel.stores:
        tensor, *index = store.args
        if tensor.order is None:
            depths = [[kernel.nest.index(a) for a in axes_of(i) if a in kernel.nest] for i in index]
            tensor.order = tuple(
                sorted(range(tensor.rank), key=lambda n: max(depths[n], default=-1))
            )
    return kernel


def _weight(load: Expr) -> tuple[int, bool, int]:
    """How much say a load has in the order of the loops."""
    tensor = load.args[0]
    is_reordered = tensor.order is not None and list(tensor.order) != sorted(tensor.order)
    return len(load.axes), is_reordered, typical(tensor.size)


def _following(load: Expr, axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes in the order in which they move through the loaded tensor's memory."""
    tensor, *index = load.args
    in_memory = [index[number] for number in tensor.order or range(tensor.rank)]
    depths: dict[Axis, tuple[int, int]] = {}
    previous = (-1, 0)
    for axis in axes:  # one that the load ignores stays behind the one before it
        moving = [depth for depth, i in enumerate(in_memory) if axis in axes_of(i)]
        if moving:
            previous = moving[-1], -abs(typical(stride(in_memory[moving[-1]], axis) or 1))
        depths[axis] = previous
    return tuple(sorted(axes, key=depths.__getitem__))
