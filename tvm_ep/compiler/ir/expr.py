"""Scalar expressions: what one element of a tensor is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Union

import numpy as np

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, Sym, axes_of, never_negative
from tvm_ep.compiler.ir.term import Term, find, interned, replace_terms

if TYPE_CHECKING:
    from tvm_ep.compiler.ir.graph import Tensor

Fields = ParamSpec("Fields")
Kind = TypeVar("Kind", bound="Expr")
Value = Union["Expr", Sym, bool, int, float]

ROUNDER = 1.5 * 2**23
"""Adding it to a float32 leaves the nearest integer in the low bits."""

_PREDICATES = {"less", "less_equal", "equal", "is_nan"}


def _operator(name: str, swap: bool = False) -> Callable[[Expr, Value], Expr]:
    return lambda self, other: apply(name, other, self) if swap else apply(name, self, other)


@dataclass(eq=False, repr=False)
class Expr(Term):
    """The base of the kinds of expression, which follow it. `node` makes them."""

    dtype: str

    def __post_init__(self) -> None:
        _, *fields, last = vars(self).values()
        super().__init__((*fields, *last) if isinstance(last, tuple) else (*fields, last))

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        kind: Callable[..., Expr] = type(self)
        return node(kind, self.dtype, *args)

    @classmethod
    def of(cls, value: Expr) -> Self:
        """The same expression, for a caller that knows it to be of this kind."""
        assert isinstance(value, cls), value
        return value

    def astype(self, dtype: str) -> Expr:
        if dtype == "float32" and (operands := operands_of(self, "level")):
            real, zero = operands  # This avoids a detour through the narrow format.
            return _shifted_level(real, zero) - (ROUNDER - zero.astype(dtype))
        return self if dtype == self.dtype else node(Operation, dtype, "cast", (self,))

    def reinterpret(self, dtype: str) -> Expr:
        return node(Operation, dtype, "reinterpret", (self,))

    def equals(self, other: Value) -> Expr:
        return apply("equal", self, other)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")

    def __and__(self, other: Value) -> Expr:
        both = lift(other, self.dtype)
        return both if self is TRUE else self if both is TRUE else apply("and", self, both)

    def __or__(self, other: Value) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return FALSE if self is TRUE else TRUE if self is FALSE else apply("not", self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __repr__(self) -> str:
        return f"{self.name if isinstance(self, Operation) else type(self).__name__}{self.args}"


@dataclass(eq=False, repr=False)
class Constant(Expr):
    value: float


@dataclass(eq=False, repr=False)
class SizeValue(Expr):
    """A size or an index, as an int64."""

    size: Size

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        return lift(*args)


@dataclass(eq=False, repr=False)
class IsNegative(Expr):
    """The one form in which sizes are compared, so that bounds on an axis can be read from it."""

    size: Size

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        return below(args[0], 0)


@dataclass(eq=False, repr=False)
class Load(Expr):
    """An element of a tensor, as the passes see it."""

    tensor: Tensor
    index: Shape

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        return node(Load, self.dtype, self.tensor, args[1:])

    @property
    def offset(self) -> Size:
        """In elements from the tensor's start, by its order in memory."""
        return self.tensor.offset(self.index)


@dataclass(eq=False, repr=False)
class Read(Expr):
    """An element in memory. Each `Load` becomes one before a kernel's code is written."""

    pointer: Pointer
    offset: Size


