"""State, such as a cache: a tensor that starts as an input's copy, and then changes in part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.expr import TRUE, Expr, guarded
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, product, unravel
from tvm_ep.compiler.ir.tensors import axes_in, new_index


@dataclass(frozen=True)
class CarryOver(Loops):
    """Copies a state's old value. Where old and new are the same memory, it does nothing."""

    original: Expr  # the old element at the index of `store`


def carried_over(
    old: Tensor, shape: Sequence[Size], is_kept: Callable[[Shape], Expr] = lambda _: TRUE
) -> Tensor:
    """The start of a new state. What is not kept is zero or, in place, stays as it was.

    The shapes may differ along one axis.
    """
    graph, state, index = current(), Tensor(shape, old.dtype), new_index(shape)
    copy = state[index], guarded(is_kept(index), old[index], 0), axes_in(index)
    graph.add(CarryOver(*copy, old[index]) if old in graph.inputs else Loops(*copy))
    return state


def overwrite(state: Tensor, news: Tensor, place: Callable[[Shape], Shape]) -> None:
    """Stores each element of `news` at a place of its own."""
    index = new_index(news.shape)
    current().add(Loops(state[place(index)], news[index], axes_in(index)))


@dataclass(frozen=True)
class StoreRows(Computation):
    """For each head, stores the first `count` rows in turn, so a row may read a later one."""

    head: Axis
    row: Axis
    feature: Axis
    count: Size

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.head, self.row, self.feature


def store_rows(
    cache: Tensor, source: Tensor, span: Callable[[Size], tuple[Size, Size, Size]]
) -> None:
    """Copies rows between tensors that are [batch, head, row, feature], or down within one.

    `span` gives a sequence's first row in the cache, its first in the source, and their number.
    """
    head, row, feature = map(Axis, (product(source.shape[:2]), *source.shape[2:]))
    outer = unravel(head, source.shape[:2])
    place, start, count = span(outer[0])
    copy = cache[(*outer, place + row, feature)], source[(*outer, start + row, feature)]
    current().add(StoreRows(*copy, head, row, feature, count))
