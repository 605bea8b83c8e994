"""What the passes need to know of a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.sizes import Axis, Size
from tvm_ep.compiler.ir.term import Term, parts

if TYPE_CHECKING:
    from tvm_ep.compiler.cpu.target import Target
    from tvm_ep.compiler.ir.graph import Tensor
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class Row:
    """An operand that a kernel reads by pointer, so it must be in memory and dense along `axis`.

    Without an axis, it is a tensor that the kernel has packed for itself.
    """

    element: Expr
    axis: Axis | None = None


@dataclass(frozen=True)
class Computation:
    """A loop nest, described by expressions over its own axes.

    It sets the element `store` to `value`. Passes rewrite all the expressions in its fields.
    """

    store: Expr
    value: Expr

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
    def by_pointer(self) -> list[Tensor]:
        """The tensors of all its rows, however deep in its fields."""

        def search(item: object) -> list[Tensor]:
            if isinstance(item, Row):
                return [item.element.args[0]]
            return [] if isinstance(item, Term) else [t for x in parts(item) for t in search(x)]

        return search(self)

    @property
    def rows(self) -> dict[str, Row]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Row)}

    @property
    def flops(self) -> Size:
        return 0

    @property
    def work(self) -> Size:
        """Its rough cost, in multiply-adds. Zero makes it run as a single task."""
        return 0

    @property
    def workload(self) -> str:
        """Its key in a tuning log, or "" if it has no knobs."""
        return ""

    def scheduled(self, target: Target, knobs: Mapping[str, int]) -> Computation:
        """With its tiles chosen and its operands packed. May add steps to the current graph."""
        return self

    def emit(self, code: CodeWriter) -> None:
        """Writes the code of one task."""
        raise NotImplementedError


def describe(family: str, dtype: str, **extents: Axis | Size) -> str:
    """A workload's key, such as "gemm float32 m=? n=1536 k=384". Extents of 1 are left out."""
    values = {name: e.extent if isinstance(e, Axis) else e for name, e in extents.items()}
    words = (f"{name}={n if isinstance(n, int) else '?'}" for name, n in values.items() if n != 1)
    return " ".join((family, dtype, *words))
