"""The geometry of a window that slides along one axis, for convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ep.compiler.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Window:
    taps: int
    stride: int
    dilation: int
    before: Size  # the padding
    after: Size
    outputs: Size

    def source(self, output: Size, tap: Size) -> Size:
        return output * self.stride + tap * self.dilation - self.before


def sources(windows: Sequence[Window], outputs: Sequence[Size], taps: Sequence[Size]) -> Shape:
    return tuple(map(Window.source, windows, outputs, taps))
