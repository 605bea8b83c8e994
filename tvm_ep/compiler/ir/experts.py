"""Products in which each row picks its own matrix of weights, as in a mixture of experts."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.graph import Tensor, TensorOperation, current
from tvm_ep.compiler.ir.quantised import Quantised


@dataclass(frozen=True)
class ExpertMatMul(TensorOperation):
    """The result is [token, choice, column]. An expert that nobody chooses is never read."""

    left: Tensor  # [token, choice, depth], or [token, 1, depth] if the choices share a row
    chosen: Tensor  # [token, choice], each the number of an expert
    weights: Tensor | Quantised  # [expert, part, depth, column]; any levels are unsigned
    part: int  # which of each expert's matrices


def by_experts(rows: Tensor, chosen: Tensor, weights: Tensor | Quantised, part: int = 0) -> Tensor:
    matrices = weights.levels if isinstance(weights, Quantised) else weights
    y = Tensor((*chosen.shape, matrices.shape[-1]), rows.dtype)
    current().add(ExpertMatMul(*ExpertMatMul.into(y), rows, chosen, weights, part))
    return y
