"""The time loop of a recurrent layer. Directions and sequences run side by side.

Where there are more tasks than those, a team shares each product by its panels. Every member then
updates a copy of the states of its own, so they wait for each other only once in a stage.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Kernel, Knobs, Schedule, describe
from tvm_ep.compiler.cpu.formats import precision
from tvm_ep.compiler.cpu.formats.format import Format, RowTable
from tvm_ep.compiler.cpu.formats.level_blocks import StateByLevels
from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.cpu.matmul.operands import Rows, point_at_rows
from tvm_ep.compiler.cpu.matmul.prepacked import Prepacked
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.cpu.teams import Team, in_teams
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import Expr, Pointer, address_of, const, fill, lift, reduce, where
from tvm_ep.compiler.ir.recurrence import Recurrence, Stage
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_WHOLE_PANEL = 1 << 24  # lines: so few rows gain nothing from taking a panel in parts
_WORK_OF_A_MEMBER = 1 << 15  # multiply-adds in a stage, for which waiting for the others pays


def kernel_for(layer: Recurrence) -> Kernel:
    target, extents = current_target(), {"batch": layer.sequence, "units": layer.unit}
    knobs = Knobs.of(describe("recurrent", layer.value.dtype, gates=layer.gates, **extents))
    matrices = [stage.weights.tensor for stage in layer.stages]
    units, columns = matrices[0].shape[-2:]
    format: Format
    if levels := layer.stages[0].levels:
        format = StateByLevels.of(target, levels)
    else:
        found = precision.candidates(target, matrices[0], units)
        format = precision.choose(target, found, units, columns, knobs)
    tile = Tile.choose(target, format, columns, knobs.get("vectors"))
    stages, operands, factors = [], [], []
    for stage, matrix in zip(layer.stages, matrices, strict=True):
        weights, own = format.balanced(matrix, matrix.shape[:1], units)
        operands.append(Prepacked.of(tile, levels or weights, [layer.direction], _WHOLE_PANEL))
        factors.append(Row(own[layer.direction, 0]) if own else None)
        stages.append(dataclasses.replace(stage, weights=operands[-1].first, levels=None))
    schedule = TimeLoop(tuple(operands), tuple(factors))
    return Kernel(dataclasses.replace(layer, stages=tuple(stages)), schedule)


@dataclass(frozen=True)
class TimeLoop(Schedule[Recurrence]):
    strategy = "time loop"
    operands: tuple[Prepacked, ...]  # of each stage
    factors: tuple[Row | None, ...]  # of each stage, if its weights are balanced

    def work(self, layer: Recurrence) -> Size:
        return layer.flops // 2

    def emit(self, code: CodeWriter, layer: Recurrence) -> None:
        tile = self.operands[0].tile
        dtype, units, batch = layer.value.dtype, layer.unit.extent, layer.sequence.extent
        pitch = round_up(max(stage.gates for stage in layer.stages) * units, tile.width)
        gates = code.scratch(dtype, maximum(batch, 2) * pitch)
        states = [code.scratch(dtype, batch * units) for _ in layer.initial]
        tables = {stage.source: code.scratch("int64", batch) for stage in layer.stages}
        for source, table in tables.items():
            point_at_rows(
                code, table, *tile.format.row_memory(code, states[source], units, batch), batch
            )
        count = len(layer.stages)
        last_round = layer.time.extent * count  # in which only the last update is left
        largest = minimum(
            pitch // tile.width, layer.gates * units * units // count // _WORK_OF_A_MEMBER
        )
        with (
            in_teams(code, layer.direction.extent * batch, largest, last_round + 1) as team,
            code.shared([layer.direction.extent], batch) as ((direction,), first, rows),
        ):
            own, schedule = substitute((layer, self), {layer.direction: direction})
            run = _Run(code, team, own, schedule, first, rows, states, gates, pitch)
            with team.in_round(0):
                run.start()
            longest = code.variable(run.longest())
            # A team's round holds the update of one stage, and the product of the next.
            start = code.index(maximum(code.round - 1, 0) // count)
            end = minimum(code.round // count + 1, layer.time.extent)
            end = code.integer(where(team.is_alone, lift(layer.time.extent), end))
            with code.loop(end - start, start) as turn:
                time = code.index(turn + own.is_reversed * (layer.time.extent - 1 - 2 * turn))
                for number, stage in enumerate(own.stages):
                    now = run.gates_in(turn * count + number)
                    with team.in_round(turn * count + number), code.when(lift(time) < longest):
                        now.multiply(number, tables[stage.source], turn)
                    with team.in_round(turn * count + number + 1):
                        now.update(stage, time, is_last=stage is own.stages[-1])
            with team.in_round(last_round), code.when(team.is_leader):
                run.finish()


@dataclass(frozen=True)
class _Run:
    """Some sequences in one direction."""

    code: CodeWriter
    team: Team
    layer: Recurrence
    schedule: TimeLoop
    first: Size
    rows: Size
    states: list[Pointer]
    gates: Pointer
    pitch: Size

    def _at(self, value: Expr, row: Size, unit: Size = 0, time: Size = 0) -> Expr:
        layer = self.layer
        return substitute(
            value, {layer.sequence: self.first + row, layer.unit: unit, layer.time: time}
        )

    def _state(self, number: int, row: Size, unit: Size) -> Expr:
        return self.states[number][row * self.layer.unit.extent + unit]

    def longest(self) -> Expr:
        """The length of the longest sequence. Nothing is multiplied at a later time."""
        return reduce("max", [self.rows], lambda row: self._at(self.layer.length, row))

    def start(self) -> None:
        with self.code.loop(self.rows) as row:
            for unit in self.code.vectors(self.layer.unit.extent):
                for number, initial in enumerate(self.layer.initial):
                    self.code.store(self._state(number, row, unit), self._at(initial, row, unit))

    def gates_in(self, number: Size) -> _Run:
        """The run with the gates of that round. A team has two sets, as some may still read one."""
        second = number % 2 * minimum(self.team.size - 1, 1)
        gates = self.team.theirs(0, self.gates + second * self.pitch)
        return dataclasses.replace(self, gates=gates)

    def multiply(self, number: int, table: Pointer, turn: Size) -> None:
        """Leaves the gates of that stage. `turn` counts the times that have gone by."""
        code, layer, units = self.code, self.layer, self.layer.unit.extent
        stage, operand = layer.stages[number], self.schedule.operands[number]
        with code.loop(self.rows) as row:
            state, place = address_of(self._state(stage.source, row, 0)), code.integer(table[row])
            operand.tile.format.round_row(code, state, units, place, self.schedule.factors[number])
        width = operand.tile.width
        first, panels = self.team.share(ceildiv(stage.gates * units, width))
        with code.loop(panels) as done:
            # Back and forth, so that weights which overflow the cache still mostly hit it.
            forwards = 1 - 2 * (turn % 2)
            panel = code.index(first + turn % 2 * (panels - 1) + forwards * done)
            rows = Rows(RowTable(table, self.rows, units), self.gates + panel * width, self.pitch)
            following = operand.panel(rows, panel + forwards * minimum(panels - 1 - done, 1))
            operand.multiply(code, rows, (panel * width, width), lambda *_: [following])

    def update(self, stage: Stage, time: Size, is_last: bool) -> None:
        code, layer, units = self.code, self.layer, self.layer.unit.extent
        with code.loop(self.rows) as row:
            with code.when(lift(time) < self._at(layer.length, row)):
                for unit in code.vectors(units, 2 * code.lanes):
                    values = [
                        self._bound(value, stage, row, unit, time) for _, value in stage.updates
                    ]
                    for (number, _), value in zip(
                        stage.updates, code.variables(values), strict=True
                    ):
                        code.store(self._state(number, row, unit), value)
                    if is_last:
                        with code.when(self.team.is_leader):
                            place = self._at(layer.store, row, unit, time)
                            code.store(place, self._state(0, row, unit))
            with code.otherwise(), code.when(self.team.is_leader):
                for unit in code.vectors(units if is_last else 0):
                    code.store(self._at(layer.store, row, unit, time), const(0, self.gates.dtype))

    def _bound(self, value: Expr, stage: Stage, row: Size, unit: Size, time: Size) -> Expr:
        value = self._at(value, row, unit, time)
        for number in range(len(self.states)):
            value = fill(value, self._state(number, row, unit), f"state{number}")
        for number in range(stage.gates):
            place = row * self.pitch + number * self.layer.unit.extent + unit
            value = fill(value, self.gates[place], f"gate{number}")
        return value

    def finish(self) -> None:
        """A sequence of no length ends in zeros, as in ORT."""
        with self.code.loop(self.rows) as row:
            has_run = self._at(self.layer.length, row) > 0
            for unit in self.code.vectors(self.layer.unit.extent):
                for number, place in enumerate(self.layer.final):
                    value = where(has_run, self._state(number, row, unit), 0)
                    self.code.store(self._at(place, row, unit), value)
