"""What a step computes, as the passes see it. It has no tile, panel or task in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.expr import Expr, Load
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size
from tvm_ep.compiler.ir.term import Term, parts

if TYPE_CHECKING:
    from tvm_ep.compiler.ir.graph import Tensor


@dataclass(frozen=True)
class Row:
    """An operand that is read by pointer, so it must be in memory and dense along `axis`.

    Without an axis, it is a tensor that a kernel has packed for itself.
    """

    element: Expr
    axis: Axis | None = None

    @property
    def tensor(self) -> Tensor:
        return Load.of(self.element).tensor


@dataclass(frozen=True)
class Computation:
    """It sets the element `store` to `value`, for each index of its own axes.

    Passes rewrite all the expressions in its fields. While a kernel's code is written, each `Load`
    in them is a `Read`, so there are no tensors or indices to ask for.
    """

    store: Expr
    value: Expr

    @property
    def result(self) -> Tensor:
        return Load.of(self.store).tensor

    @property
    def result_index(self) -> Shape:
        return Load.of(self.store).index

    @property
    def takes_epilogue(self) -> bool:
        """Whether `value` is a function of `accumulator`, which later pointwise steps may join."""
        return False

    @property
    def stores(self) -> tuple[Expr, ...]:
        return (self.store,)

    @property
    def nest(self) -> tuple[Axis, ...]:
        """The axes of `store`, in the order in which it would like them in memory."""
        raise NotImplementedError

    @property
    def flops(self) -> Size:
        return 0

    @property
    def rows(self) -> dict[str, Row]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Row)}


def rows_within(item: object) -> list[Row]:
    """All the rows of a computation, however deep in its fields they are."""
    if isinstance(item, Row):
        return [item]
    return [] if isinstance(item, Term) else [r for part in parts(item) for r in rows_within(part)]
