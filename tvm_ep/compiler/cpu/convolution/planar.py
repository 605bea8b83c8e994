"""A convolution whose vectors run along the pixels, so that each channel stays a plane.

It reads and writes ONNX's own order, needs no packed weights, and fills its lanes however few the
filters are. A block of the input is first staged: padded, and split into the phases of the stride.
Every tap is then a fixed distance away, and the block's lines are one flat run, whose outputs in
the gaps between the lines are thrown away.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.target import Target, current_target
from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.dtypes import LONGEST_SUM
from tvm_ep.compiler.ir.expr import (
    Expr,
    Pointer,
    Read,
    accumulator,
    address_of,
    below,
    const,
    fma,
    guarded,
    inside,
    lift,
    where,
)
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Size,
    bounds,
    ceildiv,
    maximum,
    minimum,
    product,
    round_up,
    stride,
    unravel,
)
from tvm_ep.compiler.ir.tensors import arithmetic, in_row_major, reduced, reshape
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.windows import Window, sources

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_MOST_FILTERS, _MOST_VECTORS = 6, 8  # of a register tile
_MOST_LINE_TAPS = 11  # whose weights are in registers
_SUMS = 4096  # of a block, for a tile's filters. They stay in the first-level cache
_MOST_PIXELS = 2048
_SHORTEST_LINE = 64  # that is cut from a longer one
_COST_OF_A_PASS = 16  # in multiply-adds


@dataclass(frozen=True)
class Taps:
    """A window's taps, once its axis is split into the phases of the stride."""

    starts: tuple[Size, ...]  # of each phase: the input that the first output's lowest tap reads
    places: tuple[tuple[int, int], ...]  # of each tap: its phase, and its distance along that

    @staticmethod
    def of(window: Window) -> Taps:
        distances = [tap * window.dilation for tap in range(window.taps)]
        lowest = min(distances)
        split = [divmod(distance - lowest, window.stride) for distance in distances]
        phases = sorted({phase for _, phase in split})
        starts = tuple(lowest + phase - window.before for phase in phases)
        return Taps(starts, tuple((phases.index(phase), shift) for shift, phase in split))

    @property
    def halo(self) -> int:
        return max(shift for _, shift in self.places)


