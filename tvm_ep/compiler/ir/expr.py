"""Scalar expressions: what one element of a tensor is. Float arithmetic is never rearranged."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.sizes import Axis, Size, Sym, axes_of, never_negative
from tvm_ep.compiler.ir.term import Term, interned, rewrite, walk

Value = Union["Expr", Sym, bool, int, float]

ROUNDER = 1.5 * 2**23
"""Adding it to a float32 leaves the nearest integer in the low bits."""

_PREDICATES = {"less", "less_equal", "equal", "is_nan"}


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Value], Expr]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Expr(Term):
    """An operation and its arguments. `tir.operations` lists the arithmetic ones. The rest:

    const(value)                     index(size), negative(size)
    load(tensor, *indices)           read(memory, offset), which a load becomes once laid out
    reduce(kind, body, *axes)        guarded(condition, value, otherwise), which is lazy
    accumulator(name), which a kernel fills     register(handle), made during code generation
    level(real, zero), which `nearest_level` makes     opaque(x), which is x, hidden from LLVM
    intrinsic(name, signature, *words), one of LLVM's, on the narrow elements of 32-bit lanes
    """

    def __init__(self, op: str, dtype: str, args: tuple[Any, ...]) -> None:
        super().__init__(args)
        self.op, self.dtype = op, dtype
        if op == "reduce":
            self.axes = self.axes.difference(args[2:])

    def rebuild(self, args: tuple[Any, ...]) -> Expr:
        if self.op == "index":
            return lift(args[0])
        if self.op == "negative":
            return below(args[0], 0)
        if self.op == "guarded":
            return guarded(*args)
        if self.op == "cast":
            result: Expr = args[0].astype(self.dtype)
            return result
        return node(self.op, self.dtype, *args)

    def astype(self, dtype: str) -> Expr:
        if self.op == "level" and dtype == "float32":  # with no detour through the narrow format
            return _shifted_level(*self.args) - (ROUNDER - self.args[1].astype(dtype))
        return self if dtype == self.dtype else node("cast", dtype, self)

    def reinterpret(self, dtype: str) -> Expr:
        return node("reinterpret", dtype, self)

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
        return repr(self.args[0]) if self.op in ("const", "index") else f"{self.op}{self.args}"


class Pointer(Term):
    """An address, and the type of what lies there. `pointer[i]` is an element's expression."""

    def __init__(self, address: Size, dtype: str) -> None:
        super().__init__((address, dtype))
        self.address, self.dtype = address, dtype

    def rebuild(self, args: tuple[Any, ...]) -> Pointer:
        return Pointer(*args)

    def __getitem__(self, offset: Size) -> Expr:
        return node("read", self.dtype, self, offset)

    def __add__(self, offset: Size) -> Pointer:
        return Pointer(self.address + offset * np.dtype(self.dtype).itemsize, self.dtype)


def address_of(read: Expr) -> Size:
    pointer: Pointer = read.args[0] + read.args[1]
    return pointer.address


class Computed(Sym):
    """An index that comes from data. Whoever makes one has kept it within range."""

    low = 0

    def rebuild(self, args: tuple[Any, ...]) -> Size:
        return as_index(args[0])

    def __repr__(self) -> str:
        return repr(self.args[0])


def node(op: str, dtype: str, *args: Any) -> Expr:
    # By its text, since 0.0 equals -0.0 and NaN does not equal itself.
    key = repr(args[0]) if op == "const" else args
    return interned((op, dtype, key), lambda: Expr(op, dtype, args))


def const(value: float, dtype: str) -> Expr:
    with np.errstate(all="ignore"):
        return node("const", dtype, np.array(value).astype(dtype).item())


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def lift(value: Value, dtype: str = "int64") -> Expr:
    """A number or a size as an expression. An expression keeps its own type."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Sym):
        return node("index", "int64", value).astype(dtype)
    return const(value, dtype)


def as_index(value: Expr) -> Size:
    value = value.astype("int64")
    if value.op in ("const", "index"):
        size: Size = value.args[0]
        return size
    return interned(("computed", value), lambda: Computed((value,)))


def accumulator(dtype: str, name: str = "") -> Expr:
    """Stands for a kernel's raw result, or for one of several, in an expression that uses it."""
    return node("accumulator", dtype, name)


def _alike(values: Sequence[Value]) -> list[Expr]:
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), "int64")
    lifted = [lift(value, dtype) for value in values]
    if any(value.dtype != dtype for value in lifted):
        raise TypeError(f"mixed types: {[value.dtype for value in lifted]}")
    return lifted


def apply(op: str, *values: Value) -> Expr:
    args = _alike(values)
    return node(op, "bool" if op in _PREDICATES else args[0].dtype, *args)


def where(condition: Expr, then: Value, otherwise: Value) -> Expr:
    """Computes both sides, and picks one."""
    sides = _alike([then, otherwise])
    return node("select", sides[0].dtype, condition, *sides)


def guarded(condition: Expr, then: Value, otherwise: Value) -> Expr:
    """Reads memory only on the side that is taken, so the other may be out of bounds."""
    sides = _alike([then, otherwise])
    if condition.op == "const":
        return sides[not condition.args[0]]
    return node("guarded", sides[0].dtype, condition, *sides)


def below(a: Size, b: Size) -> Expr:
    gap = a - b
    if never_negative(-1 - gap) or never_negative(gap):
        return const(not never_negative(gap), "bool")
    assert isinstance(gap, Sym)
    for axis in gap.args:  # 16 * i + lane < 64 is i < 4, the same in every lane
        if isinstance(axis, Axis) and axis not in axes_of(coarse := gap // axis.extent):
            return below(coarse, 0)
    return node("negative", "bool", gap)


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
    return node("level", zero.dtype, real, zero)


def _shifted_level(real: Expr, zero: Expr) -> Expr:
    values = DTYPES[zero.dtype].values
    low, high = (limit - zero.astype("float32") for limit in (values[0], values[-1]))
    real = where(real > low, real, low)
    return where(real < high, real, high) + ROUNDER


def spelt_out_level(real: Expr, zero: Expr) -> Expr:
    """What `nearest_level` stands for."""
    return _shifted_level(real, zero).reinterpret("int32").astype(zero.dtype) + zero


def reductions(value: Any) -> list[Expr]:
    return [term for term in walk(value) if isinstance(term, Expr) and term.op == "reduce"]


def fill(value: Expr, result: Expr, name: str = "") -> Expr:
    """Puts a kernel's raw result in the place of the accumulator."""
    gap = accumulator(result.dtype, name)
    return rewrite(value, lambda term, _: result if term is gap else None)


def by_reciprocals(value: Expr) -> Expr:
    """Multiplies where it, or a term of its sum, would divide by a constant.

    That can change the last bit, so it is only for the argument of a smooth function.
    """
    if value.op == "add" and any(term.op == "div" for term in value.args):
        return apply(value.op, *map(by_reciprocals, value.args))
    if value.op == "div" and value.is_float and value.args[1].op == "const":
        divisor = value.args[1].args[0]
        return value.args[0] * (1 / divisor) if 1e-30 < abs(divisor) < 1e30 else value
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
    axes = [axis for axis in index if isinstance(axis, Axis)]
    return node("reduce", value.dtype, kind, value, *axes) if axes else value
