"""A convolution of each channel with its own filter, some neighbouring outputs at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.expr import Expr, Pointer, const, fma, hole, inside
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.kernel import Kernel, Row
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, minimum, product, unravel
from tvm_ep.compiler.ir.tensors import in_row_major, move_axis, reshape
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.ir.windows import Window, sources
from tvm_ep.compiler.kernels.pieces import finish, start_of

if TYPE_CHECKING:
    from tvm_ep.compiler.codegen.code import Code

MOST_TAPS = 32
"""Along the last axis, where they are unrolled."""

_OUTPUTS = 8  # independent sums, which hides the latency of a multiply-add
_COST_OF_A_PASS = 16  # in multiply-adds


@dataclass(frozen=True)
class Depthwise(Kernel):
    line: Axis  # the image, and all its axes but the last
    output: Axis  # along the line
    channel: Axis
    line_tap: Axis  # the taps along those other axes
    column: Axis  # along the padded input line
    window: Window  # of the last axis
    pixel: Row
    present: Expr
    weights: Row  # [line tap, tap, channel]

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.line, self.output, self.channel

    @property
    def flops(self) -> Size:
        return 2 * product(a.extent for a in (*self.nest, self.line_tap)) * self.window.taps

    @property
    def work(self) -> Size:
        return self.flops + product(axis.extent for axis in self.nest) * _COST_OF_A_PASS

    def emit(self, code: Code) -> None:
        window, channels, outputs = self.window, self.channel.extent, self.output.extent
        reach = (_OUTPUTS - 1) * window.stride + (window.taps - 1) * window.dilation + 1
        sums = code.scratch(self.pixel.element.dtype, _OUTPUTS * channels)
        table = code.scratch("int64", self.line_tap.extent * reach)
        start = start_of(code, self.pixel, self.present)
        runs = code.shared([self.line.extent], ceildiv(outputs, _OUTPUTS))
        with (
            code.flushing_denormals(),
            runs as ((line,), first, count),
            code.loop(count, first) as run,
        ):
            with code.loop(self.line_tap.extent) as tap:
                for i in code.vectors(reach, code.lanes // 2):
                    column = run * _OUTPUTS * window.stride + i
                    at = {self.line: line, self.line_tap: tap, self.column: column}
                    code.store(table[tap * reach + i], substitute(start, at))
            lane = code.lane(channels, code.lanes)
            for channel in code.masked_vectors(channels, lane):
                totals = code.variables([const(0, sums.dtype)] * _OUTPUTS, lane)
                with code.loop(self.line_tap.extent) as tap:
                    self._add_line(code, totals, table + tap * reach, tap, channel)
                for i, total in enumerate(totals):
                    code.store(sums[i * channels + channel], total)
            with code.loop(minimum(_OUTPUTS, outputs - run * _OUTPUTS)) as i:
                for channel in code.vectors(channels, code.width_for(self.value, channels)):
                    at = {self.line: line, self.output: run * _OUTPUTS + i, self.channel: channel}
                    finish(code, self, at, sums[i * channels + channel])

    def _add_line(
        self, code: Code, totals: Sequence[Expr], table: Pointer, line_tap: Size, channel: Size
    ) -> None:
        window, weights = self.window, self.weights.element.args[0]
        pixels: dict[int, Expr] = {}
        for tap in range(window.taps):
            place = (line_tap * window.taps + tap) * self.channel.extent + channel
            weight = code.variable(weights[place])
            for i, total in enumerate(totals):
                column = i * window.stride + tap * window.dilation
                if column not in pixels:
                    row = Pointer(code.integer(table[column]), total.dtype)
                    pixels[column] = code.variable(row[channel])
                code.assign(total, fma(pixels[column], weight, total))


def convolve(x: Tensor, w: Tensor, windows: Sequence[Window]) -> Tensor:
    *others, last = windows
    channels, lines = x.shape[1], (x.shape[0], *(each.outputs for each in others))
    kernel = [each.taps for each in others]
    # The last run of a line may read beyond it.
    columns = x.shape[-1] + last.before + last.after + _OUTPUTS * last.stride
    extents = product(lines), last.outputs, channels, product(kernel), columns
    line, output, channel, line_tap, column = map(Axis, extents)
    image, *outputs = unravel(line, lines)
    at = (*sources(others, outputs, unravel(line_tap, kernel)), column - last.before)
    by_tap = in_row_major(move_axis(reshape(w, (channels, product(w.shape[1:]))), 0, 1))
    y = Tensor((x.shape[0], channels, *lines[1:], last.outputs), x.dtype)
    axes = line, output, channel, line_tap, column
    operands = Row(x[(image, channel, *at)], channel), inside(at, x.shape[2:]), Row(by_tap[0, 0])
    store = y[(image, channel, *outputs, output)]
    current().add(Depthwise(store, hole(y.dtype), *axes, last, *operands))
    return y
