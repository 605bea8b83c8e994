"""The time loop of a recurrent layer. Directions and sequences run side by side."""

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
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import Expr, Pointer, address_of, const, fill, lift, where
from tvm_ep.compiler.ir.recurrence import Recurrence, Stage
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_WHOLE_PANEL = 1 << 24  # lines: so few rows gain nothing from taking a panel in parts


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
        gates = code.scratch(dtype, batch * pitch)
        states = [code.scratch(dtype, batch * units) for _ in layer.initial]
        tables = {stage.source: code.scratch("int64", batch) for stage in layer.stages}
        for source, table in tables.items():
            point_at_rows(
                code, table, *tile.format.row_memory(code, states[source], units, batch), batch
            )
        with code.shared([layer.direction.extent], batch) as ((direction,), first, count):
            own, schedule = substitute((layer, self), {layer.direction: direction})
            run = _Run(code, own, schedule, first, count, states, gates, pitch)
            run.start()
            with code.loop(layer.time.extent) as turn:
                time = code.index(turn + own.is_reversed * (layer.time.extent - 1 - 2 * turn))
                for number, stage in enumerate(own.stages):
                    run.multiply(number, tables[stage.source], turn)
                    run.update(stage, time, is_last=stage is own.stages[-1])
            run.finish()


@dataclass(frozen=True)
class _Run:
    """Some sequences in one direction."""

    code: CodeWriter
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

    def start(self) -> None:
        with self.code.loop(self.rows) as row:
            for unit in self.code.vectors(self.layer.unit.extent):
                for number, initial in enumerate(self.layer.initial):
                    self.code.store(self._state(number, row, unit), self._at(initial, row, unit))

    def multiply(self, number: int, table: Pointer, turn: Size) -> None:
        """Leaves the gates of that stage. `turn` counts the times that have gone by."""
        code, layer, units = self.code, self.layer, self.layer.unit.extent
        stage, operand = layer.stages[number], self.schedule.operands[number]
        with code.loop(self.rows) as row:
            state, place = address_of(self._state(stage.source, row, 0)), code.integer(table[row])
            operand.tile.format.round_row(code, state, units, place, self.schedule.factors[number])
        width = operand.tile.width
        panels = ceildiv(stage.gates * units, width)
        with code.loop(panels) as done:
            # Back and forth, so that weights which overflow the cache still mostly hit it.
            forwards = 1 - 2 * (turn % 2)
            panel = code.index(turn % 2 * (panels - 1) + forwards * done)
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
                        code.store(
                            self._at(layer.store, row, unit, time), self._state(0, row, unit)
                        )
            with code.otherwise():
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
