"""Computes only the rows that something reads: a classifier needs one token of its last layer.

From the outputs backwards, a tensor whose readers all keep to a few positions of one axis becomes
a smaller tensor. Its own operands are then read at those positions, and may shrink in turn.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tvm_ep.compiler.ir.attention import Attention, Softmax, softmax
from tvm_ep.compiler.ir.expr import Computed, Load
from tvm_ep.compiler.ir.graph import (
    Graph,
    Step,
    Tensor,
    TensorOperation,
    current,
    loads,
    redirect_loads,
    sizes,
)
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.products import Exact, MatMul
from tvm_ep.compiler.ir.sizes import Axis, Size, Symbol, axes_of, bounds, stride, typical
from tvm_ep.compiler.ir.tensors import compute, replaced
from tvm_ep.compiler.ir.term import find, parts, rewrite, substitute
from tvm_ep.compiler.passes.uses import Uses, value_at

T = TypeVar("T")

_LEAST_SAVING = 2  # times fewer positions


class _Position(Axis):
    """`start + offset`, as an index that is known to be in range, so that reshapes cancel."""

    def __init__(self, length: Size, start: Size, count: int, offset: Size) -> None:
        super().__init__(length)
        self.start, self.count, self.offset = start, count, offset


@dataclass(frozen=True)
class _Cut:
    """Sees an axis as [outer, length, inner], and keeps `count` of the middle from `start` on."""

    axis: int
    length: Size
    inner: Size
    start: Size
    count: int

    def shape(self, old: Sequence[Size]) -> Sequence[Size]:
        outer = old[self.axis] // (self.length * self.inner)
        return replaced(old, self.axis, outer * self.count * self.inner)

    def old_index(self, new: Sequence[Size]) -> Sequence[Size]:
        row = new[self.axis] // self.inner
        position = _Position(self.length, self.start, self.count, row % self.count)
        old_row = row // self.count * self.length + position
        return replaced(new, self.axis, old_row * self.inner + new[self.axis] % self.inner)

    def new_index(self, old: Sequence[Size]) -> Sequence[Size]:
        flat = old[self.axis]
        if not _positions(flat):
            return replaced(old, self.axis, flat - self.start)
        row = flat // self.inner
        kept = row // self.length * self.count + _settled(row % self.length) - self.start
        return replaced(old, self.axis, kept * self.inner + flat % self.inner)


def restrict(graph: Graph) -> None:
    uses, costly = Uses(graph), _after_products(graph)
    done: list[Step] = []  # last first
    readers: dict[Tensor, list[int]] = defaultdict(list)
    graph.branch, graph.sizes.is_reached = (), 1
    for step in reversed(graph.steps):
        tensor, graph.nodes, graph.steps = step.writes[0], step.nodes, []
        is_free = tensor in costly and tensor not in uses.pinned and len(uses.writers[tensor]) == 1
        if is_free and (cut := _cut_for(step, [done[number] for number in readers[tensor]])):
            smaller = _restricted(step, cut)
            for number in readers[tensor]:
                done[number] = _redirected(done[number], tensor, smaller, cut)
        for each in reversed(graph.steps or [step]):
            for read in each.reads:
                readers[read].append(len(done))
            done.append(each)
    graph.steps = [
        dataclasses.replace(step, computation=_settled(step.computation))
        if _positions(step.computation)
        else step
        for step in reversed(done)
    ]


def _after_products(graph: Graph) -> set[Tensor]:
    """The tensors that could save a product some work by shrinking."""
    found: set[Tensor] = set()
    for step in graph.steps:
        is_product = isinstance(step.computation, MatMul | Attention)
        passes_on = type(step.computation) in (Loops, Softmax) and not found.isdisjoint(step.reads)
        if (is_product or passes_on) and not step.branch:
            found.add(step.writes[0])
    return found


def _positions(value: object) -> list[_Position]:
    return find(_Position, value)


def _settled(value: T) -> T:
    """The value with each `_Position` spelt out as a plain sum."""
    return substitute(value, {each: each.start + each.offset for each in _positions(value)})


def _cut_for(step: Step, readers: Sequence[Step]) -> _Cut | None:
    if any(each.branch or isinstance(each.computation, TensorOperation) for each in readers):
        return None
    tensor = step.writes[0]
    indices = [x.index for each in readers for x in loads(each.computation) if x.tensor is tensor]
    for axis in _axes_to_cut(step):
        cut = _union([_needed(index[axis], axis, tensor.shape[axis]) for index in indices])
        if cut and cut.count * _LEAST_SAVING <= typical(cut.length) and _assume(cut, indices):
            return cut
    return None


def _axes_to_cut(step: Step) -> Iterable[int]:
    rank, computation = step.writes[0].rank, step.computation
    if isinstance(computation, Attention):
        return [rank - 2]  # the queries
    if isinstance(computation, Loops):
        return [a for a, i in enumerate(computation.result_index) if i in computation.axes]
    return range(rank - 1)


def _needed(index: Size, axis: int, size: Size) -> _Cut | None:
    """What one load reads of an axis."""
    if positions := _positions(index):
        position, length, inner = positions[0], positions[0].extent, stride(index, positions[0])
        if inner is None or size % (length * inner) != 0 or index // inner % length is not position:
            return None
        return _Cut(axis, length, inner, position.start, position.count)
    if find(Computed, index):
        return None
    index = substitute(index, dict.fromkeys(_usually_single(index), 0))
    first = substitute(index, dict.fromkeys(axes_of(index), 0))
    low, high = bounds(index - first)
    return (
        _Cut(axis, size, 1, first + int(low), int(high - low) + 1)
        if high - low < math.inf
        else None
    )


def _usually_single(index: Size) -> list[Axis]:
    """Axes such as that of the slice [-1:], which has one element unless it has none."""

    def extent_if(axis: Axis, size: int) -> Size:
        return rewrite(axis.extent, lambda term, _: size if isinstance(term, Symbol) else None)

    return [axis for axis in axes_of(index) if extent_if(axis, 2) == extent_if(axis, 1 << 20) == 1]


def _union(cuts: Sequence[_Cut | None]) -> _Cut | None:
    """The least cut that holds all of these, if they lie at known distances along one axis."""
    first = cuts[0] if cuts else None
    ends = []
    for cut in cuts:
        if not (cut and first and (cut.length, cut.inner) == (first.length, first.inner)):
            return None
        if not isinstance(gap := cut.start - first.start, int):
            return None
        ends += [gap, gap + cut.count]
    return first and dataclasses.replace(
        first, start=first.start + min(ends), count=max(ends) - min(ends)
    )


def _assume(cut: _Cut, indices: Sequence[Sequence[Size]]) -> bool:
    """Guards that the cut lies within the axis, and holds all that is read."""
    singles = [axis.extent for index in indices for axis in _usually_single(index[cut.axis])]
    return (
        sizes().usually_at_least(cut.start, 0)
        and sizes().usually_at_least(cut.length, cut.start + cut.count)
        and all(sizes().usually_at_least(1, extent) for extent in singles)
    )


def _restricted(step: Step, cut: _Cut) -> Tensor:
    """Adds the steps that make the smaller tensor."""
    computation, tensor = step.computation, step.writes[0]
    if isinstance(computation, Loops):
        return compute(cut.shape(tensor.shape), lambda *index: value_at(step, cut.old_index(index)))
    if isinstance(computation, Softmax):
        return softmax(_cropped(Load.of(computation.score).tensor, tensor, cut))
    smaller = Tensor(cut.shape(tensor.shape), tensor.dtype)
    if isinstance(computation, MatMul):
        is_stack = cut.axis < tensor.rank - 2
        if exact := computation.exact:
            exact = Exact(*(each and _cropped(each, tensor, cut) for each in parts(exact)))
        store, _ = MatMul.into(smaller)
        left = _cropped(computation.left, tensor, cut)
        right = _cropped(computation.right, tensor, cut) if is_stack else computation.right
        current().add(
            dataclasses.replace(computation, store=store, left=left, right=right, exact=exact)
        )
        return smaller
    assert isinstance(computation, Attention)
    query = Axis(smaller.shape[cut.axis])
    index = replaced(computation.result_index, cut.axis, query)
    moved = substitute(computation, {computation.query: cut.old_index(index)[cut.axis]})
    current().add(dataclasses.replace(moved, store=smaller[index], query=query))
    return smaller


def _cropped(operand: Tensor, result: Tensor, cut: _Cut) -> Tensor:
    """The part of an operand, which may be broadcast, that goes into that cut of the result."""
    own = dataclasses.replace(cut, axis=cut.axis + operand.rank - result.rank)
    if own.axis < 0 or sizes().is_broadcast(operand.shape[own.axis], result.shape[cut.axis]):
        return operand
    shape = replaced(operand.shape, own.axis, cut.shape(result.shape)[cut.axis])
    return compute(shape, lambda *index: operand[own.old_index(index)])


def _redirected(reader: Step, tensor: Tensor, smaller: Tensor, cut: _Cut) -> Step:
    moved = redirect_loads(reader.computation, {tensor: lambda old: smaller[cut.new_index(old)]})
    return dataclasses.replace(reader, computation=moved)
