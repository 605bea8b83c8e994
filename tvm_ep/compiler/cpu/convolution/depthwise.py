"""A convolution of each channel with its own filter, some neighbouring outputs at a time."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.convolution.padding import share_inside
from tvm_ep.compiler.cpu.epilogue import finish
from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.dots import Dot
from tvm_ep.compiler.cpu.matmul.operands import start_of
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.dtypes import LONGEST_SUM
from tvm_ep.compiler.ir.expr import (
    TRUE,
    Expr,
    Pointer,
    Read,
    Value,
    accumulator,
    const,
    inside,
    lift,
)
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Size, bounds, ceildiv, minimum, product, unravel
from tvm_ep.compiler.ir.tensors import in_row_major, move_axis, reshape
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.windows import Window, sources

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

MOST_TAPS = 32
"""Along the last axis, where they are unrolled."""

_SUMS = 8  # independent vectors, which hides the latency of a multiply-add
_WORTH_BRANCHING = 0.6  # the share of the taps on the image, below which the others are skipped
_COST_OF_A_PASS = 16  # in multiply-adds


@dataclass(frozen=True)
class DepthwiseConvolution(Computation):
    line: Axis  # the image, and all its axes but the last
    output: Axis  # along the line
    channel: Axis
    line_tap: Axis  # the taps along those other axes
    column: Axis  # along the padded input line
    window: Window  # of the last axis
    pixel: Row
    inside_input: Expr
    weights: Row  # [line tap, tap, channel]
    padding: Expr

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.line, self.output, self.channel

    @property
    def flops(self) -> Size:
        return 2 * product(a.extent for a in (*self.nest, self.line_tap)) * self.window.taps


@dataclass(frozen=True)
class Depthwise(Schedule[DepthwiseConvolution]):
    strategy = "depthwise"
    dot: Dot  # bytes take one for pairs, with nothing in the upper half
    skips_padding: bool

    def work(self, conv: DepthwiseConvolution) -> Size:
        return conv.flops + product(axis.extent for axis in conv.nest) * _COST_OF_A_PASS

    def emit(self, code: CodeWriter, conv: DepthwiseConvolution) -> None:
        window, channels, outputs = conv.window, conv.channel.extent, conv.output.extent
        # A whole cache line of channels at once, unless its weights would not fit the registers.
        width = code.target.cache_line_bytes // 4
        if self.dot.group > 1 or window.taps * width // code.lanes >= code.target.registers - 4:
            width = code.lanes
        length = _SUMS * code.lanes // width
        reach = (length - 1) * window.stride + (window.taps - 1) * window.dilation + 1
        sums = code.scratch(self.dot.accumulator, length * channels)
        table = code.scratch("int64", conv.line_tap.extent * reach)
        start, outside = start_of(code, conv.pixel, conv.inside_input, conv.padding)
        zeros = [const(0, sums.dtype)] * length
        is_long = bounds(conv.line_tap.extent * window.taps)[1] > LONGEST_SUM

        def is_needed(line: Size, tap: Size) -> Expr:
            at = {conv.line: line, conv.line_tap: tap, conv.column: window.before}
            return substitute(conv.inside_input, at) if self.skips_padding else TRUE

        runs = code.shared([conv.line.extent], ceildiv(outputs, length))
        with (
            code.flushing_denormals(),
            runs as ((line,), first, count),
            code.loop(count, first) as run,
        ):
            with code.loop(conv.line_tap.extent) as tap, code.when(is_needed(line, tap)):
                for i in code.vectors(reach, code.lanes // 2):
                    column = run * length * window.stride + i
                    at = {conv.line: line, conv.line_tap: tap, conv.column: column}
                    code.store(table[tap * reach + i], substitute(start, at))
            for channel in code.vectors(channels, width):
                totals = code.variables(zeros, channel)
                with code.loop(conv.line_tap.extent) as tap, code.when(is_needed(line, tap)):
                    own = code.variables(zeros, channel) if is_long else totals
                    self._add_line(code, conv, own, table + tap * reach, tap, channel, outside)
                    for total, part in zip(totals, own, strict=True) if is_long else ():
                        code.assign(total, total + part)
                for i, total in enumerate(totals):
                    code.store(sums[i * channels + channel], total)
            with code.loop(minimum(length, outputs - run * length)) as i:
                for channel in code.vectors(channels, code.width_for(conv.value, channels)):
                    at = {conv.line: line, conv.output: run * length + i, conv.channel: channel}
                    finish(code, conv, at, sums[i * channels + channel])

    def _add_line(
        self,
        code: CodeWriter,
        conv: DepthwiseConvolution,
        totals: Sequence[Expr],
        table: Pointer,
        line_tap: Size,
        channel: Size,
        outside: Size,
    ) -> None:
        window, packed = conv.window, Read.of(conv.weights.element).pointer
        taps = range(window.taps)
        places = ((line_tap * window.taps + tap) * conv.channel.extent + channel for tap in taps)
        weights = [packed[place] for place in places]
        weights = weights if self.skips_padding else code.variables(weights)
        lanes = code.width_of(totals[0])
        dot = self.dot if lanes == code.lanes else dots.multiply_add(self.dot.accumulator)
        uses = collections.defaultdict(list)
        for (i, total), tap in itertools.product(enumerate(totals), taps):
            uses[i * window.stride + tap * window.dilation].append((total, weights[tap]))
        for column in sorted(uses):
            pixels = Pointer(code.integer(table[column]), conv.pixel.element.dtype)
            with code.when(~lift(pixels.address).equals(outside) if self.skips_padding else TRUE):
                pixel = code.variable(pixels[channel].astype(self.dot.word))
                for total, weight in uses[column]:
                    code.assign(total, dot.add(pixel, weight, total, lanes))


def convolve(x: Tensor, w: Tensor, windows: Sequence[Window], padding: Value) -> Tensor:
    """Of floats; or of uint8 by int32 weights that would fit 16 bits."""
    *others, last = windows
    channels, lines = x.shape[1], (x.shape[0], *(each.outputs for each in others))
    kernel = [each.taps for each in others]
    # The last run of a line may read beyond it.
    columns = x.shape[-1] + last.before + last.after + _SUMS * last.stride
    extents = product(lines), last.outputs, channels, product(kernel), columns
    line, output, channel, line_tap, column = map(Axis, extents)
    image, *outputs = unravel(line, lines)
    at = (*sources(others, outputs, unravel(line_tap, kernel)), column - last.before)
    by_tap = in_row_major(move_axis(reshape(w, (channels, product(w.shape[1:]))), 0, 1))
    y = Tensor((x.shape[0], channels, *lines[1:], last.outputs), w.dtype)
    axes = line, output, channel, line_tap, column
    operands = Row(x[(image, channel, *at)], channel), inside(at, x.shape[2:]), Row(by_tap[0, 0])
    dot = dots.multiply_add(w.dtype)
    if x.dtype == "uint8":
        dot = dots.for_integers(current_target(), range(256), range(-255, 256))
        dot = dot if dot.intrinsics else dots.multiply_add(w.dtype)
    store = y[(image, channel, *outputs, output)]
    # A branch for each column costs about as much as a few taps. Bytes are not padded with zeros.
    skips_padding = x.dtype != "uint8" and share_inside(windows) < _WORTH_BRANCHING
    conv = DepthwiseConvolution(store, accumulator(y.dtype), *axes, last, *operands, lift(padding))
    current().add(conv, Depthwise(dot, skips_padding))
    return y
