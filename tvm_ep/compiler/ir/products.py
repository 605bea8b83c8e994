"""Matrix products and convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ep.compiler.ir.assumptions import simpler
from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import TRUE, Expr, accumulator, const
from tvm_ep.compiler.ir.graph import Tensor, TensorOperation, current, sizes
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, product, unravel
from tvm_ep.compiler.ir.tensors import broadcast_reader
from tvm_ep.compiler.ir.windows import Window

_FEWEST_COLUMNS = 8  # for an epilogue, whose vectors run along them
_ZERO = const(0, "int32")


@dataclass(frozen=True)
class Exact:
    """Makes a product one of 8-bit levels less their zero points, which gives int32.

    In a `MatMul` all three broadcast against the result. In a `Convolution` the bias does; the
    image has one zero point, and the weights one for each filter, or one in all.
    """

    left_zero: Tensor
    right_zero: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class MatMul(TensorOperation):
    """Of two stacks of matrices that broadcast."""

    left: Tensor
    right: Tensor
    exact: Exact | None = None
    needed_rows: Tensor | None = None  # a count, beyond which nothing reads the result's rows


@dataclass(frozen=True)
class Convolution(TensorOperation):
    image: Tensor  # [batch, channel, ...]
    weights: Tensor  # [filter, channel of the group, ...]
    windows: tuple[Window, ...]
    groups: int
    exact: Exact | None = None


@dataclass(frozen=True)
class TransposedConvolution(TensorOperation):
    image: Tensor
    weights: Tensor  # [channel, filter of the group, ...]
    windows: tuple[Window, ...]  # each leads from an input to outputs
    groups: int


@dataclass(frozen=True)
class Product(Computation):
    """Sums left * right over `tap` and `depth`, for each batch, row and column."""

    batch: Axis
    row: Axis
    column: Axis
    tap: Axis
    depth: Axis
    left: Row  # by batch, row, tap and depth
    right: Row  # an element of a stack of matrices or, if its schedule packs them, their start
    inside_input: Expr = TRUE  # where false, `left` lies in the padding
    is_stored: Expr = TRUE  # where false, the row is not stored
    padding: Expr = _ZERO  # each element of a row that is not inside the input

    @property
    def takes_epilogue(self) -> bool:
        return bounds(self.column.extent)[1] >= _FEWEST_COLUMNS

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.batch, self.row, self.column

    @property
    def flops(self) -> Size:
        return 2 * product(axis.extent for axis in (*self.nest, self.tap, self.depth))


def as_product(a: Tensor, b: Tensor, result: Tensor) -> Product:
    """The product of two stacks of matrices that broadcast, over indices."""
    stack, inner = result.shape[:-2], simpler(a.shape[-1], b.shape[-2])
    left, right = (broadcast_reader(x, (*stack, *x.shape[-2:])) for x in (a, b))
    # Trailing axes of the stack over which b does not change are just more rows.
    own = len(stack)
    while own and (own <= len(stack) + 2 - b.rank or b.shape[own - len(stack) - 3] == 1):
        own -= 1
    tall = (*stack[own:], a.shape[-2])
    batch, row, column, depth = map(Axis, (product(stack[:own]), product(tall), b.shape[-1], inner))
    index = (*unravel(batch, stack[:own]), *unravel(row, tall))
    operands = Row(left((*index, depth)), depth), Row(right((*index[:-1], depth, column)))
    axes = batch, row, column, Axis(1), depth
    return Product(result[(*index, column)], accumulator(result.dtype), *axes, *operands)


def matmul(
    a: Tensor, b: Tensor, exact: Exact | None = None, needed_rows: Tensor | None = None
) -> Tensor:
    sizes().same(a.shape[-1], b.shape[-2], "the inner dimensions")
    stack = sizes().broadcast(a.shape[:-2], b.shape[:-2])
    y = Tensor((*stack, a.shape[-2], b.shape[-1]), "int32" if exact else a.dtype)
    for zero in (exact.left_zero, exact.right_zero) if exact else ():
        for ours, theirs in zip(y.shape, sizes().broadcast(y.shape, zero.shape), strict=True):
            sizes().same(ours, theirs, "the sizes of a zero point and the product")
    current().add(MatMul(*MatMul.into(y), a, b, exact, needed_rows))
    return y


def convolve(
    x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, exact: Exact | None = None
) -> Tensor:
    shape = (x.shape[0], w.shape[0], *(each.outputs for each in windows))
    y = Tensor(shape, "int32" if exact else x.dtype)
    current().add(Convolution(*Convolution.into(y), x, w, tuple(windows), groups, exact))
    return y


def convolve_transposed(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    y = Tensor((x.shape[0], groups * w.shape[1], *(each.outputs for each in windows)), x.dtype)
    current().add(
        TransposedConvolution(*TransposedConvolution.into(y), x, w, tuple(windows), groups)
    )
    return y
