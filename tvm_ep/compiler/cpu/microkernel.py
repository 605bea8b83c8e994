"""The register tile at the heart of every matrix product, and the panels that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, below, const, lift
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum, round_up
from tvm_ep.compiler.ir.tensors import cast, in_row_major, move_axis, pad_end, reshape

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_MOST_ROWS = 8  # each needs a general register for its pointer
_MOST_VECTORS = 4
_CACHE_LINE = 64
_SUMS_IN_FLIGHT = 8  # that hide the latency of a multiply-add
_MOST_UNROLLED = 4


@dataclass(frozen=True)
class Tile:
    """Multiplies rows, given as a table of pointers, by a panel `width` columns wide.

    With int8 panels the rows are uint8, and one step takes four of each, as one 32-bit word.
    """

    dtype: str  # of the sums
    panel_dtype: str
    height: int
    vectors: int
    lanes: int
    operation: str = "fma"  # or one of `codegen.dot_products`

    @staticmethod
    def choose(
        target: Target, dtype: str, columns: Size, vectors: int | None = None, panel_dtype: str = ""
    ) -> Tile:
        full = target.lanes(np.dtype(dtype).itemsize)
        operation = "dot_of_bytes" if panel_dtype == "int8" else "fma"
        # Without a dot-product instruction, a product takes a register before it is added.
        spare = 2 if panel_dtype == "int8" and not target.has_byte_dot else 1

        def cost(tile: Tile) -> float:
            padded = round_up(columns, tile.width)
            loads_per_multiply = (1 / tile.vectors + 1 / tile.height) * full / tile.lanes
            return (padded if isinstance(padded, int) else 1) * (1 + loads_per_multiply / 4)

        def tile(count: int, lanes: int) -> Tile:
            height = max(1, min(_MOST_ROWS, (target.registers - spare - count) // count))
            return Tile(dtype, panel_dtype or dtype, height, count, lanes, operation)

        counts = [vectors] if vectors else range(1, _MOST_VECTORS + 1)
        widths = [full, full // 2] if target.splits_vectors and not vectors else [full]
        return min((tile(count, lanes) for count in counts for lanes in widths), key=cost)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def group(self) -> int:
        """The elements of a row that one step takes."""
        return 4 if self.panel_dtype == "int8" else 1

    @property
    def step_bytes(self) -> int:
        """Of the panel."""
        return self.width * self.group * np.dtype(self.panel_dtype).itemsize

    @property
    def row_step_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * (2 if self.operation == "dot_of_pairs" else 1)

    def pack(self, matrices: Tensor) -> Tensor:
        """[..., depth, columns] as [..., panel, step, width * group]."""
        *batch, depth, columns = matrices.shape
        panels, steps = ceildiv(columns, self.width), depth // self.group
        padded = pad_end(cast(matrices, self.panel_dtype), (*batch, depth, panels * self.width))
        split = reshape(padded, (*batch, steps, self.group, panels, self.width))
        ordered = move_axis(move_axis(split, -3, -1), -3, -4)
        return in_row_major(reshape(ordered, (*batch, panels, steps, self.width * self.group)))

    def multiply(
        self,
        code: CodeWriter,
        table: Pointer,
        rows: Size,
        steps: Size,
        panel: Size,
        sums: Pointer,
        *,
        sums_stride: Size | None = None,
        taps: Size = 1,
        table_stride: Size = 0,
        skip_bytes: Size = 0,
        accumulate: Size = 0,
        prefetched: Sequence[Span] = (),
    ) -> None:
        """Sets, or adds to, `rows` rows of `sums`. Meanwhile it prefetches what is `prefetched`.

        A row is `taps` runs of `steps` steps. Each run starts `skip_bytes` after its pointer.
        """
        stride = self.width if sums_stride is None else sums_stride
        left = (table.address, table_stride, skip_bytes, taps, steps)
        operands = _Operands(rows, *left, panel, sums.address, stride, accumulate)
        code.call(
            _Multiply(self, len(prefetched)), *operands, *(n for span in prefetched for n in span)
        )

    def multiply_panels(
        self,
        code: CodeWriter,
        table: Pointer,
        rows: Size,
        steps: Size,
        panels: Pointer,
        columns: Size,
        sums: Pointer,
        stride: Size,
    ) -> None:
        """By a whole matrix of `columns` columns. A row of `sums` has room for whole panels."""
        with code.loop(ceildiv(columns, self.width)) as panel:
            start = panels.address + panel * steps * self.step_bytes
            self.multiply(
                code, table, rows, steps, start, sums + panel * self.width, sums_stride=stride
            )


class Span(NamedTuple):
    """Memory that will soon be needed."""

    address: Size
    bytes: Size

    def halves(self) -> tuple[Span, Span]:
        """Two spans arrive twice as fast as one, which matters when there are few rows."""
        return Span(self.address, self.bytes // 2), Span(
            self.address + self.bytes // 2, self.bytes // 2
        )

    def part(self, number: Size, count: Size) -> Span:
        each = self.bytes // count
        return Span(self.address + number * each, each)


class _Operands(NamedTuple):
    rows: Size
    table: Size
    table_stride: Size
    skip_bytes: Size
    taps: Size
    steps: Size
    panel: Size
    sums: Size
    sums_stride: Size
    accumulate: Size


@dataclass(frozen=True)
class _Multiply:
    """The function behind `Tile.multiply`. It has code for every height, so no row is wasted."""

    tile: Tile
    spans: int

    def emit(self, code: CodeWriter, *arguments: Size) -> None:
        count, tile, height = len(_Operands._fields), self.tile, self.tile.height
        given, spans = _Operands(*arguments[:count]), arguments[count:]
        whole = code.index(given.rows // height)
        # Each step prefetches a little of each span: its share, but at most a line.
        steps = ceildiv(given.rows, height) * given.taps * given.steps
        paces = [
            Span(address, code.index(minimum(ceildiv(size, steps), _CACHE_LINE)))
            for address, size in zip(spans[::2], spans[1::2], strict=True)
        ]
        unrolled = min(max(4 * _CACHE_LINE // tile.step_bytes, 1), _MOST_UNROLLED)
        with code.loop(whole) as number:
            # LLVM would regroup unrolled integer sums, and run out of registers.
            _Pass(code, tile, given, height, number, paces).emit(unrolled if tile.group == 1 else 1)
        for rest in range(1, height):
            last = _Pass(code, tile, given, rest, whole, paces)
            chains = min(height // rest, _MOST_UNROLLED)
            with code.when(lift(given.rows - whole * height).equals(rest)):
                if chains == 1 or tile.group > 1 or rest * tile.vectors >= _SUMS_IN_FLIGHT:
                    last.emit()
                    continue
                # Chains round differently, and equal rows of one matrix should stay equal.
                with code.when(below(whole, 1)):
                    last.emit(chains, is_chained=True)
                with code.otherwise():
                    last.emit()


@dataclass(frozen=True)
class _Pass:
    """`height` rows, through the whole panel."""

    code: CodeWriter
    tile: Tile
    given: _Operands
    height: int
    number: Size  # of the whole tiles above it
    paces: Sequence[Span]

    def emit(self, unrolled: int = 1, is_chained: bool = False) -> None:
        """With `is_chained`, the unrolled steps are far apart, and each has sums of its own.

        Several streams from memory arrive faster than one that is prefetched.
        """
        code, tile, given = self.code, self.tile, self.given
        lane, first = code.lane(tile.lanes, tile.lanes), self.number * tile.height
        columns = [vector * tile.lanes + lane for vector in range(tile.vectors)]
        sums = Pointer(given.sums, tile.dtype) + first * given.sums_stride
        places = [sums[i * given.sums_stride + j] for i in range(self.height) for j in columns]
        zeros = [const(0, tile.dtype)] * len(places)
        chains = [code.variables(zeros, lane) for _ in range(unrolled if is_chained else 1)]
        with code.when(below(0, given.accumulate)):
            for place, total in zip(places, chains[0], strict=True):
                code.assign(total, place)
        with code.loop(given.taps) as tap:
            entries = Pointer(given.table, "int64") + (tap * given.table_stride + first)
            rows = [code.integer(entries[i] + given.skip_bytes) for i in range(self.height)]
            panel = code.index(given.panel + tap * given.steps * tile.step_bytes)
            done = (self.number * given.taps + tap) * given.steps
            ahead = [Span(code.index(start + done * pace), pace) for start, pace in self.paces]
            runs = code.index(given.steps // unrolled)
            with code.loop(runs) as run:
                for start, pace in () if is_chained else ahead:
                    code.prefetch(start + run * unrolled * pace)
                for i in range(unrolled):
                    step = i * runs + run if is_chained else run * unrolled + i
                    self._step(chains[i % len(chains)], rows, panel, columns, step)
            if unrolled > 1:
                with code.loop(given.steps - runs * unrolled, runs * unrolled) as step:
                    self._step(chains[0], rows, panel, columns, step)
        for place, *parts in zip(places, *chains, strict=True):
            code.store(place, sum(parts[1:], parts[0]))

    def _step(
        self,
        totals: Sequence[Expr],
        rows: Sequence[Size],
        panel: Size,
        columns: Sequence[Size],
        step: Size,
    ) -> None:
        code, tile = self.code, self.tile
        words = Pointer(panel, tile.dtype if tile.group > 1 else tile.panel_dtype)
        loaded = [words[step * tile.width + j].astype(tile.dtype) for j in columns]
        parts = [loaded]
        if tile.operation == "dot_of_pairs":  # the rows have a word for each of these halves
            parts = [[apply(half, word) for word in loaded] for half in ("even_bytes", "odd_bytes")]
        for number, part in enumerate(parts):
            right = code.variables(part)
            for i, row in enumerate(rows):
                left = code.variable(Pointer(row, tile.dtype)[step * len(parts) + number])
                for column, total in zip(right, totals[i * tile.vectors :], strict=False):
                    code.assign(total, apply(tile.operation, left, column, total))


def point_at_rows(
    code: CodeWriter, table: Pointer, first: Pointer, stride: Size, rows: Size
) -> None:
    """Fills a table with pointers to evenly spaced rows."""
    for row in code.vectors(rows):
        code.store(table[row], lift((first + row * stride).address))
