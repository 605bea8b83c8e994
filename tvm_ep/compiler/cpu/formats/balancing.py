"""Moves each channel's magnitude from the weights to the rows, before both are rounded in blocks.

The elements of a block share a scale, so a huge one rounds the others away. That does no harm if
its terms are huge too. With each channel's largest weight made at least 1, an element of a row is
no larger than its largest term, and one whose weights are all zero is zero.
"""

from collections.abc import Sequence

from tvm_ep.compiler.ir.expr import where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Shape, Size, product
from tvm_ep.compiler.ir.tensors import in_row_major, made_at_load, precomputed, reshape


def balanced(
    matrices: Tensor, stack: Shape, depth: Size, shared: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The weights divided by a factor for each channel, and the [*stack, depth] factors.

    `matrices` is read as [*stack, tap, depth, column]. Along the `shared` axes of the stack the
    matrices meet the same rows, so they have the same factors.
    """
    columns = matrices.shape[-1]
    taps = product(matrices.shape[:-1]) // product((*stack, depth))
    by_tap = reshape(matrices, (*stack, taps, depth, columns))
    own = [1 if axis in shared else size for axis, size in enumerate(stack)]
    factors = made_at_load("balance", (*own, 1, depth, 1), "float32", by_tap, argument=shared)
    evened = precomputed(lambda w, factor: w / where(factor.equals(0), 1, factor), by_tap, factors)
    return reshape(evened, matrices.shape), in_row_major(reshape(factors, (*own, depth)))
