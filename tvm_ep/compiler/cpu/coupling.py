"""Couples pairs' probabilities by iteration, with a row in each lane.

It stops early, far from the limit, so to agree with ORT each row must stop where ORT's does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.ir.coupling import Coupling
from tvm_ep.compiler.ir.expr import Expr, const, lift, where
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_MOST_SWEEPS = 100
_TOLERANCE = 0.005  # over the number of classes
_COST_OF_A_PAIR = 256  # in multiply-adds


@dataclass(frozen=True)
class RowsInLanes(Schedule[Coupling]):
    strategy = "rows in lanes"

    def work(self, coupling: Coupling) -> Size:
        return coupling.row.extent * coupling.pair.extent * _COST_OF_A_PAIR

    def emit(self, code: CodeWriter, coupling: Coupling) -> None:
        rows, solver = coupling.row.extent, _Solver(code, coupling.own.extent)
        start, count = code.share(ceildiv(rows, code.lanes))
        with code.loop(count, start) as vector:
            first = code.index(vector * code.lanes)
            used = code.index(minimum(rows - first, code.lanes))
            with code.loop(coupling.pair.extent) as pair, code.loop(code.lanes) as i:
                at = {coupling.row: first + minimum(i, used - 1), coupling.pair: pair}
                code.store(solver.chances[pair * code.lanes + i], substitute(coupling.value, at))
            solver.solve()
            with code.loop(used) as i, code.loop(coupling.own.extent) as own:
                place = substitute(coupling.store, {coupling.row: first + i, coupling.own: own})
                code.store(place, solver.probabilities[own * code.lanes + i])


class _Solver:
    """Minimises p'Qp over the probabilities p, a class at a time."""

    def __init__(self, code: CodeWriter, classes: Size) -> None:
        self._code, self._classes, self._lane = code, classes, code.lane(code.lanes, code.lanes)
        self.chances, self._matrix, self.probabilities, self._products = (
            code.scratch("float32", count * code.lanes)
            for count in (classes * classes, classes * classes, classes, classes)
        )

    def _q(self, i: Size, j: Size) -> Expr:
        return self._matrix[(i * self._classes + j) * self._code.lanes + self._lane]

    def _p(self, i: Size) -> Expr:
        return self.probabilities[i * self._code.lanes + self._lane]

    def _qp(self, i: Size) -> Expr:
        return self._products[i * self._code.lanes + self._lane]

    def solve(self) -> None:
        code, zero = self._code, const(0, "float32")
        self._set_up()
        sweeps, is_going = code.variable(lift(0)), code.variable(const(1, "int32"), self._lane)
        with code.repeat(sweeps < _MOST_SWEEPS):
            objective, error = code.variable(zero, self._lane), code.variable(zero, self._lane)
            with code.loop(self._classes) as i:
                total = code.variable(zero, self._lane)
                with code.loop(self._classes) as j:
                    code.assign(total, total + self._q(i, j) * self._p(j))
                code.store(self._qp(i), total)
                code.assign(objective, objective + self._p(i) * total)
            with code.loop(self._classes) as i:
                gap = abs(self._qp(i) - objective)
                code.assign(error, where(gap > error, gap, error))
            limit = _TOLERANCE / lift(self._classes, "float32")
            code.assign(is_going, where(error < limit, 0, is_going))
            self._sweep(objective, is_going)
            code.assign(sweeps, where(code.across("max", is_going) > 0, sweeps + 1, _MOST_SWEEPS))

    def _set_up(self) -> None:
        code, classes = self._code, self._classes
        with code.loop(classes) as i:
            code.store(self._p(i), 1 / lift(classes, "float32"))
            code.store(self._q(i, i), const(0, "float32"))
        pair = code.variable(lift(0))
        with code.loop(classes) as i, code.loop(classes - 1 - i, i + 1) as j:
            wins = code.variable(self.chances[code.integer(pair) * code.lanes + self._lane])
            code.store(self._q(i, i), self._q(i, i) + (1 - wins) * (1 - wins))
            code.store(self._q(j, j), self._q(j, j) + wins * wins)
            for place in (self._q(i, j), self._q(j, i)):
                code.store(place, -(1 - wins) * wins)
            code.assign(pair, pair + 1)

    def _sweep(self, objective: Expr, is_going: Expr) -> None:
        code = self._code
        with code.loop(self._classes) as i:
            change = (objective - self._qp(i)) / self._q(i, i)
            change = code.variable(where(is_going > 0, change, 0))
            code.store(self._p(i), self._p(i) + change)
            growth = change * (change * self._q(i, i) + 2 * self._qp(i))
            code.assign(objective, (objective + growth) / (1 + change) / (1 + change))
            with code.loop(self._classes) as j:
                code.store(self._qp(j), (self._qp(j) + change * self._q(i, j)) / (1 + change))
                code.store(self._p(j), self._p(j) / (1 + change))
