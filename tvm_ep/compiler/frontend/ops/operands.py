"""Reads the operands that shape an operator's code: inputs or, in old opsets, attributes."""

from collections.abc import Sequence

from tvm_ep.compiler.ir.assumptions import MismatchError, UnsupportedError
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import MOST_ELEMENTS, Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, Symbol, maximum
from tvm_ep.compiler.ir.term import walk

Ints = Tensor | Sequence[int]


def as_sizes(operand: Ints, what: str) -> Shape:
    """An operand's integers, which may be symbolic."""
    if not isinstance(operand, Tensor):
        return tuple(operand)
    if operand.content is None:
        raise UnsupportedError(f"the {what} cannot be known before the kernels run")
    values = tuple(operand.content.flat)
    sizes().consulted.update(term for term in walk(values) if isinstance(term, Symbol))
    return values


def _is_data(size: Size) -> bool:
    """Whether a size comes from a tensor's values, and so may be any 64-bit integer."""
    return any(isinstance(term, Symbol) and term.low < 0 for term in walk(size))


def limit_values(values: Sequence[Size], what: str) -> None:
    """Refuses values from data whose sums could overflow."""
    for value in filter(_is_data, values):
        sizes().require(value, -MOST_ELEMENTS, f"{what} is too large")
        sizes().require(MOST_ELEMENTS, value, f"{what} is too large")


def limit_product(factors: Sequence[Size]) -> None:
    """Refuses sizes from data whose product could overflow, before anything multiplies them."""
    if any(map(_is_data, factors)):
        room: Size = MOST_ELEMENTS
        for factor in factors:
            sizes().require(room, factor, "its result would be too large")
            room = room // maximum(factor, 1)


def as_ints(operand: Ints, what: str) -> tuple[int, ...]:
    return tuple(sizes().fixed(size, f"the {what}") for size in as_sizes(operand, what))


def as_floats(operand: Tensor | Sequence[float], what: str) -> tuple[float, ...]:
    return tuple(map(float, as_ints(operand, what) if isinstance(operand, Tensor) else operand))


def scalar(operand: Tensor) -> Expr:
    """The one element of a tensor, which is read at run time."""
    sizes().same(operand.size, 1, "the size of a scalar operand and 1")
    return operand[[0] * operand.rank]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise MismatchError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def as_axes(operand: Ints, rank: int) -> tuple[int, ...]:
    return tuple(axis_of(axis, rank) for axis in as_ints(operand, "list of axes"))


def expect(condition: bool, complaint: str) -> None:
    """Rejects the node as invalid unless a condition on its ranks or attributes holds."""
    if not condition:
        raise MismatchError(complaint)


def expect_shape(x: Tensor, shape: Shape, what: str) -> None:
    expect(x.rank == len(shape), f"{what} has rank {x.rank}, not {len(shape)}")
    for actual, expected in zip(x.shape, shape, strict=True):
        sizes().same(actual, expected, f"the actual and the expected size of {what}")


def supported_if(condition: object, reason: str) -> None:
    """Leaves the node to ORT unless the condition holds."""
    if not condition:
        raise UnsupportedError(reason)
