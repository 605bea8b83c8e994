"""`If`. The steps of its branches join the graph, each marked with the condition it runs under."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx

from tvm_ep.compiler.frontend.ops.operands import as_sizes, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.assumptions import MismatchError
from tvm_ep.compiler.ir.expr import below, guarded
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.sizes import Size, maximum
from tvm_ep.compiler.ir.tensors import check, compute, copy, reshape

Adopt = Callable[[Tensor], Tensor]
"""Makes a tensor of the graph around a loop one that its iteration can read."""


class LowerBody(Protocol):
    def __call__(
        self, arguments: Sequence[Tensor] = (), adopt: Adopt | None = None
    ) -> list[Tensor]:
        """Adds a subgraph's steps to the current graph. Only a loop's body has the two operands."""


@dataclass(frozen=True)
class Body:
    """A subgraph, as an operator gets it."""

    graph: onnx.GraphProto
    lower: LowerBody
    is_planned: Callable[[Size], bool]  # whether a size is known before any kernel has run

    def is_known(self, x: Tensor) -> bool:
        """Whether all of a tensor's elements are known before any kernel has run."""
        return x.content is not None and all(map(self.is_planned, x.content.flat))


@lowers("If", dtypes=("bool",))
def if_(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    sizes().same(condition.size, 1, "the condition's size and 1")
    flag = copy(reshape(condition, ()))
    truth = None if flag.content is None else flag.content.item()
    truth = truth if truth is not None and then_branch.is_planned(truth) else None
    if isinstance(truth, int) or (truth is not None and sizes().has_example):
        return list(map(copy, (then_branch if sizes().at_least(truth, 1) else else_branch).lower()))
    sides = []
    for side, body in ((True, then_branch), (False, else_branch)):
        with _branch(flag, side, truth):
            try:
                sides.append(body.lower())
            except MismatchError as error:
                if not sizes().has_example or (not side and not sides):
                    raise
                _fail_if_taken(flag, side, error)
    results = [_either(flag, truth, *pair) for pair in zip(sides[0], sides[-1], strict=True)]
    if not all(result.is_static for result in results):
        # Other inputs may give the sides different shapes, and their variant must know the side.
        as_sizes(condition, "condition")
    return results


def _fail_if_taken(flag: Tensor, side: bool, error: MismatchError) -> None:
    check(flag, lambda value: value.equals(side), f"in a branch, {error}")


@contextlib.contextmanager
def _branch(flag: Tensor, side: bool, truth: Size | None) -> Iterator[None]:
    graph = current()
    outer, is_reached = graph.branch, graph.sizes.is_reached
    graph.branch = (*outer, (flag, side))
    if truth is None or is_reached is None:
        graph.sizes.is_reached = None
    else:
        graph.sizes.is_reached = is_reached * (truth if side else 1 - truth)
    try:
        yield
    finally:
        graph.branch, graph.sizes.is_reached = outer, is_reached


def _either(flag: Tensor, truth: Size | None, a: Tensor, b: Tensor) -> Tensor:
    """The result of the side that is taken. The condition chooses its sizes too."""
    if truth is None and a.shape == b.shape:
        return compute(a.shape, lambda *index: guarded(flag[()], a[index], b[index]))
    supported_if(a.rank == b.rank, "its branches give different ranks")
    if truth is None:  # the partition then starts with the condition known
        (truth,) = as_sizes(flag, "condition")
    shape = [
        x if x == y else maximum(truth * x + (1 - truth) * y, 0)
        for x, y in zip(a.shape, b.shape, strict=True)
    ]
    return compute(shape, lambda *index: guarded(below(0, truth), a[index], b[index]))
