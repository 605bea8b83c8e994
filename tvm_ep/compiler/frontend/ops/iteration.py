"""`Loop` and `Scan`, whose carried values keep their shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tvm_ep.compiler.frontend.ops.control import Adopt, Body
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.operands import as_sizes, axis_of, expect, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers, moves
from tvm_ep.compiler.frontend.signature import ANY, dtype_of, may_hold_sizes
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import Expr, as_index, const
from tvm_ep.compiler.ir.graph import Graph, Tensor, current, sizes
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.repeat import Iteration, Repeat
from tvm_ep.compiler.ir.sizes import Axis, Size
from tvm_ep.compiler.ir.tensors import (
    at_load,
    axes_in,
    compute,
    copy,
    filled,
    from_sizes,
    move_axis,
    new_index,
    reshape,
)

_MOST_PEELED = 32  # iterations, of which each is compiled apart


@dataclass(frozen=True)
class _Results:
    """What one iteration gives."""

    goes_on: Tensor
    carried: Sequence[Tensor]
    slices: Sequence[Tensor]  # of the outputs that gather a value from each iteration


_Iterate = Callable[[Tensor, Sequence[Tensor], Adopt], _Results]
"""Lowers an iteration from its number, the carried values and a way to get at outer tensors."""


@lowers("Loop", dtypes=("int64",), widens=False)
def loop(
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: Body,
    tests_last: int = 0,
) -> list[Tensor]:
    """With `tests_last`, which only `list_loops` sets, the limit cannot prevent the first turn."""
    trips = _scalar_size(limit, "trip count") if limit else None
    if tests_last and trips is not None and not sizes().usually_at_least(trips, 1):
        trips = 1
    if condition and not sizes().usually_at_least(_scalar_size(condition, "condition"), 1):
        trips = 0

    def iterate(number: Tensor, carried: Sequence[Tensor], adopt: Adopt) -> _Results:
        # The body declares whether these two are scalars or have one element.
        ranks = (len(info.type.tensor_type.shape.dim) for info in body.graph.input)
        leading = (reshape(x, [1] * next(ranks)) for x in (number, filled(True, "bool")))
        goes_on, *results = body.lower([*leading, *carried], adopt)
        sizes().same(goes_on.size, 1, "the size of the body's condition and 1")
        return _Results(reshape(goes_on, ()), results[: len(initial)], results[len(initial) :])

    return _repeated(iterate, body, trips, initial, body.graph.output[1 + len(initial) :])


@moves("tvm_ep.ConcatFromSequence")
def join_gathered(stack: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    """Joins the items of a list, which `list_loops` has made the slices of a loop's output."""
    sizes().require(stack.shape[0], 1, "the sequence is empty")
    axis = axis_of(axis, stack.rank - 1 + new_axis)
    moved = move_axis(stack, 0, axis)
    if new_axis:
        return moved
    shape = moved.shape
    return reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def _scalar_size(operand: Tensor, what: str) -> Size:
    sizes().same(operand.size, 1, f"the size of the {what} and 1")
    return as_sizes(operand, what)[0]


