"""Fourier transforms, as matrix products. A long one is split by the factors of its length.

A complex tensor has its real and imaginary parts along the last axis. A real one has 1 there.
"""

import math

import numpy as np

from tvm_ep.compiler.frontend.ops.operands import as_ints, as_sizes, axis_of, expect, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import Expr, below, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.sizes import Size, minimum, product
from tvm_ep.compiler.ir.tensors import (
    compute,
    constant,
    crop,
    move_axis,
    pointwise,
    replaced,
    reshape,
    window,
)
from tvm_ep.runtime.program.recipe import Array

_SHORT = 64  # points, up to which one product is quickest
_LARGEST_PRIME = 128
_LONGEST = 1 << 15


def _roots(rows: int, columns: int, period: int, sign: int) -> Array:
    """exp(sign * 2 pi i * row * column / period)."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % period / period
    return np.exp(sign * 2j * np.pi * turns)


def _transform(x: Tensor, sign: int) -> Tensor:
    """The Fourier transform along the last axis but one. `sign` is that of its exponent."""
    *stack, length, parts = x.shape
    assert isinstance(length, int) and isinstance(parts, int)
    inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _SHORT or inner == 1:
        supported_if(length <= _LARGEST_PRIME, f"its length has the large prime factor {length}")
        roots = _roots(length, length, length, sign)
        by_part = np.stack([roots, roots * 1j][:parts], axis=1)
        matrix = np.stack([by_part.real, by_part.imag], axis=-1).reshape(length * parts, -1)
        rows = reshape(x, (product(stack), length * parts))
        return reshape(matmul(rows, constant(matrix.astype(x.dtype))), (*stack, length, 2))

    outer = length // inner
    y = _transform(move_axis(reshape(x, (*stack, outer, inner, parts)), len(stack), -2), sign)
    roots = _roots(inner, outer, length, sign)
    cosine = constant(roots.real.astype(x.dtype))
    sine = constant(np.stack([-roots.imag, roots.imag], axis=-1).astype(x.dtype))

    def twiddled(*index: Size) -> Expr:
        *rows, k, t, part = index
        return y[(*rows, t, k, part)] * cosine[t, k] + y[(*rows, t, k, 1 - part)] * sine[t, k, part]

    z = _transform(compute((*stack, outer, inner, 2), twiddled), sign)
    return reshape(move_axis(z, len(stack), -2), (*stack, length, 2))


def _spectrum(x: Tensor, inverse: int, onesided: int) -> Tensor:
    *stack, length, parts = x.shape
    length, parts = sizes().fixed(length, "the length"), sizes().fixed(parts, "the last size")
    expect(length > 0 and parts in (1, 2), "the signal is empty, or is neither real nor complex")
    supported_if(length <= _LONGEST, f"it is longer than {_LONGEST}")
    supported_if(parts == 1 or not onesided, "one side of a complex signal's spectrum is asked for")
    y = _transform(reshape(x, (*stack, length, parts)), 1 if inverse else -1)
    if inverse:
        return pointwise(lambda value: value / length, y)
    return crop(y, y.rank - 2, 0, length // 2 + 1) if onesided else y


def _real_signal(half: Tensor, length: Size) -> Tensor:
    """A real signal from the first half of its spectrum. The other is the mirrored conjugate."""
    sizes().same(half.shape[-1], 2, "the last size and 2")
    half = window(half, [0] * half.rank, replaced(half.shape, half.rank - 2, length // 2 + 1))

    def element(*index: Size) -> Expr:
        *rows, k, part = index
        value = half[(*rows, minimum(k, length - k), part)]
        return where(below(length // 2, k) & below(0, part), -value, value)

    whole = compute(replaced(half.shape, half.rank - 2, length), element)
    return crop(_spectrum(whole, inverse=1, onesided=0), half.rank - 1, 0, 1)


@lowers("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    if isinstance(axis, Tensor):
        (axis,) = as_ints(axis, "axis")
    along = axis_of((1 if opset < 20 else -2) if axis is None else axis, x.rank)
    expect(along < x.rank - 1, "the last axis holds the parts of a number")
    x = move_axis(x, along, -2)
    length = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    if dft_length:
        (length,) = as_ints(dft_length, "length")
    length = sizes().fixed(length, "the length")
    expect(length > 0, "the length is not positive")
    if inverse and onesided:
        y = _real_signal(x, length)
    else:
        fitted = window(x, [0] * x.rank, replaced(x.shape, x.rank - 2, length))
        y = _spectrum(fitted, inverse, onesided)
    return move_axis(y, y.rank - 2, along)


@lowers("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    weights: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal
    expect(signal.rank == 3, "the signal's rank is not 2 or 3")
    batch, samples, parts = signal.shape
    (stride,) = as_sizes(frame_step, "step")
    lengths: list[Size] = [*(as_ints(frame_length, "length") if frame_length else ())]
    if weights:
        expect(weights.rank == 1, "the window is not a vector")
        lengths.append(weights.shape[0])
    supported_if(lengths, "it has neither a window nor a frame length")
    length = sizes().same(lengths[0], lengths[-1], "the lengths of a frame and of the window")
    sizes().require(stride, 1, "the step is not positive")
    sizes().require(samples, length, "a frame is longer than the signal")

    def element(item: Size, frame: Size, t: Size, part: Size) -> Expr:
        sample = signal[item, frame * stride + t, part]
        return sample * weights[t] if weights else sample

    frames = compute((batch, (samples - length) // stride + 1, length, parts), element)
    return _spectrum(frames, 0, onesided)