@dataclass(eq=False, repr=False)
class Reduction(Expr):
    """The "add", "mul", "max" or "min" of `body` over all indices of some axes of its own."""

    kind: str
    body: Expr
    over: tuple[Axis, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = self.axes.difference(self.over)

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        return node(Reduction, self.dtype, self.kind, args[1], args[2:])


@dataclass(eq=False, repr=False)
class Guarded(Expr):
    """A choice that reads memory only on the side that is taken."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        return guarded(*args)


@dataclass(eq=False, repr=False)
class Accumulator(Expr):
    """Stands for a kernel's raw result, or for one of several, until `fill` puts it in."""

    name: str


@dataclass(eq=False, repr=False)
class Register(Expr):
    """A variable of the function that is being written. With a `lane` it is a vector."""

    handle: object
    lane: Axis | None


@dataclass(eq=False, repr=False)
class Operation(Expr):
    """Arithmetic on its operands, as in `case Operation("select", (condition, a, b))`.

    `tir.operations` and `tir.math` have most names. The others are "cast", "reinterpret", "level",
    which `nearest_level` makes, and "opaque", which is its operand hidden from LLVM.
    """

    name: str
    operands: tuple[Expr, ...]
    __match_args__ = ("name", "operands")

    def __post_init__(self) -> None:
        Term.__init__(self, self.operands)

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        if self.name == "cast":
            return args[0].astype(self.dtype)
        return node(Operation, self.dtype, self.name, args)


@dataclass(eq=False, repr=False)
class Invocation(Expr):
    """A function of the C library or, with a signature, one of LLVM's intrinsics.

    An intrinsic works on the narrow elements of 32-bit lanes. Its signature names the elements of
    the result, and then those of each operand.
    """

    name: str
    signature: str
    operands: tuple[Expr, ...]

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        return node(Invocation, self.dtype, self.name, self.signature, args[2:])


class Pointer(Term):
    """An address, and the type of what lies there. `pointer[i]` is an element's expression."""

    def __init__(self, address: Size, dtype: str) -> None:
        super().__init__((address, dtype))
        self.address, self.dtype = address, dtype

    def rebuild(self, args: tuple[Any, ...]) -> Pointer:
        return Pointer(*args)

    def __getitem__(self, offset: Size) -> Expr:
        return node(Read, self.dtype, self, offset)

    def __add__(self, offset: Size) -> Pointer:
        return Pointer(self.address + offset * np.dtype(self.dtype).itemsize, self.dtype)


def address_of(element: Expr) -> Size:
    read = Read.of(element)
    return (read.pointer + read.offset).address


class Computed(Sym):
    """An index that comes from data. Whoever makes one has kept it within range."""

    low = 0

    def __init__(self, value: Expr) -> None:
        super().__init__((value,))
        self.value = value

    def rebuild(self, args: tuple[Any, ...]) -> Size:
        return as_index(*args)

    def __repr__(self) -> str:
        return repr(self.value)


def node(kind: Callable[Fields, Kind], *fields: Fields.args, **none: Fields.kwargs) -> Kind:
    """The one expression of a kind that has these fields, so that equal ones are identical."""
    return interned((kind, *fields), lambda: kind(*fields, **none))


def const(value: float, dtype: str) -> Expr:
    with np.errstate(all="ignore"):
        value = np.array(value).astype(dtype).item()
    # It is known by its text, since 0.0 equals -0.0 and NaN does not equal itself.
    return interned((Constant, dtype, repr(value)), lambda: Constant(dtype, value))


def operands_of(value: object, *names: str) -> tuple[Expr, ...]:
    """The operands of an `Operation` that has one of these names. Anything else has none."""
    return value.operands if isinstance(value, Operation) and value.name in names else ()


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def lift(value: Value, dtype: str = "int64") -> Expr:
    """A number or a size as an expression. An expression keeps its own type."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Sym):
        return node(SizeValue, "int64", value).astype(dtype)
    return const(value, dtype)


def as_index(value: Expr) -> Size:
    value = value.astype("int64")
    if isinstance(value, Constant):
        return int(value.value)
    if isinstance(value, SizeValue):
        return value.size
    return interned((Computed, value), lambda: Computed(value))


def accumulator(dtype: str, name: str = "") -> Expr:
    """Stands for a kernel's raw result, or for one of several, in an expression that uses it."""
    return node(Accumulator, dtype, name)


def _alike(values: Sequence[Value]) -> list[Expr]:
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), "int64")
    lifted = [lift(value, dtype) for value in values]
    if any(value.dtype != dtype for value in lifted):
        raise TypeError(f"mixed types: {[value.dtype for value in lifted]}")
    return lifted


def apply(name: str, *values: Value) -> Expr:
    operands = tuple(_alike(values))
    return node(Operation, "bool" if name in _PREDICATES else operands[0].dtype, name, operands)


