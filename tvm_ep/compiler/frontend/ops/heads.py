"""What the attention operators have in common: heads, scales and biases."""

import math
from collections.abc import Callable

from tvm_ep.compiler.frontend.ops.operands import expect
from tvm_ep.compiler.ir.expr import Expr, apply
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, minimum
from tvm_ep.compiler.ir.tensors import crop, move_axis, reshape


def split_heads(x: Tensor, heads: Size) -> Tensor:
    """Queries, keys or values as [batch, head, position, feature]."""
    if x.rank == 4:
        return x
    expect(x.rank == 3, "an input's rank is neither 3 nor 4")
    sizes().require(heads, 1, "an input of rank 3 needs its number of heads")
    width = x.shape[2] // heads
    sizes().same(width * heads, x.shape[2], "the hidden size and whole heads")
    return move_axis(reshape(x, (*x.shape[:2], heads, width)), 1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return reshape(move_axis(x, 1, 2), (batch, length, heads * width))


def split_qkv(packed: Tensor, widths: Shape) -> list[Tensor]:
    """Queries, keys and values that lie side by side on the last axis."""
    sizes().same(sum(widths), packed.shape[-1], "the packed size and those of Q, K and V")
    return [crop(packed, packed.rank - 1, sum(widths[:i]), widths[i]) for i in range(3)]


def usual_scale(queries: Tensor) -> float:
    return 1 / math.sqrt(sizes().fixed(queries.shape[3], "the head size"))


def soft_capped(score: Expr, cap: float) -> Expr:
    return apply("tanh", score / cap) * cap if cap > 0 else score


def bias_reader(bias: Tensor, queries: Tensor) -> Callable[[Shape], Expr]:
    """Reads ORT's bias by a score's index. Whether it is broadcast is decided at run time."""
    expect(bias.rank == 4, "attention_bias does not have rank 4")
    for size, full in zip(bias.shape[:2], queries.shape, strict=False):
        sizes().same((size - 1) * (size - full), 0, "the sizes of attention_bias and the scores")
    sizes().same(bias.shape[2], queries.shape[2], "the rows of attention_bias and the queries")

    def read(index: Shape) -> Expr:
        outer = (minimum(i, size - 1) for i, size in zip(index, bias.shape[:2], strict=False))
        return bias[(*outer, *index[2:])].astype(queries.dtype)

    return read
