"""The shapes of dot instructions: how many rows one takes, and how many words of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tvm_ep.compiler.ir.expr import Expr, Pointer, const
from tvm_ep.compiler.ir.sizes import Size

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

Add = Callable[[Expr, Expr, Expr], Expr]
"""One instruction: it takes a left operand, a right one and a total, and gives the new total."""

_QUAD = 4  # lanes, within which a matrix instruction works


@dataclass(frozen=True)
class Vector:
    """One word of one row, by a word of each lane's column."""

    rows: ClassVar[int] = 1
    words: ClassVar[int] = 1

    def add(
        self,
        code: CodeWriter,
        add: Add,
        totals: Sequence[Expr],
        lefts: Sequence[Pointer],
        word: Size,
        rights: Sequence[Sequence[Expr]],
    ) -> None:
        """Adds to the totals of whole groups of rows. `rights` has vectors for each word."""
        for number, vectors in enumerate(rights):
            for i, row in enumerate(lefts):
                left = code.variable(row[word + number])
                for right, total in zip(vectors, totals[i * len(vectors) :], strict=False):
                    code.assign(total, add(left, right, total))

    def rearranged(self, code: CodeWriter, totals: list[Expr], vectors: int) -> list[Expr]:
        """Turns totals that go row by row into the instruction's order, or back."""
        return totals

    def by_lanes(self, code: CodeWriter, add: Add) -> Add:
        """An instruction of this shape, made from one that works within each lane."""
        return add


@dataclass(frozen=True)
class Square(Vector):
    """In each four lanes, two words of two rows by two words of two columns, to four totals.

    A panel is laid out as for a `Vector`, so that a single row can be multiplied by one.
    """

    rows: ClassVar[int] = 2
    words: ClassVar[int] = 2

    def add(
        self,
        code: CodeWriter,
        add: Add,
        totals: Sequence[Expr],
        lefts: Sequence[Pointer],
        word: Size,
        rights: Sequence[Sequence[Expr]],
    ) -> None:
        vectors, lanes = len(rights[0]), code.width_of(totals[0])
        seconds = rights[1] if len(rights) > 1 else [each & const(0, "int32") for each in rights[0]]
        # For the first two columns of each four, and then for the last two.
        columns = [
            code.shuffle(a, b, _picks(lanes, (first, lanes + first, first + 1, lanes + first + 1)))
            for first in (0, 2)
            for a, b in zip(rights[0], seconds, strict=True)
        ]
        pair = code.lane(2, 2)
        place = word + pair if len(rights) > 1 else word
        for i in range(0, len(lefts), 2):
            upper, lower = code.variables([row[place] for row in lefts[i : i + 2]], pair)
            left = code.shuffle(upper, lower, range(_QUAD), code.lane(_QUAD, _QUAD))
            while (width := 2 * code.width_of(left)) <= lanes:
                left = code.shuffle(left, left, range(width), code.lane(width, width))
            for right, total in zip(columns, totals[i * vectors :], strict=False):
                code.assign(total, add(left, right, total))

    def rearranged(self, code: CodeWriter, totals: list[Expr], vectors: int) -> list[Expr]:
        lanes, result = code.width_of(totals[0]), []
        for start in range(0, len(totals) - vectors, 2 * vectors):
            for first in (0, 2):
                picks = _picks(lanes, (first, first + 1, lanes + first, lanes + first + 1))
                pairs = zip(
                    totals[start : start + vectors], totals[start + vectors :], strict=False
                )
                result += [code.shuffle(upper, lower, picks) for upper, lower in pairs]
        return result + totals[len(result) :]

    def by_lanes(self, code: CodeWriter, add: Add) -> Add:
        def add_square(left: Expr, right: Expr, total: Expr) -> Expr:
            lanes = code.width_of(total)
            for word in (0, 1):
                rows = code.shuffle(left, left, _picks(lanes, (word, word, word + 2, word + 2)))
                columns = code.shuffle(right, right, _picks(lanes, (word, word + 2) * 2))
                total = add(rows, columns, total)
            return total

        return add_square


def _picks(lanes: int, pattern: Sequence[int]) -> list[int]:
    """The same picks within each four lanes."""
    return [quad + pick for quad in range(0, lanes, _QUAD) for pick in pattern]
