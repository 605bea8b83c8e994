"""Products of dequantised tensors."""

from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.tensors import pointwise

Codes = tuple[Tensor, Tensor, Tensor]


def codes_of(x: Tensor, w: Tensor, scale_rank: int) -> tuple[Codes, Codes] | None:
    """What two dequantised operands were made from, if their scales can wait until after the sum.

    So x must have one scale, and w one or a scale of that rank, which runs along the results.
    """
    if not (x.dequantised_from and w.dequantised_from):
        return None
    (_, x_scale, x_zero), (_, w_scale, w_zero) = x.dequantised_from, w.dequantised_from
    fits = x_scale.rank == x_zero.rank == 0 and {w_scale.rank, w_zero.rank} <= {0, scale_rank}
    return (x.dequantised_from, w.dequantised_from) if fits else None


def rescaled(total: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return pointwise(lambda y, a, b: y.astype(a.dtype) * (a * b), total, a_scale, b_scale)
