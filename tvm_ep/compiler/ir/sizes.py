"""Integer arithmetic on sizes and indices, kept as polynomials so that equal values look equal.

A remainder is written `x - d * (x // d)`. Splitting an index and flattening it again then
cancels, which is what makes a Reshape free. TVM's simplifier is not used: it needs `import tvm`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Union

from tvm_ep.compiler.ir.term import Term, interned, remembered, rewrite

Size = Union[int, "Sym"]
Shape = tuple[Size, ...]
Monomial = tuple["Sym", ...]

TYPICAL_SIZE = 64
"""Stands in for an unknown size wherever only speed or memory depends on the guess."""


class Sym(Term):
    """An integer that is known only at run time."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def terms(self) -> dict[Monomial, int]:
        return {(self,): 1}

    def __add__(self, other: Size) -> Size:
        return _sum(self, other, 1) if other else self

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return _sum(self, other, -1) if other else self

    def __rsub__(self, other: Size) -> Size:
        return _sum(other, self, -1)

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


class Symbol(Sym):
    """A free size or, with `signed`, any integer."""

    def __init__(self, name: str, signed: bool = False) -> None:
        super().__init__(())
        self.name = name
        self.low = -math.inf if signed else 0

    def __repr__(self) -> str:
        return self.name


class Axis(Sym):
    """A loop's index, from 0 up to `extent`."""

    def __init__(self, extent: Size) -> None:
        super().__init__((extent,))
        self.extent = extent
        self.axes = self.axes | {self}
        self.low, self.high = 0, max(bounds(extent)[1] - 1, 0)

    def rebuild(self, args: tuple[Any, ...]) -> Axis:
        return Axis(args[0])

    def __repr__(self) -> str:
        return f"i{self.serial}"


@remembered
def _bounds_of_product(monomial: Monomial) -> tuple[float, float]:
    low: float = 1
    high: float = 1
    for atom in monomial:
        ends = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
        low, high = min(ends), max(ends)
    return low, high


class Polynomial(Sym):
    def __init__(self, terms: dict[Monomial, int]) -> None:
        super().__init__(tuple(dict.fromkeys(atom for monomial in terms for atom in monomial)))
        self._terms = terms
        self.low = self.high = 0
        for monomial, coefficient in terms.items():
            low, high = _bounds_of_product(monomial)
            self.low += coefficient * (low if coefficient > 0 else high)
            self.high += coefficient * (high if coefficient > 0 else low)

    @property
    def terms(self) -> dict[Monomial, int]:
        return self._terms

    def rebuild(self, args: tuple[Any, ...]) -> Size:
        new = dict(zip(self.args, args, strict=True))
        return total(product([c, *map(new.__getitem__, m)]) for m, c in self._terms.items())

    def __repr__(self) -> str:
        factors = (m if m and c == 1 else (c, *m) for m, c in self._terms.items())
        return "(" + " + ".join("*".join(map(str, each)) for each in factors) + ")"


