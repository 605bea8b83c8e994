"""A loop whose iteration is many steps, as ONNX's Loop and Scan are."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import Graph
from tvm_ep.compiler.ir.sizes import Axis


class Iteration:
    """Graphs that run one after another. It is no dataclass, so that passes do not look inside.

    Their inputs and outputs are tensors of the graph around them, or of one another.
    """

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs = graphs


@dataclass(frozen=True)
class Repeat(Computation):
    """Runs an iteration again and again while the truth value `store`, which it sets, holds.

    To the passes of the graph around it, it is one step. Each graph of the iteration is optimised
    alone, so no pass meets a tensor that changes from one iteration to the next.
    """

    results: tuple[Expr, ...]  # an element of each other tensor that it writes
    operands: tuple[Row, ...]  # and of each that it only reads
    iteration: Iteration

    @property
    def stores(self) -> tuple[Expr, ...]:
        return self.store, *self.results

    @property
    def nest(self) -> tuple[Axis, ...]:
        return ()
