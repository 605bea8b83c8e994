"""Softmax, and attention, which holds one between two products."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr, accumulator
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, product, unravel


@dataclass(frozen=True)
class Softmax(Computation):
    """accumulator = the softmax of `score` over `column`."""

    row: Axis
    column: Axis
    score: Expr

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.column


def softmax(x: Tensor) -> Tensor:
    row, column = Axis(product(x.shape[:-1])), Axis(x.shape[-1])
    index = (*unravel(row, x.shape[:-1]), column)
    result = Tensor(x.shape, x.dtype)
    current().add(Softmax(result[index], accumulator(x.dtype), row, column, x[index]))
    return result


@dataclass(frozen=True)
class Attention(Computation):
    """accumulator = the values, weighted by the softmax of each query's scores.

    A query sees the keys from `first_key` up to `end_key`, and gives zeros if those are none.
    Keys and values beyond the last one that a head's queries see are never read.
    """

    head: Axis  # all the batch dimensions
    query: Axis
    key: Axis
    depth: Axis  # of a query and a key
    feature: Axis  # of a value
    queries: Row
    keys: Expr  # may be narrower than the queries, as may the values
    values: Expr
    score: Expr  # from the product of a query and a key: scaling, masks and biases
    probability: Expr  # from the softmax of the scores
    first_key: Size
    end_key: Size
    sink: Expr | None = None  # one more score in the softmax, which has no value
    usual_keys: Size | None = None  # how many are likely seen, if `key` counts a cache's room

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.query, self.head, self.feature

    @property
    def likely_keys(self) -> Size:
        return self.key.extent if self.usual_keys is None else self.usual_keys

    @property
    def flops(self) -> Size:
        scores = self.head.extent * self.query.extent * self.key.extent
        return 2 * scores * (self.depth.extent + self.feature.extent)


@dataclass(frozen=True)
class Pieced:
    """Keys or values that attention reads from several tensors, without their being joined."""

    shape: Shape
    element: Callable[[Shape], Expr]

    def __getitem__(self, index: Shape) -> Expr:
        return self.element(index)


def attend(
    queries: Tensor,
    keys: Tensor | Pieced,
    values: Tensor | Pieced,
    score: Callable[[Expr, Shape], Expr],
    *,
    probability: Callable[[Expr, Shape], Expr] = lambda weight, _: weight,
    visible: Callable[[Size, Size], tuple[Size, Size]] | None = None,
    sink: Callable[[Size], Expr] | None = None,
    usual_keys: Size | None = None,
) -> Tensor:
    """Attention over tensors of [batch, head, position, feature]. Heads may share a key head.

    `score` and `probability` also get the index of a score. `visible` takes a sequence and a
    position, and `sink` a head.
    """
    (batch, heads, length, depth), (_, groups, total, width) = queries.shape, values.shape
    head, query, key, k, feature = map(Axis, (batch * heads, length, total, depth, width))
    sequence, number = unravel(head, (batch, heads))
    shared, index = (sequence, number // (heads // groups), key), (sequence, number, query, key)
    result, raw = Tensor((batch, heads, length, width), queries.dtype), accumulator(queries.dtype)
    current().add(
        Attention(
            result[sequence, number, query, feature],
            raw,
            *(head, query, key, k, feature),
            Row(queries[sequence, number, query, k], k),
            keys[(*shared, k)],
            values[(*shared, feature)],
            score(raw, index),
            probability(raw, index),
            *(visible(sequence, query) if visible else (0, total)),
            sink(number) if sink else None,
            usual_keys,
        )
    )
    return result
