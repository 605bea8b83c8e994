"""The product of two stacks of matrices, as a kernel."""

from tvm_ep.compiler.cpu.byte_gemm import ByteGemm
from tvm_ep.compiler.cpu.gemm import Gemm
from tvm_ep.compiler.ir.assumptions import simpler
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import accumulator, reduce
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Shape, product, unravel
from tvm_ep.compiler.ir.tensors import broadcast_reader, compute

_FEW_ROWS = (1, 2)


def kernel_for(right: Tensor) -> type[Gemm]:
    return ByteGemm if right.dtype == "int8" else Gemm


def multiply(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """Of two stacks of matrices that broadcast. uint8 by int8, in fours, gives int32."""
    stack, inner = shape[:-2], simpler(a.shape[-1], b.shape[-2])
    left = broadcast_reader(a, (*stack, *a.shape[-2:]))
    right = broadcast_reader(b, (*stack, *b.shape[-2:]))
    # Trailing axes of the stack over which b does not change are just more rows.
    own = len(stack)
    while own and (own <= len(stack) + 2 - b.rank or b.shape[own - len(stack) - 3] == 1):
        own -= 1
    tall = (*stack[own:], a.shape[-2])
    if not b.recipe and b.dtype != "int8" and (product(tall) in _FEW_ROWS or inner == 1):
        return compute(  # packing b would take longer than the product
            (*stack, a.shape[-2], b.shape[-1]),
            lambda *i: reduce(
                "add", [inner], lambda k: left((*i[:-1], k)) * right((*i[:-2], k, i[-1]))
            ),
        )
    batch, row, column, depth = map(Axis, (product(stack[:own]), product(tall), b.shape[-1], inner))
    index = (*unravel(batch, stack[:own]), *unravel(row, tall))
    result = Tensor((*stack, a.shape[-2], b.shape[-1]), "int32" if b.dtype == "int8" else a.dtype)
    operands = Row(left((*index, depth)), depth), Row(right((*index[:-1], depth, column)))
    axes = batch, row, column, Axis(1), depth
    current().add(
        kernel_for(b)(result[(*index, column)], accumulator(result.dtype), *axes, *operands)
    )
    return result
