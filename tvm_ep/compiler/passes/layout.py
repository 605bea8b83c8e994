"""Chooses each tensor's order in memory, and dissolves views into those who read them.

A tensor takes the order in which its kernel makes it, and a loop nest follows its largest
operand. So a convolution's channels-last layout carries on, and a Transpose costs nothing.
Where two orders meet, a copy stands between them, since gathering would be many times slower.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr, Guarded, Load, reductions
from tvm_ep.compiler.ir.graph import Graph, Tensor, loads, redirect_loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Shape, axes_of, bounds, product, ravel, stride, typical
from tvm_ep.compiler.ir.tensors import axes_in, new_index
from tvm_ep.compiler.ir.term import replace_terms
from tvm_ep.compiler.passes.uses import Uses, count_operations, is_rearrangement, value_at

_CHEAP = 4  # operations, in a definition that reads no memory
_WORTH_A_COPY = 2048  # elements
_FEWEST_LANES = 8


def lay_out(graph: Graph) -> None:
    uses = Uses(graph)
    views: dict[Tensor, Callable[[Shape], Expr]] = {}
    copies: dict[tuple[Any, ...], Tensor] = {}

    def make_dense(row: Row, axis: Axis) -> Row:
        direct = redirect_loads(row, views)
        if _is_dense(direct.element, axis):
            return direct
        tensor, index = row.tensor, Load.of(row.element).index
        inner = [number for number, i in enumerate(index) if axis in axes_of(i)]
        key = (tensor, *inner, graph.branch)
        if key not in copies:
            copy = copies[key] = Tensor(tensor.shape, tensor.dtype)
            copy.order = (*(number for number in range(tensor.rank) if number not in inner), *inner)
            at = new_index(tensor.shape)
            graph.add(
                Loops(
                    copy[at],
                    redirect_loads(tensor[at], views),
                    axes_in([at[n] for n in copy.order]),
                )
            )
        return Row(copies[key][index], axis)

    def with_dense_operands(computation: Computation) -> Computation:
        lane = computation.nest[-1]
        dense = {load: make_dense(Row(load), lane).element for load in _gathered(computation)}
        return dataclasses.replace(computation, value=replace_terms(computation.value, dense))

    for output in graph.outputs:
        output.order = tuple(range(output.rank))
    for step in graph.rebuilding():
        rows: dict[str, Any] = {
            name: make_dense(r, r.axis) for name, r in step.computation.rows.items() if r.axis
        }
        computation = redirect_loads(dataclasses.replace(step.computation, **rows), views)
        result = step.writes[0]
        is_free = result.order is None and result not in uses.pinned
        if uses.is_definition(step) and is_free and _is_view(computation.value):
            views[result] = functools.partial(
                value_at, dataclasses.replace(step, computation=computation)
            )
            continue
        computation, schedule = _ordered(computation), redirect_loads(step.schedule, views)
        if not _has_lanes(computation):
            graph.add(computation, schedule)
        elif computation.takes_epilogue and len(step.writes) == 1 and uses.writes_alone(step):
            _add_with_dense_store(graph, with_dense_operands(computation), schedule)
        else:
            graph.add(with_dense_operands(computation), schedule)


def _has_lanes(computation: Computation) -> bool:
    """Whether a kernel computes vectors along its last axis, and enough of them to matter."""
    if not (computation.takes_epilogue or isinstance(computation, Loops)) or not computation.nest:
        return False
    is_large = bounds(computation.result.size)[1] >= _WORTH_A_COPY
    return is_large and bounds(computation.nest[-1].extent)[1] >= _FEWEST_LANES


def _gathered(computation: Computation) -> list[Load]:
    """The large operands that lie across the kernel's vectors, and could be copied to lie along."""
    lane, size = computation.nest[-1], typical(product(axis.extent for axis in computation.nest))
    axes = computation.store.axes
    large = [load for load in loads(computation.value) if lane in load.axes and axes <= load.axes]
    if isinstance(computation, Loops) and not any(_is_dense(load, lane) for load in large):
        return []  # the loops themselves transpose
    return [
        load
        for load in large
        if not _is_dense(load, lane)
        and load.axes == axes
        and typical(load.tensor.size) <= 2 * size
        and _could_be_dense(load, lane)
    ]


def _could_be_dense(load: Load, axis: Axis) -> bool:
    """Whether a load would be dense along an axis, if the indices that move with it came last."""
    pairs = zip(load.index, load.tensor.shape, strict=True)
    moving = [(i, size) for i, size in pairs if axis in axes_of(i)]
    return bool(moving) and stride(ravel(*zip(*moving, strict=True)), axis) == 1


def _add_with_dense_store(graph: Graph, computation: Computation, schedule: object) -> None:
    """Adds a kernel, and a copy if its result has a given order that lies across its vectors."""
    store, result, lane = Load.of(computation.store), computation.result, computation.nest[-1]
    if _is_dense(store, lane) or not _could_be_dense(store, lane):
        graph.add(computation, schedule)
        return
    made, at = Tensor(result.shape, result.dtype), new_index(result.shape)
    graph.add(_ordered(dataclasses.replace(computation, store=made[store.index])), schedule)
    graph.add(_ordered(Loops(result[at], made[at], axes_in(at))))


def _is_view(value: Expr) -> bool:
    """Whether readers had better compute a value than read it back."""
    if isinstance(value, Guarded) and not value.condition.axes and not loads(value.condition):
        # The sizes of the run choose one of two weights, as an If does among rotary tables.
        sides = value.then, value.otherwise
        return all(is_rearrangement(side) and Load.of(side).tensor.is_weight for side in sides)
    is_cheap = not loads(value) and not reductions(value) and count_operations(value) <= _CHEAP
    return is_cheap or is_rearrangement(value)


def _is_dense(element: Expr, axis: Axis) -> bool:
    return isinstance(element, Load) and (axis.extent == 1 or stride(element.offset, axis) == 1)


def _ordered(computation: Computation) -> Computation:
    """Orders a loop nest by its weightiest operand, and its new tensors by the kernel's axes."""
    if isinstance(computation, Loops):
        guides = (
            loads(computation.value)
            if computation.result.order is None
            else [Load.of(computation.store)]
        )
        if guide := max(guides, key=_weight, default=None):
            computation = dataclasses.replace(computation, axes=_following(guide, computation.axes))
    for store in map(Load.of, computation.stores):
        tensor, index = store.tensor, store.index
        if tensor.order is None:
            depths = [
                [computation.nest.index(a) for a in axes_of(i) if a in computation.nest]
                for i in index
            ]
            tensor.order = tuple(
                sorted(range(tensor.rank), key=lambda n: max(depths[n], default=-1))
            )
    return computation


def _weight(load: Load) -> tuple[int, bool, int]:
    """How much say a load has in the order of the loops."""
    tensor = load.tensor
    is_reordered = tensor.order is not None and list(tensor.order) != sorted(tensor.order)
    return len(load.axes), is_reordered, typical(tensor.size)


def _following(load: Load, axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes in the order in which they move through the loaded tensor's memory."""
    in_memory = [load.index[number] for number in load.tensor.order or range(load.tensor.rank)]
    depths: dict[Axis, tuple[int, int]] = {}
    previous = (-1, 0)
    for axis in axes:  # one that the load ignores stays behind the one before it
        moving = [depth for depth, i in enumerate(in_memory) if axis in axes_of(i)]
        if moving:
            previous = moving[-1], -abs(typical(stride(in_memory[moving[-1]], axis) or 1))
        depths[axis] = previous
    return tuple(sorted(axes, key=depths.__getitem__))
