"""The probabilities of classes, from those of each pair: Wu, Lin and Weng's second method."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis


@dataclass(frozen=True)
class Coupling(Computation):
    """`value` is the chance that a pair's first class beats its second. Pairs are in order."""

    row: Axis
    pair: Axis
    own: Axis  # the class of `store`

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.own


def coupled_probabilities(chances: Tensor, classes: int) -> Tensor:
    row, pair, own = Axis(chances.shape[0]), Axis(chances.shape[1]), Axis(classes)
    result = Tensor((chances.shape[0], classes), chances.dtype)
    current().add(Coupling(result[row, own], chances[row, pair], row, pair, own))
    return result
