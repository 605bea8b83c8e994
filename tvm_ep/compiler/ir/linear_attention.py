"""Linear attention: each head keeps a matrix, which every token updates and then reads."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.sizes import Axis, Size, product


@dataclass(frozen=True)
class LinearAttention(Computation):
    """The state S starts as `value`, and ends in `store`. Each token in turn does this:

        S = S * decay
        news = values if there is no `rate`, or else rate * (values - keys @ S)
        S = S + outer(keys, news)
        output = scale * (queries @ S)

    Each element of `value` is read before that of `store` is written, so they may be one.
    """

    head: Axis  # the batch too
    time: Axis
    member: Axis  # of the query heads that share a state
    depth: Axis  # of a query and a key: the state's row
    feature: Axis  # of a value: the state's column
    queries: Expr
    keys: Expr
    values: Row
    decay: Expr | None  # a factor, for the whole state or for each of its rows
    rate: Expr | None
    scale: float
    output: Expr

    @property
    def stores(self) -> tuple[Expr, ...]:
        return self.store, self.output

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.head, self.depth, self.feature

    @property
    def flops(self) -> Size:
        passes = 1 + self.member.extent + (self.rate is not None)
        return 2 * passes * product(axis.extent for axis in (self.time, *self.nest))
