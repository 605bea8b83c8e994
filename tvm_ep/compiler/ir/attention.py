"""Softmax, and attention, which holds one between two products."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr, accumulator
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Size, product, unravel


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
    head: Axis  # all the batch dimensions
    query: Axis
    key: Axis
    depth: Axis  # of a query and a key
    feature: Axis  # of a value
    queries: Row
    keys: Expr
    values: Expr
    score: Expr  # from the product of a query and a key: scaling, masks and biases
    probability: Expr  # from the softmax of the scores

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.query, self.head, self.feature

    @property
    def flops(self) -> Size:
        scores = self.head.extent * self.query.extent * self.key.extent
        return 2 * scores * (self.depth.extent + self.feature.extent)
