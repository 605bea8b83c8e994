"""The time loop of a recurrent layer."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Expr, accumulator
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import Axis, Size


def state(number: int, dtype: str) -> Expr:
    """A unit of a state, before the stage. State 0 is the layer's output."""
    return accumulator(dtype, f"state{number}")


def gate(number: int, dtype: str) -> Expr:
    """A unit of one gate's part of the stage's product."""
    return accumulator(dtype, f"gate{number}")


@dataclass(frozen=True)
class Stage:
    """Multiplies a state by recurrent weights, then updates states a unit at a time."""

    source: int
    gates: int
    weights: Row  # the start of a direction's [unit, gate and unit] matrix, then of its panels
    updates: tuple[tuple[int, Expr], ...]
    # The same weights as uint8, if they are quantised. Then each state is too, before the product.
    levels: Quantised | None = None


@dataclass(frozen=True)
class Recurrence(Computation):
    direction: Axis
    time: Axis
    sequence: Axis
    unit: Axis
    is_reversed: Size  # 1 or 0, by direction
    length: Expr  # of a sequence
    initial: tuple[Expr, ...]  # each state
    final: tuple[Expr, ...]  # where the first few are stored
    stages: tuple[Stage, ...]

    @property
    def stores(self) -> tuple[Expr, ...]:
        return (self.store, *self.final)

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.time, self.sequence, self.direction, self.unit

    @property
    def gates(self) -> int:
        return sum(stage.gates for stage in self.stages)

    @property
    def flops(self) -> Size:
        updates = self.direction.extent * self.time.extent * self.sequence.extent
        return 2 * updates * self.gates * self.unit.extent * self.unit.extent
