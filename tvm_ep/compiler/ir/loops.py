"""Plain loop nests: elementwise work, data movement, reductions and their fusions."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.sizes import Axis


@dataclass(frozen=True)
class Loops(Computation):
    """Sets every element of a tensor, each independently of the others."""

    axes: tuple[Axis, ...]

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.axes


@dataclass(frozen=True)
class Update(Computation):
    """Stores in index order, so that an element may read or overwrite an earlier one."""

    axes: tuple[Axis, ...]
    carried: Axis | None = None  # along which an element reads the one before

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.axes


@dataclass(frozen=True)
class Check(Computation):
    """Reports the first `value` that is `bad`, unless the run already has a fault.

    The run goes on until its last check, so what uses such a value must make it harmless.
    """

    bad: Expr
    axes: tuple[Axis, ...]
    fault: int

    @property
    def nest(self) -> tuple[Axis, ...]:
        return ()
