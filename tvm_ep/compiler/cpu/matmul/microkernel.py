"""The register tile at the heart of every matrix product."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tvm_ep.compiler.cpu.formats.blocks import BlockFormat
from tvm_ep.compiler.cpu.formats.format import Cursor, Format, Plain
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.dtypes import LONGEST_SUM
from tvm_ep.compiler.ir.expr import TRUE, Expr, Pointer, below, const, lift, where
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum, round_up

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter
    from tvm_ep.compiler.tir.target import VectorTarget

_MOST_ROWS = 8  # each needs a general register for its pointer
_MOST_VECTORS = 4
_SUMS_IN_FLIGHT = 8  # that hide the latency of a multiply-add
_MOST_UNROLLED = 4
_STREAMING_ROWS = 2  # or fewer use up a panel faster than it arrives from memory
_STREAMING_DISTANCE = 2048  # bytes ahead
# To fetch blocks further ahead disturbs AMD's own prefetcher, and can halve the speed.
_STREAMING_DISTANCE_OF_BLOCKS_ON_AMD = 512


@dataclass(frozen=True)
class Tile:
    """Multiplies rows, given as a table of pointers, by a panel `width` columns wide."""

    format: Format
    height: int
    vectors: int
    lanes: int
    # Its panels come from memory, and are too short for very few rows to read as several streams.
    has_short_panels: bool = False

    @staticmethod
    def choose(
        target: Target, format: Format | str, columns: Size, vectors: int | None = None
    ) -> Tile:
        """The tile for so many columns. A type's name stands for plain multiply-adds in it."""
        format = Plain.of(format) if isinstance(format, str) else format
        full = target.lanes(np.dtype(format.sums).itemsize)

        def cost(tile: Tile) -> float:
            padded = round_up(columns, tile.width)
            loads_per_multiply = (1 / tile.vectors + 1 / tile.height) * full / tile.lanes
            return (padded if isinstance(padded, int) else 1) * (1 + loads_per_multiply / 4)

        counts = [vectors] if vectors else range(1, _MOST_VECTORS + 1)
        widths = [full, full // 2] if target.splits_vectors and not vectors else [full]
        return min(
            (Tile.tallest(target, format, n, lanes) for n in counts for lanes in widths), key=cost
        )

    @staticmethod
    def tallest(target: VectorTarget, format: Format, vectors: int, lanes: int) -> Tile:
        room = (target.registers - format.operand_registers(vectors)) // vectors
        together = format.dot.shape.rows
        return Tile(format, max(1, min(_MOST_ROWS, room) // together * together), vectors, lanes)

    @property
    def dtype(self) -> str:
        """The type of the sums."""
        return self.format.sums

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def line_bytes(self) -> int:
        return self.width * np.dtype(self.format.word).itemsize

    @property
    def chunk_bytes(self) -> int:
        """The bytes that one chunk of the depth takes of the panel."""
        return self.format.chunk_bytes(self.width)

    def in_format(self, target: VectorTarget, format: Format) -> Tile:
        """A tile as wide as this one."""
        return (
            self
            if format == self.format
            else Tile.tallest(target, format, self.vectors, self.lanes)
        )

    def cursor(self, code: CodeWriter, rows: Sequence[Size], panel: Size, lane: Size = 0) -> Cursor:
        return Cursor(code, rows, panel, lane, self.lanes, self.vectors)

    def multiply(
        self,
        code: CodeWriter,
        table: Pointer,
        rows: Size,
        chunks: Size,
        panel: Size,
        sums: Pointer,
        *,
        sums_stride: Size | None = None,
        taps: Size = 1,
        table_stride: Size = 0,
        skip_bytes: Size = 0,
        accumulate: Size = 0,
        prefetched: Sequence[Span] = (),
        zeros: Size = 0,
    ) -> None:
        """Sets, or adds to, `rows` rows of `sums`. Meanwhile it fetches the spans.

        A row is `taps` runs of `chunks` chunks. Each run starts `skip_bytes` after its pointer.
        `zeros` is the address of a run of zeros. A tile skips a tap at which all its rows are that.
        """
        stride = self.width if sums_stride is None else sums_stride
        left = (table.address, table_stride, skip_bytes, taps, chunks)
        operands = _Operands(rows, *left, panel, sums.address, stride, accumulate, zeros)
        code.call(
            _Multiply(self, len(prefetched), skips_zeros=zeros != 0),
            *operands,
            *(n for span in prefetched for n in span),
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
    """Some whole taps, or some lines of one."""

    first_tap: Size
    taps: Size
    first_line: Size
    lines: Size


class _Operands(NamedTuple):
    rows: Size
    table: Size
    table_stride: Size
    skip_bytes: Size
    taps: Size
    chunks: Size
    panel: Size
    sums: Size
    sums_stride: Size
    accumulate: Size
    zeros: Size


@dataclass(frozen=True)
class _Multiply:
    """The function behind `Tile.multiply`. It has code for every height, so no row is wasted."""

    tile: Tile
    spans: int
    skips_zeros: bool

    def emit(self, code: CodeWriter, *arguments: Size) -> None:
        count, tile, height = len(_Operands._fields), self.tile, self.tile.height
        given, spans = _Operands(*arguments[:count]), arguments[count:]
        whole = code.index(given.rows // height)
        # Each line prefetches a little of each span: its share, but at most a line of the cache.
        lines = ceildiv(given.rows, height) * given.taps * given.chunks * tile.format.chunk_lines
        paces = [
            Span(address, code.index(minimum(ceildiv(size, lines), code.target.cache_line_bytes)))
            for address, size in zip(spans[::2], spans[1::2], strict=True)
        ]
        taps = code.index(maximum(LONGEST_SUM // maximum(given.chunks, 1), 1))
        with code.loop(whole) as number:
            _Pass(code, tile, given, height, number, paces, taps, self.skips_zeros).emit(
                is_whole=True
            )
        for rest in range(1, height):
            with code.when(lift(given.rows - whole * height).equals(rest)):
                _Pass(code, tile, given, rest, whole, paces, taps, self.skips_zeros).emit(
                    is_whole=False
                )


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
    skips_zeros: bool

    def emit(self, is_whole: bool) -> None:
        tile, format = self.tile, self.tile.format
        chains = min(tile.height // self.height, _MOST_UNROLLED)
        if isinstance(format, BlockFormat):
            self._in_blocks(format)
        elif is_whole and (tile.dtype != "int32" or format.dot.result != "total"):
            self._in_one_sum(
                min(
                    max(4 * self.code.target.cache_line_bytes // tile.chunk_bytes, 1),
                    _MOST_UNROLLED,
                )
            )
        elif tile.dtype == "int32":  # LLVM would regroup unrolled sums, and run out of registers.
            self._in_one_sum(format.dot.shape.words)
        elif (
            (tile.has_short_panels and self.height <= _STREAMING_ROWS)
            or chains == 1
            or self.height * tile.vectors >= _SUMS_IN_FLIGHT
        ):
            self._in_one_sum()
        else:  # Chains round differently, and equal rows of one matrix should stay equal.
            with self.code.when(below(self.number, 1)):
                self._in_one_sum(chains, is_chained=True)
            with self.code.otherwise():
                self._in_one_sum()

    def _places(self) -> tuple[Size, list[Expr]]:
        """The lanes, and where each sum is kept, row by row."""
        tile, given = self.tile, self.given
        lane = self.code.lane(tile.lanes, tile.lanes)
        columns = tile.cursor(self.code, (), 0, lane).columns
        sums = Pointer(given.sums, tile.dtype) + self.number * tile.height * given.sums_stride
        return lane, [sums[i * given.sums_stride + j] for i in range(self.height) for j in columns]

    @contextlib.contextmanager
    def _taps(self, first_tap: Size, taps: Size, lane: Size) -> Iterator[tuple[Cursor, list[Span]]]:
        """Loops over taps. It gives a cursor at each, and the spans as far as they are fetched."""
        code, tile, given = self.code, self.tile, self.given
        with code.loop(taps, first_tap) as tap:
            first = tap * given.table_stride + self.number * tile.height
            entries = Pointer(given.table, "int64") + first
            rows = [code.integer(entries[i] + given.skip_bytes) for i in range(self.height)]
            panel = code.index(given.panel + tap * given.chunks * tile.chunk_bytes)
            done = (self.number * given.taps + tap) * given.chunks * tile.format.chunk_lines
            ahead = [Span(code.index(start + done * pace), pace) for start, pace in self.paces]
            is_needed = TRUE
            if self.skips_zeros:
                differences = (entries[i] ^ given.zeros for i in range(self.height))
                is_needed = ~functools.reduce(Expr.__or__, differences).equals(0)
            with code.when(is_needed):
                yield tile.cursor(code, rows, panel, lane), ahead

    def _in_one_sum(self, unrolled: int = 1, is_chained: bool = False) -> None:
        """With `is_chained`, the unrolled lines are far apart, and each has sums of its own.

        Several streams from memory arrive faster than one that is prefetched.
        """
        code, tile, format = self.code, self.tile, self.tile.format
        lane, places = self._places()
        zeros, count = [const(0, tile.dtype)] * len(places), unrolled if is_chained else 1
        with self._sections(count) as section:
            chains = [code.variables(zeros, lane) for _ in range(count)]
            with self._taps(section.first_tap, section.taps, lane) as (at, ahead):
                runs, first = code.index(section.lines // unrolled), section.first_line
                with code.loop(runs) as run:
                    if is_chained:
                        for i, chain in enumerate(chains):
                            format.add_lines(at, chain, [first + i * runs + run])
                    else:
                        line = first + run * unrolled
                        self._prefetch(
                            ahead, line, at.panel + line * tile.line_bytes, tile.line_bytes
                        )
                        format.add_lines(at, chains[0], [line + i for i in range(unrolled)])
                if unrolled > 1:
                    rest = section.lines - runs * unrolled
                    with code.loop(rest, first + runs * unrolled) as line:
                        format.add_lines(at, chains[0], [line])
            totals = code.variables([sum(each[1:], each[0]) for each in zip(*chains, strict=True)])
            totals = format.dot.shape.rearranged(code, totals, tile.vectors)
            with code.when(below(0, self.given.accumulate + section.first_tap + first)):
                for place, total in zip(places, totals, strict=True):
                    code.assign(total, total + place)
            for place, total in zip(places, totals, strict=True):
                code.store(place, total)

    @contextlib.contextmanager
    def _sections(self, chains: int) -> Iterator[_Section]:
        """Loops over parts of the depth. A float sum starts anew in each, or it would drift."""
        code, taps, chunks = self.code, self.given.taps, self.given.chunks
        if self.tile.dtype != "float32":
            yield _Section(0, taps, 0, chunks)
            return
        longest = LONGEST_SUM * chains
        tap, line = code.variables([lift(0), lift(0)])
        with code.repeat(tap < maximum(taps, 1)):
            first_tap, first_line = code.integer(tap), code.integer(line)
            length = code.index(minimum(chunks - first_line, longest))
            count = code.index(minimum(taps - first_tap, self.taps_at_once))
            yield _Section(first_tap, count, first_line, length)
            is_tap_done = code.variable(below(chunks - 1, first_line + length))
            code.assign(line, where(is_tap_done, 0, lift(first_line + length)))
            code.assign(tap, where(is_tap_done, tap + self.taps_at_once, tap))

    def _in_blocks(self, format: BlockFormat) -> None:
        """Each block is summed on its own, and then scaled into float32."""
        code, tile, given = self.code, self.tile, self.given
        lane, places = self._places()
        in_registers = 2 * (len(places) + tile.vectors) + 4 <= code.target.registers
        update: Callable[[Expr, Expr], None] = code.assign if in_registers else code.store
        sums = places
        if in_registers:
            sums = code.variables([const(0, tile.dtype)] * len(places), lane)
            with code.when(below(0, given.accumulate)):
                for place, total in zip(places, sums, strict=True):
                    code.assign(total, place)
        else:
            with code.when(below(given.accumulate, 1)):
                for place in places:
                    code.store(place, const(0, tile.dtype))
        with self._taps(0, given.taps, lane) as (at, ahead), code.loop(given.chunks) as chunk:
            panel = code.index(at.panel + chunk * tile.chunk_bytes)
            rows = [code.index(row + chunk * format.row_chunk_bytes) for row in at.rows]
            block, header = tile.cursor(code, rows, panel, lane), format.header_bytes(tile.width)

            def prefetch(line: Size) -> None:
                done = chunk * format.chunk_lines + line
                self._prefetch(
                    ahead, done, panel + header + line * tile.line_bytes, tile.line_bytes
                )

            self._prefetch((), 0, panel, header)
            totals, footer = format.sum_block(block, prefetch), format.footer_bytes(tile.width)
            self._prefetch((), 0, panel + tile.chunk_bytes - footer, footer)
            format.scale_block(block, totals, sums, update)
        if in_registers:
            for place, total in zip(places, sums, strict=True):
                code.store(place, total)

    def _prefetch(self, ahead: Sequence[Span], lines_done: Size, line: Size, size: int) -> None:
        """Fetches a line's share of the spans or, for very few rows, what lies further on."""
        is_one_stream = self.tile.format.per_word > 1 or self.tile.has_short_panels
        if self.height <= _STREAMING_ROWS and is_one_stream:
            is_near = self.code.target.is_amd and isinstance(self.tile.format, BlockFormat)
            distance = _STREAMING_DISTANCE_OF_BLOCKS_ON_AMD if is_near else _STREAMING_DISTANCE
            for offset in range(0, size, self.code.target.cache_line_bytes):
                self.code.prefetch(line + offset + distance)
            return
        for start, pace in ahead:
            self.code.prefetch(start + lines_done * pace)


@dataclass(frozen=True)
class Widen:
    """The function that brings some chunks of a tile's panel into its format's `widened` one."""

    tile: Tile

    def emit(self, code: CodeWriter, panel: Size, chunks: Size, destination: Size) -> None:
        self.tile.format.widen(self.tile.cursor(code, (), panel), chunks, destination)
