"""What the compiler takes for granted about sizes. Each assumption becomes a guard at run time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm_ep.compiler.ir.sizes import Shape, Size, Sym, Symbol, bounds, never_negative, typical
from tvm_ep.compiler.ir.term import replace_terms, walk

_LARGE_SIZES = (1 << 20, 3**15)


class UnsupportedError(Exception):
    """A node that is left to ORT. The message is the reason."""


class MismatchError(Exception):
    """Sizes for which a node is invalid."""


@dataclass(frozen=True)
class Guard:
    """`size` must be zero or, if not `exact`, at least zero.

    With a complaint, a run that fails it is invalid. Without one, it needs another variant.
    """

    size: Size
    exact: bool
    complaint: str = ""


def simpler(a: Size, b: Size) -> Size:
    """The one with fewer terms, of two sizes that are known to be equal."""
    return min(a, b, key=lambda size: len(list(walk(size))))


def _is_usually_one(size: Size) -> bool:
    """Whether a size is 1 once the free ones are large, as the length of `x[-1:]` is."""
    return all(typical(size, large) == 1 for large in _LARGE_SIZES)


class Assumptions:
    """Decides questions about sizes: by an example run if there is one, or by the usual case."""

    def __init__(self, has_example: bool, known: Mapping[Symbol, Size] | None = None) -> None:
        self.known = known or {}  # what an earlier lowering solved, to be put in at the inputs
        self.has_example = has_example
        self.example: dict[Symbol, int] = {}
        self.guards: dict[tuple[Size, bool], Guard] = {}
        self.solved: dict[Symbol, Size] = {}  # symbols that an assumed equality has pinned down
        self.node = ""
        # 1 if the node runs and 0 if not, as a size; None in a branch that depends on data.
        self.is_reached: Size | None = 1
        self.consulted: set[Symbol] = set()  # the symbols in tensors that were read as sizes
        self.varying: set[Sym] = set()  # those that each iteration of a loop computes anew

    def _value(self, size: Size) -> int:
        return typical(replace_terms(size, self.example if self.has_example else self.solved))

    def _guard(self, size: Size, exact: bool, complaint: str = "") -> None:
        is_proved = size == 0 if exact else never_negative(size)
        if not is_proved:
            if self.is_reached is None:
                complaint = ""  # the run is valid if it takes the other branch
            else:
                size = size * self.is_reached
            message = complaint and f"{self.node}: {complaint}"
            self.guards.setdefault((size, exact), Guard(size, exact, message))

    def varies(self, size: Size) -> bool:
        """Whether a size changes from one iteration of a loop to the next."""
        return not self.varying.isdisjoint(walk(size))

    def is_assumed_equal(self, a: Size, b: Size) -> bool:
        """Whether a == b follows from what is already assumed. It assumes nothing more."""
        gap = (a - b) * (self.is_reached or 1)
        is_guarded = (gap, True) in self.guards or (-gap, True) in self.guards
        return is_guarded or replace_terms(a - b, self.solved) == 0

    def at_least(self, size: Size, limit: Size) -> bool:
        """Whether size >= limit. The answer is guarded."""
        answer = self._value(size - limit) >= 0
        self._guard(size - limit if answer else limit - size - 1, exact=False)
        return answer

    def usually_at_least(self, size: Size, limit: Size) -> bool:
        """As `at_least`, but without an example the answer is yes wherever that is possible."""
        if self.has_example or bounds(size - limit)[1] < 0:
            return self.at_least(size, limit)
        self._guard(size - limit, exact=False)
        return True

    def usually_equal(self, a: Sequence[Size], b: Sequence[Size]) -> bool:
        """Whether two shapes are equal, or without an example may be. Only a yes is guarded."""
        if not all(map(self._may_equal, a, b)):
            return False
        for pair in zip(a, b, strict=True):
            self._equate(*pair)
        return True

    def are_equal(self, a: Size, b: Size) -> bool:
        """Whether a == b. The answer is guarded."""
        return self.at_least(a, b) and self.at_least(b, a)

    def fixed(self, size: Size, what: str) -> int:
        """The value of a size on which the code's structure depends."""
        if not isinstance(size, Sym):
            return size
        if not self.has_example:
            raise UnsupportedError(f"{what} is not known until run time")
        self._equate(size, self._value(size))
        return self._value(size)

    def require(self, size: Size, limit: Size, complaint: str) -> None:
        """The node is invalid unless size >= limit."""
        if bounds(size - limit)[1] < 0 or (self.has_example and self._value(size - limit) < 0):
            self._guard(limit - size - 1, exact=False)
            raise MismatchError(complaint)
        self._guard(size - limit, exact=False, complaint=complaint)

    def same(self, a: Size, b: Size, what: str) -> Size:
        """The node is invalid unless a == b. Returns the simpler of the two."""
        if not self._may_equal(a, b):
            self.are_equal(a, b)
            raise MismatchError(f"{what} differ: {self._value(a)} and {self._value(b)}")
        return self._equate(a, b, f"{what} differ")

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                result[axis] = self._broadcast(result[axis], size)
        return tuple(result)

    def is_broadcast(self, size: Size, to: Size) -> bool:
        """Whether a size that `broadcast` has taken is a 1 that is repeated."""
        if self.has_example:
            return size == 1 or self._value(size) != self._value(to)
        return size == 1 or (_is_usually_one(size) and not _is_usually_one(to))

    def _broadcast(self, a: Size, b: Size) -> Size:
        if a == 1 or b == 1:
            return b if a == 1 else a
        for one, other in ((a, b), (b, a)):
            is_one = self._value(one) == 1 or not self.has_example
            if is_one and self.is_broadcast(one, other):
                self._equate(one, 1)
                return other
        if self._may_equal(a, b):
            return self._equate(a, b)
        return self.same(a, b, "sizes that must broadcast")

    def _may_equal(self, a: Size, b: Size) -> bool:
        low, high = bounds(a - b)
        return self._value(a - b) == 0 if self.has_example else low <= 0 <= high

    def _equate(self, a: Size, b: Size, complaint: str = "") -> Size:
        self._guard(a - b, exact=True, complaint=complaint)
        if self.is_reached == 1:
            self._solve(replace_terms(a, self.solved), replace_terms(b, self.solved))
        return simpler(a, b)

    def _solve(self, a: Size, b: Size) -> None:
        for symbol, value in sorted(((b, a), (a, b)), key=lambda pair: bounds(pair[0])[0]):
            if isinstance(symbol, Symbol) and symbol not in walk(value):
                known = {symbol: value}
                self.solved = {s: replace_terms(v, known) for s, v in self.solved.items()} | known
                return
