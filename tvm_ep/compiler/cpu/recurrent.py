"""The time loop of a recurrent layer. Directions and sequences run side by side."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.formats import dots, precision
from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.formats.balancing import balanced
from tvm_ep.compiler.cpu.formats.packing import as_lines, blocks_as_lines
from tvm_ep.compiler.cpu.formats.rounding import round_row
from tvm_ep.compiler.cpu.kernel import TiledKernel
from tvm_ep.compiler.cpu.matmul.microkernel import Span, Tile, point_at_rows
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import Expr, Pointer, address_of, const, fill, lift, where
from tvm_ep.compiler.ir.quantised import Quantised, known_value
from tvm_ep.compiler.ir.recurrence import Recurrence, Stage
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class TimeLoop(Recurrence, TiledKernel):
    tile: Tile | None = None
    factors: tuple[Row, ...] = ()  # of each stage, if its weights are balanced

    @property
    def work(self) -> Size:
        return self.flops // 2

    @property
    def workload(self) -> str:
        extents = {"batch": self.sequence, "units": self.unit}
        return describe("recurrent", self.value.dtype, gates=self.gates, **extents)

    def scheduled(self, target: Target, knobs: Knobs) -> TimeLoop:
        matrices = [stage.weights.element.args[0] for stage in self.stages]
        units, columns = matrices[0].shape[-2:]
        factors: tuple[Row, ...] = ()
        if codes := self.stages[0].levels:
            way = _for_codes(target, codes)
            lines = [blocks_as_lines(codes, way)]
        else:
            found = precision.candidates(target, matrices[0], units)
            way = precision.choose(target, found, units, columns, knobs)
            if way.row_values == "int16":
                pairs = [balanced(each, each.shape[:1], units, ()) for each in matrices]
                matrices = [weights for weights, _ in pairs]
                factors = tuple(Row(each[self.direction, 0]) for _, each in pairs)
            lines = [as_lines(matrix, way) for matrix in matrices]
        tile = Tile.choose(target, way, columns, knobs.get("vectors"))
        stages = tuple(
            dataclasses.replace(
                stage, weights=Row(tile.pack(each)[self.direction, 0, 0, 0]), levels=None
            )
            for stage, each in zip(self.stages, lines, strict=True)
        )
        return dataclasses.replace(self, stages=stages, tile=tile, factors=factors)

    def emit(self, code: CodeWriter) -> None:
        assert self.tile is not None
        dtype, units, batch = self.value.dtype, self.unit.extent, self.sequence.extent
        pitch = round_up(max(stage.gates for stage in self.stages) * units, self.tile.width)
        gates = code.scratch(dtype, batch * pitch)
        states = [code.scratch(dtype, batch * units) for _ in self.initial]
        tables = {stage.source: code.scratch("int64", batch) for stage in self.stages}
        way = self.tile.arithmetic
        for source, table in tables.items():
            rows, length = states[source], units
            if way.row_values:
                length = way.steps(units) * way.row_step_bytes
                rows = code.scratch("uint8", batch * length)
            point_at_rows(code, table, rows, length, batch)
        with code.shared([self.direction.extent], batch) as ((direction,), first, count):
            own = substitute(self, {self.direction: direction})
            run = _Run(code, own, first, count, states, gates, pitch)
            run.start()
            with code.loop(self.time.extent) as step:
                time = code.index(step + own.is_reversed * (self.time.extent - 1 - 2 * step))
                for stage, factors in itertools.zip_longest(own.stages, own.factors):
                    run.multiply(stage, factors, tables[stage.source], step)
                    run.update(stage, time, is_last=stage is own.stages[-1])
            run.finish()


def _for_codes(target: Target, weights: Quantised) -> Arithmetic:
    """A whole state is one block, whose codes less their zero point need 9 bits."""
    block, zero = -(-weights.levels.static_shape[-2] // 16) * 16, known_value(weights.zero)
    dot = dots.for_integers(target, range(-255, 256), range(256))
    return Arithmetic(dot, "uint8", block, None if zero is None else int(zero), row_values="uint8")


@dataclass(frozen=True)
class _Run:
    """Some sequences in one direction."""

    code: CodeWriter
    kernel: TimeLoop
    first: Size
    rows: Size
    states: list[Pointer]
    gates: Pointer
    pitch: Size

    def _at(self, value: Expr, row: Size, unit: Size = 0, time: Size = 0) -> Expr:
        kernel = self.kernel
        return substitute(
            value, {kernel.sequence: self.first + row, kernel.unit: unit, kernel.time: time}
        )

    def _state(self, number: int, row: Size, unit: Size) -> Expr:
        return self.states[number][row * self.kernel.unit.extent + unit]

    def start(self) -> None:
        with self.code.loop(self.rows) as row:
            for unit in self.code.vectors(self.kernel.unit.extent):
                for number, initial in enumerate(self.kernel.initial):
                    self.code.store(self._state(number, row, unit), self._at(initial, row, unit))

    def multiply(self, stage: Stage, factors: Row | None, table: Pointer, step: Size) -> None:
        code, tile, units = self.code, self.kernel.tile, self.kernel.unit.extent
        assert tile is not None
        steps = tile.arithmetic.steps(units)
        panels, panel_bytes = ceildiv(stage.gates * units, tile.width), steps * tile.step_bytes
        if tile.arithmetic.row_values:
            assert isinstance(units, int)
            with code.loop(self.rows) as row:
                state = address_of(self._state(stage.source, row, 0))
                round_row(code, tile.arithmetic, state, units, code.integer(table[row]), factors)
        with code.loop(panels) as number:
            # Back and forth, so that weights which overflow the cache still mostly hit it.
            forwards = 1 - 2 * (step % 2)
            panel = code.index(step % 2 * (panels - 1) + forwards * number)
            start = address_of(stage.weights.element) + panel * panel_bytes
            sums = self.gates + panel * tile.width
            ahead = forwards * minimum(panels - 1 - number, 1)
            prefetched = [Span(start + ahead * panel_bytes, panel_bytes)]
            tile.multiply(
                code,
                table,
                self.rows,
                steps,
                start,
                sums,
                sums_stride=self.pitch,
                prefetched=prefetched,
            )

    def update(self, stage: Stage, time: Size, is_last: bool) -> None:
        code, kernel, units = self.code, self.kernel, self.kernel.unit.extent
        with code.loop(self.rows) as row:
            with code.when(lift(time) < self._at(kernel.length, row)):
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
                            self._at(kernel.store, row, unit, time), self._state(0, row, unit)
                        )
            with code.otherwise():
                for unit in code.vectors(units if is_last else 0):
                    code.store(self._at(kernel.store, row, unit, time), const(0, self.gates.dtype))

    def _bound(self, value: Expr, stage: Stage, row: Size, unit: Size, time: Size) -> Expr:
        value = self._at(value, row, unit, time)
        for number in range(len(self.states)):
            value = fill(value, self._state(number, row, unit), f"state{number}")
        for number in range(stage.gates):
            place = row * self.pitch + number * self.kernel.unit.extent + unit
            value = fill(value, self.gates[place], f"gate{number}")
        return value

    def finish(self) -> None:
        """A sequence of no steps ends in zeros, as in ORT."""
        with self.code.loop(self.rows) as row:
            has_run = self._at(self.kernel.length, row) > 0
            for unit in self.code.vectors(self.kernel.unit.extent):
                for number, place in enumerate(self.kernel.final):
                    value = where(has_run, self._state(number, row, unit), 0)
                    self.code.store(self._at(place, row, unit), value)