def where(condition: Expr, then: Value, otherwise: Value) -> Expr:
    """Computes both sides, and picks one."""
    sides = _alike([then, otherwise])
    return node(Operation, sides[0].dtype, "select", (condition, *sides))


def guarded(condition: Expr, then: Value, otherwise: Value) -> Expr:
    """Reads memory only on the side that is taken, so the other may be out of bounds."""
    sides = _alike([then, otherwise])
    if isinstance(condition, Constant):
        return sides[0] if condition.value else sides[1]
    return node(Guarded, sides[0].dtype, condition, *sides)


def below(a: Size, b: Size) -> Expr:
    gap = a - b
    if never_negative(-1 - gap) or never_negative(gap):
        return const(not never_negative(gap), "bool")
    assert isinstance(gap, Sym)
    for axis in gap.args:  # 16 * i + lane < 64 is i < 4, the same in every lane
        if isinstance(axis, Axis) and axis not in axes_of(coarse := gap // axis.extent):
            return below(coarse, 0)
    return node(IsNegative, "bool", gap)


def inside(index: Sequence[Size], shape: Sequence[Size]) -> Expr:
    condition = TRUE
    for position, size in zip(index, shape, strict=True):
        condition = condition & below(-1, position) & below(position, size)
    return condition


def larger(a: Value, b: Value) -> Expr:
    """The maximum. NaN wins."""
    return apply("max", a, b)


def smaller(a: Value, b: Value) -> Expr:
    """The minimum. NaN wins."""
    return apply("min", a, b)


def clamp(x: Expr, low: Value, high: Value) -> Expr:
    """NaN in x passes through. If low exceeds high, the result is high."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def fma(a: Value, b: Value, c: Value) -> Expr:
    """a * b + c, with one rounding where the CPU can."""
    return apply("fma", a, b, c)


def nearest_level(real: Expr, zero: Expr) -> Expr:
    """Rounds a float32, adds the zero point and saturates. NaN is the lowest level, as in ORT."""
    return node(Operation, zero.dtype, "level", (real, zero))


def _shifted_level(real: Expr, zero: Expr) -> Expr:
    values = DTYPES[zero.dtype].values
    low, high = (limit - zero.astype("float32") for limit in (values[0], values[-1]))
    real = where(real > low, real, low)
    return where(real < high, real, high) + ROUNDER


def spelt_out_level(real: Expr, zero: Expr) -> Expr:
    """What `nearest_level` stands for."""
    return _shifted_level(real, zero).reinterpret("int32").astype(zero.dtype) + zero


def reductions(value: Any) -> list[Reduction]:
    return find(Reduction, value)


def fill(value: Expr, result: Expr, name: str = "") -> Expr:
    """Puts a kernel's raw result in the place of the accumulator."""
    return replace_terms(value, {accumulator(result.dtype, name): result})


def by_reciprocals(value: Expr) -> Expr:
    """Multiplies where it, or a term of its sum, would divide by a constant.

    That can change the last bit, so it is only for the argument of a smooth function.
    """
    match value:
        case Operation("add", terms) if any(operands_of(term, "div") for term in terms):
            return apply("add", *map(by_reciprocals, terms))
        case Operation("div", (dividend, Constant(value=divisor))) if value.is_float:
            return dividend * (1 / divisor) if 1e-30 < abs(divisor) < 1e30 else value
    return value


def identity_of(kind: str, dtype: str) -> Expr:
    """What a reduction over nothing gives."""
    if kind in ("add", "mul"):
        return const(kind == "mul", dtype)
    if dtype.startswith("float"):
        return const(math.inf if kind == "min" else -math.inf, dtype)
    if dtype == "bool":
        return const(kind == "min", dtype)
    return const(np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min, dtype)


def reduce(kind: str, extents: Sequence[Size], body: Callable[..., Expr]) -> Expr:
    """The "add", "mul", "max" or "min" of `body(*index)` over all indices within the extents."""
    index = [0 if extent == 1 else Axis(extent) for extent in extents]
    value = body(*index)
    axes = tuple(axis for axis in index if isinstance(axis, Axis))
    return node(Reduction, value.dtype, kind, value, axes) if axes else value
