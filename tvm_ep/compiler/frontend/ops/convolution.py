"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from tvm_ep.compiler.frontend.ops.normalisation import per_channel
from tvm_ep.compiler.frontend.ops.operands import expect
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.ops.sliding import per_axis, slide, split_padding
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.products import convolve, convolve_transposed
from tvm_ep.compiler.ir.sizes import Size, maximum
from tvm_ep.compiler.ir.tensors import arithmetic
from tvm_ep.compiler.ir.windows import Window


def kernel_of(x: Tensor, w: Tensor, kernel_shape: Sequence[int], group: int) -> list[int]:
    expect(x.rank == w.rank > 2 and group > 0, "the ranks of the input and the weight differ")
    for size, declared in zip(w.shape[2:], kernel_shape, strict=False):
        sizes().same(size, declared, "the weight's size and kernel_shape")
    sizes().same(
        w.shape[0] // group * group, w.shape[0], "the weight's first size and whole groups"
    )
    return [sizes().fixed(size, "the kernel's size") for size in w.shape[2:]]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return arithmetic("add", y, per_channel(bias, y)) if bias else y


def conv_windows(
    x: Tensor,
    w: Tensor,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> tuple[list[Window], int]:
    windows = slide(x, kernel_of(x, w, kernel_shape, group), auto_pad, dilations, pads, strides)
    sizes().same(x.shape[1], w.shape[1] * group, "the channels of the input and of the weight")
    return windows, group


@lowers("Conv")
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    windows, groups = conv_windows(x, w, **attributes)
    return with_bias(convolve(x, w, windows, groups), bias)


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    kernel, rank = kernel_of(x, w, kernel_shape, group), x.rank - 2
    sizes().same(x.shape[1], w.shape[0], "the channels of the input and of the weight")
    pads = per_axis(pads if auto_pad == "NOTSET" else (), 2 * rank, 0)
    lists = (
        per_axis(strides, rank, 1),
        per_axis(dilations, rank, 1),
        per_axis(output_padding, rank, 0),
    )
    windows = []
    for axis, (taps, stride, dilation, extra) in enumerate(zip(kernel, *lists, strict=True)):
        size = x.shape[2 + axis]
        full = (size - 1) * stride + (taps - 1) * dilation + 1 + extra
        padding: tuple[Size, Size] = pads[axis], pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            asked_size = output_shape[axis - rank] if output_shape else size * stride
            padding = split_padding(maximum(full - asked_size, 0), auto_pad)
        outputs = output_shape[axis - rank] if output_shape else full - padding[0] - padding[1]
        sizes().require(outputs, 1, "the output would be empty")
        windows.append(Window(taps, stride, dilation, *padding, outputs))
    return with_bias(convolve_transposed(x, w, windows, group), bias)
