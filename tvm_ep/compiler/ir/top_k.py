"""The k best of each row, in order. Of equal values, the first wins."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr, accumulator
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Size, product, unravel


@dataclass(frozen=True)
class TopK(Computation):
    position_store: Expr
    candidates: Row
    row: Axis
    column: Axis  # of the candidates
    place: Axis  # of the two stores
    largest: bool

    @property
    def stores(self) -> tuple[Expr, ...]:
        return self.store, self.position_store

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.place


def top_k_of_rows(x: Tensor, k: Size, largest: bool) -> tuple[Tensor, Tensor]:
    row, column, place = Axis(product(x.shape[:-1])), Axis(x.shape[-1]), Axis(k)
    outer = unravel(row, x.shape[:-1])
    values, positions = (Tensor((*x.shape[:-1], k), dtype) for dtype in (x.dtype, "int64"))
    at = (*outer, place)
    stores, candidates = (values[at], accumulator(x.dtype), positions[at]), x[(*outer, column)]
    current().add(TopK(*stores, Row(candidates, column), row, column, place, largest))
    return values, positions