def register_tile(target: Target, filters: int) -> tuple[int, int]:
    """The filters and the vectors of pixels whose sums fit the registers."""
    height = ceildiv(filters, ceildiv(filters, _MOST_FILTERS))
    assert isinstance(height, int)
    return height, min((target.registers - 1) // (height + 1), _MOST_VECTORS)


@dataclass(frozen=True)
class _OutputBlock:
    """The most outputs that are computed at once, and how their inputs are staged."""

    lines: Size
    columns: Size
    pitch: Size  # from one line to the next
    plane: int  # from one phase to the next
    flat: int  # room for one filter's sums


@dataclass(frozen=True)
class PlanarConvolution(Computation):
    image: Axis
    group: Axis
    filter: Axis
    slab: Axis  # the output's axes before its last two
    line: Axis
    output: Axis
    channel: Axis
    slab_tap: Axis
    input_line: Axis
    input_column: Axis
    line_window: Window
    window: Window
    pixel: Row
    inside_input: Expr  # along the slab's axes
    weights: Row  # of a filter, by channel and then by tap

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.image, self.group, self.filter, self.slab, self.line, self.output

    @property
    def flops(self) -> Size:
        axes = *self.nest, self.channel, self.slab_tap
        return 2 * product(a.extent for a in axes) * self.line_window.taps * self.window.taps

    @property
    def layers(self) -> int:
        """The images that a filter sums over."""
        return int(bounds(self.channel.extent * self.slab_tap.extent)[1])


@dataclass(frozen=True)
class Planar(Schedule[PlanarConvolution]):
    strategy = "planes"
    height: int  # the filters of a register tile
    vectors: int

    def work(self, conv: PlanarConvolution) -> Size:
        return conv.flops // 2 + product(axis.extent for axis in conv.nest) * _COST_OF_A_PASS

    def _block(self, code: CodeWriter, conv: PlanarConvolution) -> _OutputBlock:
        height, vectors = self.height, self.vectors
        down, across = Taps.of(conv.line_window), Taps.of(conv.window)
        planes, tile = conv.layers * len(down.starts) * len(across.starts), vectors * code.lanes
        # Staged inputs must stay in the second-level cache, if many tiles will read them.
        pixels = max(code.target.cache_bytes // 16 // planes, tile * (1 if height > 4 else 2))
        pixels = min(pixels, _SUMS // height, _MOST_PIXELS) // tile * tile
        widest = (
            max(pixels // (3 * code.wide) * code.lanes, _SHORTEST_LINE) if down.halo else pixels
        )
        columns = _even_part(conv.output.extent, widest, code.lanes)
        pitch = columns + across.halo
        most_lines = maximum((pixels + across.halo) // pitch, 1)
        lines = _even_part(conv.line.extent, most_lines, 1)
        if shares_lines(height, conv.line_window):  # whole tiles, if there is room for one
            lines = minimum(maximum(most_lines // _MOST_VECTORS, 1) * _MOST_VECTORS, most_lines)
            lines = maximum(minimum(lines, conv.line.extent), 1)
        longest = min(bounds(pitch)[1], widest + across.halo)
        flat = min(bounds(lines * pitch)[1], max(pixels + across.halo, longest))
        plane = int(flat + down.halo * longest + across.halo)
        # An odd number of vectors, so that the planes do not fall into one set of the cache.
        odd = [(math.ceil(size / code.lanes) + 1 | 1) * code.lanes for size in (plane, flat)]
        return _OutputBlock(code.index(lines), code.index(columns), code.index(pitch), *odd)

    def emit(self, code: CodeWriter, conv: PlanarConvolution) -> None:
        filters = int(bounds(conv.filter.extent)[1])
        height, vectors = self.height, self.vectors
        block = self._block(code, conv)
        down, across = Taps.of(conv.line_window), Taps.of(conv.window)
        layer = len(down.starts) * len(across.starts) * block.plane
        staged = code.scratch("float32", conv.layers * layer)
        sums = code.scratch("float32", height * block.flat)
        taps = list(itertools.product(down.places, across.places))
        distances = code.scratch("int64", len(taps))
        for tap, ((line_phase, below_by), (phase, beside_by)) in enumerate(taps):
            plane = line_phase * len(across.starts) + phase
            code.store(
                distances[tap], lift(plane * block.plane + below_by * block.pitch + beside_by)
            )
        first_weight = substitute(address_of(conv.weights.element), {conv.weights.axis: 0})
        filter_pitch = stride(Read.of(conv.weights.element).offset, conv.filter)
        assert filter_pitch is not None
        at_once = max(LONGEST_SUM // len(taps), 1) if conv.layers * len(taps) > LONGEST_SUM else 0
        outer = conv.image, conv.group, conv.slab
        grid = ceildiv(conv.line.extent, block.lines), ceildiv(conv.output.extent, block.columns)
        blocks = code.shared([*(a.extent for a in outer), *grid], ceildiv(filters, height))
        with code.flushing_denormals(), blocks as ((*index, row, column), first_tile, tiles):
            at = dict(zip(outer, index, strict=True))
            top, left = code.index(row * block.lines), code.index(column * block.columns)
            lines = code.index(minimum(conv.line.extent - top, block.lines))
            columns = code.index(minimum(conv.output.extent - left, block.columns))
            self._stage(code, conv, staged, block, at, (top, lines), (left, columns))
            corner = {conv.line: top, conv.output: left}
            length = ceildiv((lines - 1) * block.pitch + columns, code.lanes)
            with code.loop(tiles, first_tile) as tile:
                first, count = tile * height, minimum(filters - tile * height, height)
                weights = substitute(first_weight, at | {conv.filter: first})
                operands = staged.address, distances.address, weights, filter_pitch, sums.address
                results = [
                    code.index(substitute(address_of(conv.store), at | corner | {conv.filter: i}))
                    for i in (first, first + 1)
                ]
                if shares_lines(filters, conv.line_window):
                    by_lines = _LineSums(
                        down.places, conv.window.taps, len(across.starts) * block.plane, at_once
                    )
                    code.call(by_lines, lines, columns, block.pitch, conv.layers, layer, *operands)
                else:
                    for rows in sorted({height, filters % height or height}):
                        with code.when(below(count, rows + 1) & below(rows - 1, count)):
                            routine = _Sums(rows, vectors, len(taps), at_once)
                            ahead = minimum(filters - first - rows, rows)
                            sizes = length, ahead, conv.layers, layer, block.flat
                            code.call(routine, *sizes, *operands, *results)
                with code.loop(count) as i, code.loop(lines) as line:
                    own = at | {conv.filter: first + i, conv.line: top + line}
                    for j in code.vectors(columns, code.width_for(conv.value, columns)):
                        result = sums[i * block.flat + line * block.pitch + j]
                        finish(code, conv, own | {conv.output: left + j}, result)

    def _stage(
        self,
        code: CodeWriter,
        conv: PlanarConvolution,
        staged: Pointer,
        block: _OutputBlock,
        at: dict[Axis, Size],
        lines: tuple[Size, Size],
        columns: tuple[Size, Size],
    ) -> None:
        """`lines` and `columns` are the block's first output and its count."""
        down, across = Taps.of(conv.line_window), Taps.of(conv.window)
        phases = len(down.starts) * len(across.starts)
        spacing, width = conv.window.stride, columns[1] + across.halo
        left = code.index(columns[0] * spacing)
        # Each phase's first input, and its first column on the image and their number.
        spans = []
        for start in across.starts:
            begin = code.index(minimum(maximum(ceildiv(-left - start, spacing), 0), width))
            end = minimum(ceildiv(conv.input_column.extent - left - start, spacing), width)
            spans.append((left + start, begin, code.index(maximum(end - begin, 0))))
        whole_width = round_up(width, code.lanes)  # The excess falls on what is staged later.
        with (
            code.loop(conv.channel.extent) as channel,
            code.loop(conv.slab_tap.extent) as slab_tap,
        ):
            layer = staged + (channel * conv.slab_tap.extent + slab_tap) * phases * block.plane
            own = at | {conv.channel: channel, conv.slab_tap: slab_tap}
            lowest, highest = _ends_of_the_input(code, conv, own)
            with code.loop(len(down.starts)) as number, code.loop(lines[1] + down.halo) as line:
                source_line = (lines[0] + line) * conv.line_window.stride + _pick(
                    down.starts, number
                )
                corner = own | {conv.input_line: source_line, conv.input_column: 0}
                pixels = Pointer(address_of(substitute(conv.pixel.element, corner)), "float32")
                first, last = pixels + spans[0][0], pixels + spans[-1][0] + whole_width * spacing
                is_inside = inside([source_line], [conv.input_line.extent])
                is_inside = code.variable(is_inside & substitute(conv.inside_input, own))
                is_safe = below(lowest, first.address) & below(last.address, highest)
                rows = layer + (number * len(spans) * block.plane + line * block.pitch)

                def stage(choose: Callable[[Expr, Expr, float], Expr]) -> None:
                    for j in code.vectors(whole_width):
                        for phase, (source, begin, count) in enumerate(spans):
                            is_real = lift(j - begin, "uint32") < lift(count, "uint32")
                            value = choose(is_real, pixels[source + j * spacing], 0.0)
                            code.store(rows[phase * block.plane + j], value)

                # Masks are slow, so whole vectors are read wherever they stay within the tensor.
                with code.when(is_inside & is_safe):
                    stage(where)
                with code.otherwise():
                    with code.when(is_inside):
                        stage(guarded)
                    with code.otherwise():
                        stage(lambda *_: const(0, "float32"))


def _pick(sizes: Sequence[Size], number: Size) -> Size:
    """One of a few sizes, by a number that is known only in the run."""
    rises = (b - a for a, b in itertools.pairwise(sizes))
    return sizes[0] + sum(rise * minimum(maximum(number - i, 0), 1) for i, rise in enumerate(rises))


def _ends_of_the_input(
    code: CodeWriter, conv: PlanarConvolution, at: dict[Axis, Size]
) -> tuple[Size, Size]:
    """The addresses of two pixels that lie far apart. All between them is safe to read."""
    axes = conv.image, conv.group, conv.channel, conv.input_line, conv.input_column
    first, last = (dict.fromkeys(axes, 0), {axis: axis.extent - 1 for axis in axes})
    address = address_of(conv.pixel.element)
    return code.index(substitute(address, at | first)), code.index(substitute(address, at | last))


def _even_part(extent: Size, most: Size, multiple: int) -> Size:
    """The length of the parts, if as few as possible are about equally long."""
    length = round_up(ceildiv(extent, maximum(ceildiv(extent, most), 1)), multiple)
    return maximum(minimum(length, extent), 1)


@dataclass(frozen=True)
class _Sums:
    """Of some filters, over a run of vectors."""

    filters: int
    vectors: int  # at once
    taps: int
    layers_at_once: int

    def emit(self, code: CodeWriter, length: Size, *operands: Size) -> None:
        for first, count in _in_tiles(code, length, self.vectors):
            self._tile(code, first, count, *operands)

    def _tile(
        self, code: CodeWriter, first: Size, vectors: int, filters_ahead: Size, *operands: Size
    ) -> None:
        layers, layer_pitch, sums_pitch, staged, distances, weights, pitch, sums, *results = (
            operands
        )
        lane = code.lane(code.lanes, code.lanes)
        columns = [(first + vector) * code.lanes + lane for vector in range(vectors)]
        # About where these sums will be stored: those lines arrive while they are computed.
        for i, vector in itertools.product(
            range(self.filters), range(0, vectors, code.target.cache_line_bytes // 4 // code.lanes)
        ):
            start = results[0] + i * (results[1] - results[0])
            code.prefetch((Pointer(start, "float32") + (first + vector) * code.lanes).address)
        matrix, kept = Pointer(weights, "float32"), Pointer(sums, "float32")
        places = [kept[i * sums_pitch + j] for i in range(self.filters) for j in columns]
        with (
            _summing_layers(code, places, lane, layers, self.layers_at_once) as (layer, totals),
            code.loop(self.taps) as tap,
        ):
            depth = layer * self.taps + tap
            distance = code.integer(Pointer(distances, "int64")[tap]) if self.taps > 1 else 0
            inputs = Pointer(staged, "float32") + (layer * layer_pitch + distance)
            pixels = code.variables([inputs[j] for j in columns])
            if self.filters > 1:  # the next tile's weights follow these
                code.prefetch((matrix + filters_ahead * pitch + self.filters * depth).address)
            for i in range(self.filters):
                weight = code.variable(matrix[i * pitch + depth])
                for pixel, total in zip(pixels, totals[i * vectors :], strict=False):
                    code.assign(total, fma(pixel, weight, total))


@contextlib.contextmanager
def _summing_layers(
    code: CodeWriter, places: Sequence[Expr], lane: Size, layers: Size, at_once: int
) -> Iterator[tuple[Size, list[Expr]]]:
    """Loops over the layers, with registers whose sums end up in `places`.

    Unless `at_once` is 0, the registers start afresh after that many, since a long sum drifts.
    """
    with code.loop(ceildiv(layers, at_once) if at_once else 1) as part:
        totals = code.variables([const(0, "float32")] * len(places), lane)
        count = minimum(layers - part * at_once, at_once) if at_once else layers
        with code.loop(count, part * at_once) as layer:
            yield layer, totals
        with code.when(below(0, part)):  # All are read before any is stored, as they may overlap.
            for place, total in zip(places, totals, strict=True):
                code.assign(total, total + place)
        for place, total in zip(places, totals, strict=True):
            code.store(place, total)


@dataclass(frozen=True)
class _LineSums:
    """Of one filter. A tile is a vector of each of several lines, which share their loads."""

    line_taps: tuple[tuple[int, int], ...]  # as `Taps.places`
    taps: int  # along a line
    phase_pitch: int
    layers_at_once: int

    def emit(self, code: CodeWriter, lines: Size, columns: Size, *operands: Size) -> None:
        for first, count in _in_tiles(code, lines, _MOST_VECTORS):
            # A line's last vector may reach into the next line, and gives the same sums there.
            with code.loop(ceildiv(columns, code.lanes)) as vector:
                self._tile(code, first, count, vector * code.lanes, *operands)

    def _tile(
        self, code: CodeWriter, line: Size, count: int, column: Size, *operands: Size
    ) -> None:
        pitch, layers, layer_pitch, staged, distances, weights, _, sums = operands
        lane, corner = code.lane(code.lanes, code.lanes), code.index(line * pitch + column)
        places = [Pointer(sums, "float32")[corner + i * pitch + lane] for i in range(count)]
        with (
            _summing_layers(code, places, lane, layers, self.layers_at_once) as (layer, totals),
            code.loop(self.taps) as tap,
        ):
            first_phase, first_shift = self.line_taps[0]  # whose taps come first in the table
            distance = code.integer(Pointer(distances, "int64")[tap])
            distance -= first_phase * self.phase_pitch + first_shift * pitch
            inputs = Pointer(staged, "float32") + code.index(
                layer * layer_pitch + distance + corner
            )
            first = Pointer(weights, "float32") + (layer * len(self.line_taps) * self.taps + tap)
            own = code.variables([first[i * self.taps] for i in range(len(self.line_taps))], lane)
            uses = collections.defaultdict(list)
            for weight, (phase, shift) in zip(own, self.line_taps, strict=True):
                for i, total in enumerate(totals):
                    uses[phase, i + shift].append((weight, total))
            for phase, i in sorted(uses):
                pixel = code.variable(inputs[phase * self.phase_pitch + i * pitch + lane])
                for weight, total in uses[phase, i]:
                    code.assign(total, fma(pixel, weight, total))


def _in_tiles(code: CodeWriter, length: Size, most: int) -> Iterator[tuple[Size, int]]:
    """Each tile's start and length. The rest is taken in powers of two."""
    with code.loop(length // most) as tile:
        yield tile * most, most
    rest = code.index(length % most)
    for bit in reversed(range((most - 1).bit_length())):
        with code.when(below(0, rest // 2**bit % 2)):
            yield length - rest % 2 ** (bit + 1), 2**bit


def shares_lines(filters: int, line_window: Window) -> bool:
    """Whether `_LineSums` suits it. A lone filter would otherwise load for every multiply-add."""
    is_near = 0 < Taps.of(line_window).halo < line_window.taps * 2
    return filters == 1 and is_near and line_window.taps <= _MOST_LINE_TAPS


def is_pointwise(x: Tensor, windows: Sequence[Window]) -> bool:
    pairs = zip(windows, x.shape[2:], strict=True)
    return all((w.taps, w.stride, w.before, w.outputs) == (1, 1, 0, size) for w, size in pairs)


def convolve(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """x is [batch, channel, ...] and w is [filter, channel of the group, ...], as in ONNX."""
    if w.shape[0] == 1 and is_pointwise(x, windows):  # staging would cost more than the products
        column = reshape(w, (1, w.shape[1], *[1] * len(windows)))
        return reduced("add", arithmetic("mul", x, column), [1])
    y = Tensor((x.shape[0], w.shape[0], *(each.outputs for each in windows)), x.dtype)
    is_flat = is_pointwise(x, windows) or len(windows) == 1  # so the whole image is one line
    if is_flat:
        last = windows[0] if len(windows) == 1 else Window(1, 1, 1, 0, 0, product(x.shape[2:]))
        windows = [Window(1, 1, 1, 0, 0, 1), last]
    *others, line_window, window = windows
    filters, channels = w.shape[0] // groups, w.shape[1]
    slabs, slab_taps = [each.outputs for each in others], [each.taps for each in others]
    extents = x.shape[0], groups, filters, product(slabs), line_window.outputs, window.outputs
    image, group, filter_, slab, line, output = map(Axis, extents)
    channel, slab_tap, depth = map(Axis, (channels, product(slab_taps), product(w.shape[1:])))
    input_line, input_column = map(Axis, (1, product(x.shape[2:])) if is_flat else x.shape[-2:])
    at = sources(others, unravel(slab, slabs), unravel(slab_tap, slab_taps))
    inputs = unravel(input_column, x.shape[2:]) if is_flat else (*at, input_line, input_column)
    outputs = unravel(output, y.shape[2:]) if is_flat else (*unravel(slab, slabs), line, output)
    matrix = reshape(w, (w.shape[0], depth.extent))
    if w not in current().inputs:  # the filters of a view may be unevenly spaced
        matrix = in_row_major(matrix)
    current().add(
        PlanarConvolution(
            y[(image, group * filters + filter_, *outputs)],
            accumulator(y.dtype),
            *(image, group, filter_, slab, line, output),
            channel,
            slab_tap,
            input_line,
            input_column,
            line_window,
            window,
            Row(x[(image, group * channels + channel, *inputs)], input_column),
            inside(at, x.shape[2 : 2 + len(at)]),
            Row(matrix[group * filters + filter_, depth], depth),
        ),
        Planar(*register_tile(current_target(), int(bounds(filters)[1]))),
    )
    return y