@lowers("Scan", dtypes=ANY, widens=False)
def scan(
    *operands: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> list[Tensor]:
    supported_if(opset >= 9, "the batches of opset 8 are not supported")
    expect(0 < num_scan_inputs <= len(operands), "num_scan_inputs is out of range")
    count = len(operands) - num_scan_inputs
    scanned = operands[count:]
    axes = [axis_of(_nth(scan_input_axes, n), x.rank) for n, x in enumerate(scanned)]
    trips = scanned[0].shape[axes[0]]
    for x, axis in zip(scanned, axes, strict=True):
        trips = sizes().same(trips, x.shape[axis], "the lengths of the scanned inputs")

    def iterate(number: Tensor, carried: Sequence[Tensor], adopt: Adopt) -> _Results:
        def slice_of(n: int) -> Tensor:
            x, time = move_axis(adopt(scanned[n]), axes[n], 0), as_index(number[()])
            time = trips - 1 - time if _nth(scan_input_directions, n) else time
            return compute(x.shape[1:], lambda *index: x[(time, *index)])

        results = body.lower([*carried, *map(slice_of, range(num_scan_inputs))], adopt)
        return _Results(filled(True, "bool"), results[:count], results[count:])

    def arranged(n: int, x: Tensor) -> Tensor:
        y = x
        if _nth(scan_output_directions, n):
            y = compute(x.shape, lambda time, *index: x[(trips - 1 - time, *index)])
        return move_axis(y, 0, axis_of(_nth(scan_output_axes, n), x.rank))

    results = _repeated(iterate, body, trips, operands[:count], body.graph.output[count:])
    return [*results[:count], *(arranged(n, x) for n, x in enumerate(results[count:]))]


def _nth(values: Sequence[int], n: int) -> int:
    return values[n] if values else 0


def _repeated(
    iterate: _Iterate,
    body: Body,
    trips: Size | None,
    carried: Sequence[Tensor],
    gathered: Sequence[onnx.ValueInfoProto],
) -> list[Tensor]:
    """The last carried values, and then the `gathered` outputs. With no `trips`, there is no limit.

    The loop is assumed to run. In a variant, a broadcast may widen a carried value, and then the
    first iterations are peeled off until the shapes stay.
    """
    pieces: list[Sequence[Tensor]] = []
    goes_on = filled(True, "bool")
    while trips is None or sizes().usually_at_least(trips, len(pieces) + 1):
        first = len(pieces)
        if results := _as_repeat(iterate, body, first, trips, goes_on, carried):
            carried = results[: len(carried)]
            pieces.append(results[len(carried) :])
            break
        can_peel = sizes().has_example and first < _MOST_PEELED and body.is_known(goes_on)
        supported_if(can_peel, "its carried values change their shapes")
        if not sizes().at_least(_scalar_size(goes_on, "condition"), 1):
            break
        peeled = iterate(filled(first, "int64"), carried, lambda x: x)
        goes_on, carried = peeled.goes_on, peeled.carried
        pieces.append([reshape(x, (1, *x.shape)) for x in peeled.slices])
    if not pieces:
        return [*carried, *map(_nothing_gathered, gathered)]
    joined = (concat(*each, axis=0) if each[1:] else each[0] for each in zip(*pieces, strict=True))
    return [*carried, *joined]


def _nothing_gathered(info: onnx.ValueInfoProto) -> Tensor:
    """As ORT gives it: with the sizes that the body declares, and 0 for the others."""
    kind = info.type.tensor_type
    shape = [0, *(max(dim.dim_value, 0) for dim in kind.shape.dim)]
    return compute(shape, lambda *_: const(0, dtype_of(kind.elem_type)))


def _as_repeat(
    iterate: _Iterate,
    body: Body,
    first: int,
    trips: Size | None,
    goes_on: Tensor,
    initial: Sequence[Tensor],
) -> list[Tensor] | None:
    """Adds the iterations from `first` on as one step, unless a carried value changes its shape."""
    outer = current()
    going, counter, *states = map(_variable, (goes_on, filled(first, "int64"), *initial))
    work, hand_over = outer.nested([counter, *states]), outer.nested([])
    with work.building():
        given = list(map(_argument, states))
        number = _argument(counter)
        if trips is not None and not first:  # with its range known, x[i : i + 1] has a length of 1
            number.content = np.array(Axis(trips), object)
        results = iterate(number, given, lambda x: _adopted(x, outer, work, body))
        if not all(map(_is_alike, states, results.carried)):
            return None
        stacks = _stacked(results, first, trips, counter)
        has_more = results.goes_on[()]
        _set(going, has_more if trips is None else has_more & (counter[()] + 1 < trips))
        # A carried value may be made from any other, so all are made before any is replaced.
        changes = zip(states, given, results.carried, strict=True)
        following = {state: copy(new) for state, old, new in changes if new is not old}
    work.outputs += following.values()
    hand_over.inputs += following.values()
    with hand_over.building():
        _set(counter, counter[()] + 1)
        for state, new in following.items():
            index = new_index(state.shape)
            hand_over.add(Loops(state[index], new[index], axes_in(index)))
            hand_over.outputs.append(state)

    changed = [counter, *following, *stacks]
    operands = tuple(Row(_any_element(x)) for x in work.inputs if x not in changed)
    if any(outer.status in step.writes for step in work.steps):
        changed.append(outer.status)
    written = tuple(map(_any_element, changed))
    outer.add(Repeat(going[()], going[()], written, operands, Iteration([work, hand_over])))
    return [*states, *stacks]


def _variable(initial: Tensor) -> Tensor:
    """A copy of its own in memory, of which nothing is known, since iterations may change it."""
    variable = copy(initial)
    variable.content, variable.order = None, tuple(range(initial.rank))
    return variable


def _argument(x: Tensor) -> Tensor:
    """A variable for the body, which notes on small tensors what they hold in one iteration."""
    return copy(x) if may_hold_sizes(x) else x


def _adopted(x: Tensor, outer: Graph, work: Graph, body: Body) -> Tensor:
    """A tensor of the graph around a loop, as one that the iteration's graph can read."""
    if x.is_weight:
        return x
    if x.content is not None and body.is_known(x):
        return from_sizes(x.content, x.dtype)
    if x.recipe:
        return at_load(x)
    with outer.building():
        shared = x if x in outer.inputs else outer.once((x, "shared"), lambda: _variable(x))
    if shared not in work.inputs:
        work.inputs.append(shared)
    inner = _argument(shared)
    if x.content is not None and not any(map(sizes().varies, x.content.flat)):
        inner.content = x.content  # so that a shape can follow from it, in a later partition
    return inner


def _is_alike(state: Tensor, new: Tensor) -> bool:
    same_kind = (state.dtype, state.rank) == (new.dtype, new.rank)
    return same_kind and all(map(sizes().is_assumed_equal, state.shape, new.shape))


def _stacked(results: _Results, first: int, trips: Size | None, counter: Tensor) -> list[Tensor]:
    """Stores an iteration's slices at its place in the outputs that gather them."""
    graph, stacks = current(), []
    for piece in results.slices:
        known = results.goes_on.content
        is_counted = trips is not None and known is not None and known.item() == 1
        supported_if(is_counted, "the length of its outputs depends on its condition")
        assert trips is not None
        stack, index = Tensor((trips - first, *piece.shape), piece.dtype), new_index(piece.shape)
        stack.order = tuple(range(stack.rank))
        place = stack[(as_index(counter[()] - first), *index)]
        graph.add(Loops(place, piece[index], axes_in(index)))
        stacks.append(stack)
    graph.outputs += stacks
    return stacks


def _set(scalar: Tensor, value: Expr) -> None:
    current().add(Loops(scalar[()], value, ()))
    current().outputs.append(scalar)


def _any_element(x: Tensor) -> Expr:
    return x[new_index(x.shape)]
