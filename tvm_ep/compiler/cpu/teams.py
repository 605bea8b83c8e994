"""Lets several tasks work on one item, where a kernel has fewer items than tasks.

Such an item is a sequence of a recurrence, or a head of attention. The members of its team take
parts of it in rounds, and read each other's scratch once a round is over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.expr import TRUE, Expr, Pointer, below, lift, where
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class Team:
    """A team of one goes through all the rounds in a single call."""

    code: CodeWriter
    size: Size
    member: Size

    @property
    def is_alone(self) -> Expr:
        return below(self.size, 2)

    @property
    def is_leader(self) -> Expr:
        return below(self.member, 1)

    def in_round(self, number: Size) -> contextlib.AbstractContextManager[None]:
        is_now = lift(self.code.round).equals(number)
        return self.code.when(TRUE if self.size == 1 else self.is_alone | is_now)

    def share(self, count: Size) -> tuple[Size, Size]:
        """This member's even share of a range, as its start and length."""
        start = self.code.index(count * self.member // self.size)
        return start, self.code.index(count * (self.member + 1) // self.size - start)

    def theirs(self, member: Size, own: Pointer) -> Pointer:
        """Where another member has what this one has at a place in its scratch."""
        return self.code.in_other_scratch(member - self.member, own)


@contextlib.contextmanager
def in_teams(code: CodeWriter, items: Size, largest: Size, rounds: Size) -> Iterator[Team]:
    """Gives each item a team of at most `largest` tasks. Inside, `code.shared` deals to teams."""
    size = code.index(maximum(minimum(code.tasks // items, largest), 1))
    if size == 1:
        yield Team(code, 1, 0)
        return
    team = Team(code, size, code.index(code.task % size))
    with code.when(~team.is_alone):
        code.ask_for_rounds(rounds, items * size)
    code.task = code.index(code.task // size)
    code.tasks = code.integer(where(team.is_alone, lift(code.tasks), items))
    code.pieces = code.integer(where(team.is_alone, lift(code.pieces), 1))
    with code.when(below(code.task, code.tasks)):
        yield team
