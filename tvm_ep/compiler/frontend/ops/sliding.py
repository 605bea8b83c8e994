"""Reads the attributes that convolutions and pools share."""

from collections.abc import Sequence

from tvm_ep.compiler.frontend.ops.operands import expect, supported_if
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Size, ceildiv, maximum, minimum
from tvm_ep.compiler.ir.windows import Window


def per_axis(values: Sequence[int], count: int, default: int) -> Sequence[int]:
    expect(len(values) in (0, count), "an attribute does not fit the input's rank")
    expect(min(values, default=default) >= default, "an attribute is out of range")
    return values or [default] * count


def split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def slide(
    x: Tensor,
    kernel: Sequence[int],
    auto_pad: str,
    dilations: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
    ceil_mode: int | None = None,
) -> list[Window]:
    """The window along each axis of an image. Only a pool has a `ceil_mode`."""
    is_pool = ceil_mode is not None
    rank = x.rank - 2
    expect(0 < rank == len(kernel) and min(kernel) > 0, "the kernel does not fit the input's rank")
    pads = per_axis(pads if auto_pad == "NOTSET" else (), 2 * rank, 0)
    by_axis = zip(kernel, per_axis(strides, rank, 1), per_axis(dilations, rank, 1), strict=True)
    windows = []
    for axis, (taps, stride, dilation) in enumerate(by_axis):
        size, reach = x.shape[2 + axis], (taps - 1) * dilation + 1
        padding: tuple[Size, Size] = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            supported_if(dilation == 1, "ORT and ONNX disagree on auto_pad with dilation")
            outputs = ceildiv(size, stride)
            total = (outputs - 1) * stride + reach - size
            least = total if isinstance(total, int) else reach - stride
            # ORT would shift the windows by a negative padding, by a rule that each kernel has.
            supported_if(least >= -1, "ORT and ONNX disagree on auto_pad with so long a stride")
            padding = split_padding(maximum(total, 0), auto_pad)
        else:
            room = size + padding[0] + padding[1] - reach
            if not sizes().usually_at_least(room, 0):
                # ORT's pools round towards zero, which leaves one window or none.
                least = 1 - 2 * stride if is_pool else 0
                sizes().require(room, least, "the kernel is larger than the input")
                outputs = int(sizes().at_least(room, 1 - stride))
            elif ceil_mode:  # but no window starts in the padding at the end
                outputs = minimum(ceildiv(room, stride) + 1, ceildiv(size + padding[0], stride))
            else:
                outputs = room // stride + 1
        windows.append(Window(taps, stride, dilation, *padding, outputs))
    return windows