class SizeFunction(Sym):
    """`floordiv`, `minimum` or `maximum` of two sizes, where nothing simpler is known."""

    def __init__(self, name: str, a: Size, b: Size) -> None:
        super().__init__((a, b))
        self.name, self.left, self.right = name, a, b
        (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
        if name != "floordiv":
            pick = min if name == "minimum" else max
            self.low, self.high = pick(a_low, b_low), pick(a_high, b_high)
        elif isinstance(b, int):
            self.low, self.high = (x // b if math.isfinite(x) else x for x in (a_low, a_high))
        else:
            self.low, self.high = min(a_low, 0), max(a_high, 0)

    def rebuild(self, args: tuple[Any, ...]) -> Size:
        return {"floordiv": floordiv, "minimum": minimum, "maximum": maximum}[self.name](*args)

    def __repr__(self) -> str:
        return f"{self.name}{self.args}"


def terms_of(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Sym) else {(): size} if size else {}


def _from_terms(terms: dict[Monomial, int]) -> Size:
    terms = {monomial: c for monomial, c in terms.items() if c}
    if not any(terms):
        return terms.get((), 0)
    if len(terms) == 1:
        ((monomial, coefficient),) = terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return interned(frozenset(terms.items()), lambda: Polynomial(terms))


@remembered
def _sum(a: Size, b: Size, sign: int) -> Size:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * coefficient
    return _from_terms(terms)


@remembered
def _product(a: Sym, b: Size) -> Size:
    if not isinstance(b, Sym):
        return a if b == 1 else _from_terms({m: c * b for m, c in a.terms.items()})
    terms: dict[Monomial, int] = {}
    for left, x in a.terms.items():
        for right, y in b.terms.items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return _from_terms(terms)


def _call(name: str, a: Size, b: Size) -> Size:
    return interned((name, a, b), lambda: SizeFunction(name, a, b))


def total(sizes: Iterable[Size]) -> Size:
    terms: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, coefficient in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = size if result == 1 else result * size
    return result


def bounds(size: Size) -> tuple[float, float]:
    return (size.low, size.high) if isinstance(size, Sym) else (size, size)


def axes_of(size: Size) -> frozenset[Axis]:
    return size.axes if isinstance(size, Sym) else frozenset()


@remembered
def never_negative(size: Size) -> bool:
    """Whether a size can be proved to be at least zero."""
    if isinstance(size, int) or size.low >= 0:
        return bounds(size)[0] >= 0
    # Replace an atom by what bounds it on the harmful side: i by extent - 1, min(a, b) by a or b.
    for monomial, coefficient in size.terms.items():
        for atom in monomial:
            others = [other for other in monomial if other is not atom]
            if len(others) + 1 < len(monomial) or any(other.low < 0 for other in others):
                continue
            if limits := _limits(atom, upper=coefficient < 0):
                factor = product([coefficient, *others])
                return any(never_negative(size + factor * (limit - atom)) for limit in limits)
    return False


def _limits(atom: Sym, upper: bool) -> tuple[Size, ...]:
    if isinstance(atom, Axis) and upper:
        return (atom.extent - 1,)
    if isinstance(atom, SizeFunction) and atom.name == "minimum" and upper:
        return atom.left, atom.right
    return ()


@remembered
def minimum(a: Size, b: Size) -> Size:
    return a if never_negative(b - a) else b if never_negative(a - b) else _call("minimum", a, b)


@remembered
def maximum(a: Size, b: Size) -> Size:
    return b if never_negative(b - a) else a if never_negative(a - b) else _call("maximum", a, b)


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


def round_up(size: Size, multiple: Size) -> Size:
    return ceildiv(size, multiple) * multiple


@remembered
def floordiv(a: Size, b: Size) -> Size:
    """Divides and rounds down. A divisor below 1 counts as 1, which an empty tensor needs."""
    if isinstance(b, int):
        return a if b <= 1 else a // b if isinstance(a, int) else _divide_by_constant(a, b)
    quotient, rest = _long_division(a, b)
    if rest == 0 or (never_negative(rest) and never_negative(b - 1 - rest)):
        return quotient
    common = math.gcd(*b.terms.values())
    if common > 1 and not isinstance(reduced := floordiv(a, common), SizeFunction):
        return floordiv(reduced, floordiv(b, common))
    return _call("floordiv", a, b)


def _split(a: Size, divisor: int) -> tuple[Size, Size]:
    """q and r with a = q * divisor + r."""
    whole = {m: c // divisor for m, c in terms_of(a).items() if not m or c % divisor == 0}
    quotient = _from_terms(whole)
    return quotient, a - quotient * divisor


def _divide_by_constant(a: Sym, divisor: int) -> Size:
    quotient, rest = _split(a, divisor)
    low, high = bounds(rest)
    if isinstance(rest, int) or (low >= 0 and high < divisor):
        return quotient
    for factor in sorted({math.gcd(c, divisor) for m, c in rest.terms.items() if m} - {1}):
        coarse, fine = _split(rest, factor)
        if bounds(fine)[0] >= 0 and bounds(fine)[1] < factor:
            return quotient + floordiv(coarse, divisor // factor)
    shift = rest.terms.get((), 0)
    inner = rest - shift
    if (
        isinstance(inner, SizeFunction)
        and inner.name == "floordiv"
        and isinstance(inner.right, int)
    ):
        return quotient + floordiv(inner.left + shift * inner.right, inner.right * divisor)
    return quotient + _call("floordiv", rest, divisor)


def _long_division(a: Size, b: Sym) -> tuple[Size, Size]:
    """q and r with a = q * b + r, where no term of r is a multiple of b's leading term."""
    lead = max(b.terms, key=lambda monomial: (len(monomial), [atom.serial for atom in monomial]))
    quotient: Size = 0
    while True:
        for monomial, coefficient in terms_of(a).items():
            if coefficient % b.terms[lead] == 0 and (rest := _without(monomial, lead)) is not None:
                term = product([coefficient // b.terms[lead], *rest])
                quotient, a = quotient + term, a - term * b
                break
        else:
            return quotient, a


def _without(monomial: Monomial, factors: Monomial) -> list[Sym] | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


@remembered
def stride(index: Size, axis: Axis) -> Size | None:
    """How far an index moves when the axis moves by one, or None if it does not move evenly."""
    moving = []
    for monomial, coefficient in terms_of(index).items():
        dependent = [atom for atom in monomial if axis in atom.axes]
        if dependent == [axis]:
            moving.append(product([coefficient, *(a for a in monomial if a is not axis)]))
        elif dependent:
            return None
    return total(moving)


def ravel(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def unravel(flat: Size, shape: Sequence[Size]) -> Shape:
    index: list[Size] = []
    outer: Size = 0
    for axis, size in enumerate(shape):
        if size == 1:
            index.append(0)
            continue
        inner = floordiv(flat, product(shape[axis + 1 :]))
        index.append(inner - outer * size)
        outer = inner
    return tuple(index)


@remembered
def typical(size: Size, unknown: int = TYPICAL_SIZE) -> int:
    """The value that a size would have if every unknown had the typical size."""
    value = rewrite(
        size, lambda term, _: None if isinstance(term, Polynomial | SizeFunction) else unknown
    )
    assert isinstance(value, int)
    return value
