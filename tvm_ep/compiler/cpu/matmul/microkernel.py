"""The register tile at the heart of every matrix product, and the panels that it reads."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Pointer, below, const, fma, lift, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, round_up
from tvm_ep.compiler.ir.tensors import in_row_major, move_axis, pad_end, reshape

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter
    from tvm_ep.compiler.tir.machine import Machine

_MOST_ROWS = 8  # each needs a general register for its pointer
_MOST_VECTORS = 4
_CACHE_LINE = 64
_SUMS_IN_FLIGHT = 8  # that hide the latency of a multiply-add
_LONGEST_SUM = 256  # steps, whose roundings add up to at most 1.6e-5 of the terms
_MOST_UNROLLED = 4
_MOST_UNROLLED_PARTS = 8
_STREAMING_ROWS = 2  # or fewer use up a panel faster than it arrives from memory
_STREAMING_DISTANCE = 2048  # bytes ahead


@dataclass(frozen=True)
class Tile:
    """Multiplies rows, given as a table of pointers, by a panel `width` columns wide."""

    arithmetic: Arithmetic
    height: int
    vectors: int
    lanes: int

    @staticmethod
    def choose(
        target: Target, arithmetic: Arithmetic | str, columns: Size, vectors: int | None = None
    ) -> Tile:
        """A format's name stands for plain multiply-adds in it."""
        way = Arithmetic.plain(arithmetic) if isinstance(arithmetic, str) else arithmetic
        full = target.lanes(np.dtype(way.sums).itemsize)

        def cost(tile: Tile) -> float:
            padded = round_up(columns, tile.width)
            loads_per_multiply = (1 / tile.vectors + 1 / tile.height) * full / tile.lanes
            return (padded if isinstance(padded, int) else 1) * (1 + loads_per_multiply / 4)

        counts = [vectors] if vectors else range(1, _MOST_VECTORS + 1)
        widths = [full, full // 2] if target.splits_vectors and not vectors else [full]
        return min(
            (Tile.tallest(target, way, n, lanes) for n in counts for lanes in widths), key=cost
        )

    @staticmethod
    def tallest(target: Machine, arithmetic: Arithmetic, vectors: int, lanes: int) -> Tile:
        operands = 1 + vectors + arithmetic.dot.spare_registers
        if arithmetic.block and arithmetic.parts > 1:  # the words are kept, and so is a mask
            operands += vectors + 1
        height = max(1, min(_MOST_ROWS, (target.registers - operands) // vectors))
        return Tile(arithmetic, height, vectors, lanes)

    @property
    def dtype(self) -> str:
        """Of the sums."""
        return self.arithmetic.sums

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def line_bytes(self) -> int:
        return self.width * np.dtype(self.arithmetic.word).itemsize

    @property
    def step_bytes(self) -> int:
        """Of the panel."""
        return self.line_bytes * self.arithmetic.step_lines

    def pack(self, lines: Tensor) -> Tensor:
        """[..., line, column] as [..., panel, line, column]. It also joins bytes into words."""
        *batch, depth, columns = lines.shape
        is_apart = lines.dtype == self.arithmetic.stored
        group = self.arithmetic.per_word if is_apart else 1
        panels, count = ceildiv(columns, self.width), depth // group
        padded = pad_end(lines, (*batch, depth, panels * self.width))
        split = reshape(padded, (*batch, count, group, panels, self.width))
        ordered = move_axis(move_axis(split, -3, -1), -3, -4)
        return in_row_major(reshape(ordered, (*batch, panels, count, self.width * group)))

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
        levels: Size = 0,
    ) -> None:
        """Sets, or adds to, `rows` rows of `sums`. Meanwhile it fetches the spans.

        A row is `taps` runs of `steps` steps. Each run starts `skip_bytes` after its pointer.
        """
        stride = self.width if sums_stride is None else sums_stride
        left = (table.address, table_stride, skip_bytes, taps, steps)
        operands = _Operands(rows, *left, panel, sums.address, stride, accumulate, levels)
        code.call(
            _Multiply(self, len(prefetched)), *operands, *(n for span in prefetched for n in span)
        )


class Span(NamedTuple):
    """Memory that will soon be needed. Keep it within its tensor: see `CodeWriter.prefetch`."""

    address: Size
    bytes: Size

    def halves(self) -> tuple[Span, Span]:
        """Two spans arrive twice as fast as one, which matters when there are few rows."""
        return Span(self.address, self.bytes // 2), Span(
            self.address + self.bytes // 2, self.bytes // 2
        )

    def following(self, end: Size) -> Span:
        """The next as many bytes, or the last ones before `end`."""
        return Span(minimum(self.address + self.bytes, end - self.bytes), self.bytes)

    def part(self, number: Size, count: Size) -> Span:
        each = self.bytes // count
        return Span(self.address + number * each, each)


class _Section(NamedTuple):
    """Some whole taps, or some steps of one."""

    first_tap: Size
    taps: Size
    first_step: Size
    steps: Size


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
    levels: Size


@dataclass(frozen=True)
class _Multiply:
    """The function behind `Tile.multiply`. It has code for every height, so no row is wasted."""

    tile: Tile
    spans: int

    def emit(self, code: CodeWriter, *arguments: Size) -> None:
        count, tile, height = len(_Operands._fields), self.tile, self.tile.height
        given, spans = _Operands(*arguments[:count]), arguments[count:]
        whole = code.index(given.rows // height)
        # Each line prefetches a little of each span: its share, but at most a line of the cache.
        per_step = tile.arithmetic.step_lines - tile.arithmetic.header_lines
        lines = ceildiv(given.rows, height) * given.taps * given.steps * per_step
        paces = [
            Span(address, code.index(minimum(ceildiv(size, lines), _CACHE_LINE)))
            for address, size in zip(spans[::2], spans[1::2], strict=True)
        ]
        taps = code.index(maximum(_LONGEST_SUM // maximum(given.steps, 1), 1))
        with code.loop(whole) as number:
            _Pass(code, tile, given, height, number, paces, taps).emit_whole()
        for rest in range(1, height):
            with code.when(lift(given.rows - whole * height).equals(rest)):
                _Pass(code, tile, given, rest, whole, paces, taps).emit_rest()


@dataclass(frozen=True)
class _Pass:
    """`height` rows, through the whole panel."""

    code: CodeWriter
    tile: Tile
    given: _Operands
    height: int
    number: Size  # of the whole tiles above it
    paces: Sequence[Span]
    taps_at_once: Size  # whose terms go into one sum of floats

    def emit_whole(self) -> None:
        if self.tile.arithmetic.block:
            self._in_blocks()
        elif self.tile.dtype == "int32" and self.tile.arithmetic.dot.result == "total":
            self._in_one_sum()  # LLVM would regroup unrolled sums, and run out of registers
        else:
            self._in_one_sum(min(max(4 * _CACHE_LINE // self.tile.step_bytes, 1), _MOST_UNROLLED))

    def emit_rest(self) -> None:
        tile, chains = self.tile, min(self.tile.height // self.height, _MOST_UNROLLED)
        if tile.arithmetic.block:
            self._in_blocks()
        elif chains == 1 or tile.dtype == "int32" or self.height * tile.vectors >= _SUMS_IN_FLIGHT:
            self._in_one_sum()
        else:  # chains round differently, and equal rows of one matrix should stay equal
            with self.code.when(below(self.number, 1)):
                self._in_one_sum(chains, is_chained=True)
            with self.code.otherwise():
                self._in_one_sum()

    def _places(self) -> tuple[Size, list[Size], list[Expr]]:
        """The lanes, the columns of each vector, and where each sum is kept."""
        tile, given = self.tile, self.given
        lane = self.code.lane(tile.lanes, tile.lanes)
        columns = [vector * tile.lanes + lane for vector in range(tile.vectors)]
        sums = Pointer(given.sums, tile.dtype) + self.number * tile.height * given.sums_stride
        places = [sums[i * given.sums_stride + j] for i in range(self.height) for j in columns]
        return lane, columns, places

    def _start(self, lane: Size, places: Sequence[Expr]) -> list[Expr]:
        totals = self.code.variables([const(0, self.tile.dtype)] * len(places), lane)
        with self.code.when(below(0, self.given.accumulate)):
            for place, total in zip(places, totals, strict=True):
                self.code.assign(total, place)
        return totals

    @contextlib.contextmanager
    def _taps(self, first_tap: Size, taps: Size) -> Iterator[tuple[list[Size], Size, list[Span]]]:
        """For each: the rows, its part of the panel, and the spans as far as they are fetched."""
        code, tile, given = self.code, self.tile, self.given
        with code.loop(taps, first_tap) as tap:
            first = tap * given.table_stride + self.number * tile.height
            entries = Pointer(given.table, "int64") + first
            rows = [code.integer(entries[i] + given.skip_bytes) for i in range(self.height)]
            panel = code.index(given.panel + tap * given.steps * tile.step_bytes)
            done = (self.number * given.taps + tap) * given.steps
            done *= tile.arithmetic.step_lines - tile.arithmetic.header_lines
            yield rows, panel, [Span(code.index(at + done * pace), pace) for at, pace in self.paces]

    def _in_one_sum(self, unrolled: int = 1, is_chained: bool = False) -> None:
        """With `is_chained`, the unrolled steps are far apart, and each has sums of its own.

        Several streams from memory arrive faster than one that is prefetched.
        """
        code, tile = self.code, self.tile
        lane, columns, places = self._places()
        zeros, count = [const(0, tile.dtype)] * len(places), unrolled if is_chained else 1
        with self._sections(count) as section:
            chains = [code.variables(zeros, lane) for _ in range(count)]
            with self._taps(section.first_tap, section.taps) as (rows, panel, ahead):
                runs, first = code.index(section.steps // unrolled), section.first_step
                with code.loop(runs) as run:
                    if not is_chained:
                        done = first + run * unrolled
                        self._prefetch(ahead, done, panel + (first + run) * tile.line_bytes)
                    for i in range(unrolled):
                        line = i * runs + run if is_chained else run * unrolled + i
                        self._add_line(chains[i % count], rows, panel, columns, first + line)
                if unrolled > 1:
                    with code.loop(
                        section.steps - runs * unrolled, first + runs * unrolled
                    ) as line:
                        self._add_line(chains[0], rows, panel, columns, line)
            totals = code.variables(
                [sum(parts[1:], parts[0]) for parts in zip(*chains, strict=True)]
            )
            with code.when(
                below(0, self.given.accumulate + section.first_tap + section.first_step)
            ):
                for place, total in zip(places, totals, strict=True):
                    code.assign(total, total + place)
            for place, total in zip(places, totals, strict=True):
                code.store(place, total)

    @contextlib.contextmanager
    def _sections(self, chains: int) -> Iterator[_Section]:
        """Loops over parts of the depth. A float sum starts anew in each, or it would drift."""
        code, taps, steps = self.code, self.given.taps, self.given.steps
        if self.tile.dtype != "float32":
            yield _Section(0, taps, 0, steps)
            return
        longest = _LONGEST_SUM * chains
        tap, step = code.variables([lift(0), lift(0)])
        with code.repeat(tap < maximum(taps, 1)):
            first_tap, first_step = code.integer(tap), code.integer(step)
            length = code.index(minimum(steps - first_step, longest))
            count = code.index(minimum(taps - first_tap, self.taps_at_once))
            yield _Section(first_tap, count, first_step, length)
            is_tap_done = code.variable(below(steps - 1, first_step + length))
            code.assign(step, where(is_tap_done, 0, lift(first_step + length)))
            code.assign(tap, where(is_tap_done, tap + self.taps_at_once, tap))

    def _in_blocks(self) -> None:
        """Each block is summed on its own, and then scaled into float32."""
        code, tile = self.code, self.tile
        lane, columns, places = self._places()
        in_registers = 2 * (len(places) + tile.vectors) + 4 <= code.target.registers
        sums, update = (
            (self._start(lane, places), code.assign) if in_registers else (places, code.store)
        )
        if not in_registers:
            with code.when(below(self.given.accumulate, 1)):
                for place in places:
                    code.store(place, const(0, tile.dtype))
        with (
            self._taps(0, self.given.taps) as (rows, panel, ahead),
            code.loop(self.given.steps) as step,
        ):
            block = code.index(panel + step * tile.step_bytes)
            own = [code.index(row + step * tile.arithmetic.row_step_bytes) for row in rows]
            totals = self._sum_block(own, block, lane, columns, ahead, step)
            self._scale_block(own, block, columns, totals, sums, update)
        if in_registers:
            for place, total in zip(places, sums, strict=True):
                code.store(place, total)

    def _sum_block(
        self,
        rows: Sequence[Size],
        block: Size,
        lane: Size,
        columns: Sequence[Size],
        ahead: Sequence[Span],
        step: Size,
    ) -> list[Expr]:
        code, tile, way = self.code, self.tile, self.tile.arithmetic
        starts = [const(0, way.dot.accumulator)] * len(rows)
        if way.has_scaled_rows and way.zero and not way.dot.keeps_halves:
            starts = [Pointer(row + way.row_codes_bytes, "int32")[1] for row in rows]
        totals = code.variables([start for start in starts for _ in columns], lane)
        has_zeros = way.zero is None and not way.has_scaled_rows
        zeros = [Pointer(block, "float32")[tile.width + j] for j in columns] if has_zeros else []
        lines, first = way.step_lines - way.header_lines, block + way.header_lines * tile.line_bytes
        for header in range(way.header_lines):
            self._prefetch((), 0, block + header * tile.line_bytes)
        is_short = lines * way.parts <= _MOST_UNROLLED_PARTS and way.dot.result == "total"
        with code.loop(1 if is_short else lines) as start:
            for line in [start + i for i in range(lines if is_short else 1)]:
                self._prefetch(ahead, step * lines + line, first + line * tile.line_bytes)
                self._add_line(totals, rows, first, columns, line, zeros)
        return totals

    def _scale_block(
        self,
        rows: Sequence[Size],
        block: Size,
        columns: Sequence[Size],
        totals: Sequence[Expr],
        sums: Sequence[Expr],
        update: Callable[[Expr, Expr], None],
    ) -> None:
        code, tile, way = self.code, self.tile, self.tile.arithmetic
        header = Pointer(block, "float32")
        scales = code.variables([header[j] for j in columns])
        for i, row in enumerate(rows):
            trailer = Pointer(row + way.row_codes_bytes, "float32")
            row_scale = code.variable(trailer[0]) if way.has_scaled_rows else None
            for number, (j, scale) in enumerate(
                zip(columns, scales, strict=True), i * tile.vectors
            ):
                total = way.dot.finish(totals[number], tile.lanes)
                if row_scale is None:
                    update(sums[number], fma(total, scale, sums[number]))
                    continue
                if way.zero and way.dot.keeps_halves:
                    total += trailer[1].reinterpret("int32")
                total = total.astype("float32")
                if way.zero is None:
                    total = fma(header[tile.width + j], trailer[1], total)
                update(sums[number], fma(total * scale, row_scale, sums[number]))

    def _prefetch(self, ahead: Sequence[Span], lines_done: Size, line: Size) -> None:
        if self.height <= _STREAMING_ROWS and self.tile.arithmetic.is_packed:
            for offset in range(0, self.tile.line_bytes, _CACHE_LINE):
                self.code.prefetch(line + offset + _STREAMING_DISTANCE)
            return
        for start, pace in ahead:
            self.code.prefetch(start + lines_done * pace)

    def _add_line(
        self,
        totals: Sequence[Expr],
        rows: Sequence[Size],
        panel: Size,
        columns: Sequence[Size],
        line: Size,
        zeros: Sequence[Expr] = (),
    ) -> None:
        code, tile, way = self.code, self.tile, self.tile.arithmetic
        words = [Pointer(panel, way.word)[line * tile.width + j] for j in columns]
        for part in range(way.parts):
            pairs = itertools.zip_longest(words, zeros)
            right = code.variables([way.operand(w, part, z, self.given.levels) for w, z in pairs])
            for i, row in enumerate(rows):
                left = code.variable(Pointer(row, way.dot.word)[line * way.parts + part])
                for column, total in zip(right, totals[i * tile.vectors :], strict=False):
                    code.assign(total, way.dot.add(left, column, total, tile.lanes))


@dataclass(frozen=True)
class PanelToFloats:
    """Some steps of a panel of codes, as a panel of the values that they stand for."""

    tile: Tile

    def emit(self, code: CodeWriter, panel: Size, steps: Size, floats: Size, levels: Size) -> None:
        tile, way = self.tile, self.tile.arithmetic
        with code.loop(steps) as step:
            header = Pointer(panel + step * tile.step_bytes, "float32")
            words = Pointer(header.address, "int32") + way.header_lines * tile.width
            values = Pointer(floats, "float32") + step * way.block * tile.width
            for j in code.vectors(tile.width, tile.lanes):
                scale = code.variable(header[j])
                zero = code.variable(header[tile.width + j]) if way.zero is None else None
                with code.loop(way.block // way.per_word) as line:
                    word = code.variable(words[line * tile.width + j])
                    for part in range(way.parts):
                        place = values[(line * way.parts + part) * tile.width + j]
                        code.store(place, way.operand(word, part, zero, levels) * scale)


@dataclass(frozen=True)
class PanelToHalves:
    """Some lines of a panel of bytes, as twice as many of 16-bit integers."""

    tile: Tile

    def emit(self, code: CodeWriter, panel: Size, lines: Size, halves: Size) -> None:
        tile, way = self.tile, self.tile.arithmetic
        with code.loop(lines) as line:
            for j in code.vectors(tile.width, tile.lanes):
                word = code.variable(Pointer(panel, "int32")[line * tile.width + j])
                for part in range(way.parts):
                    place = Pointer(halves, "int32")[(line * way.parts + part) * tile.width + j]
                    code.store(place, way.operand(word, part, None, 0))


def point_at_rows(
    code: CodeWriter, table: Pointer, first: Pointer, stride: Size, rows: Size
) -> None:
    """Fills a table with pointers to evenly spaced rows."""
    for row in code.vectors(rows):
        code.store(table[row], lift((first + row * stride).address))
