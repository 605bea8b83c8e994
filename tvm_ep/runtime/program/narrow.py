"""Weights in formats of fewer than 32 bits, as the words that kernels read."""

from typing import Any

import ml_dtypes
import numpy as np

_Array = np.ndarray[Any, Any]

EXACT_IN_FLOAT16 = "exact in float16"
"""The `doc_string` that tells the compiler that float16 holds all of an initializer's values."""

_CHUNK = 1 << 18  # elements that are rounded at once, so that they stay in the cache
_SMALLEST_SQUARE = 1e-30  # below it, a sum of squares may have lost some to underflow


def unpack(packed: _Array, bits: int) -> _Array:
    """Bytes as the levels in them, lowest bits first, along the last axis."""
    levels = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(levels, -1).reshape(*packed.shape[:-1], -1)


def pack(levels: _Array, bits: int) -> _Array:
    """Levels as the bytes that hold them, lowest bits first, along the last axis."""
    per_byte = 8 // bits
    packed = levels[..., ::per_byte].astype(np.uint8)
    for number in range(1, per_byte):
        packed |= levels[..., number::per_byte] << number * bits
    return packed


def _pairs(values: _Array) -> _Array:
    """[..., depth, column] of 16 bits as words of two neighbours along the depth."""
    bits = values.view(np.uint16)
    return (bits[..., 1::2, :].astype(np.uint32) << 16 | bits[..., ::2, :]).view(np.int32)


def bfloat16_pairs(values: _Array) -> _Array:
    return _pairs(values.astype(ml_dtypes.bfloat16))


def balance(weights: _Array, shared: tuple[Any, ...]) -> _Array:
    """A factor for each channel of [..., tap, channel, column] weights, alike along `shared` axes.

    It is the channel's largest magnitude, but no more than a sixteenth of the longest column. A
    block of 256 ones is that long too, so larger factors would only make the other columns coarser.
    """
    axes = (*shared, -3, -1)
    largest = np.maximum(weights.max(axes, initial=0), -weights.min(axes, initial=0))
    squares = np.einsum("...tkc,...tkc->...c", weights, weights).max((*shared, -1), initial=0)
    limit = np.where(squares > _SMALLEST_SQUARE, np.sqrt(squares) / 16, np.inf)
    factors = np.minimum(largest, limit[..., None])
    return np.where(np.isfinite(factors), factors, 1)


def int16_blocks(blocks: _Array, longest: float) -> _Array:
    """[..., depth, column] as a line of scales, then pairs of levels at most `longest` long."""
    *outer, depth, columns = blocks.shape
    blocks = blocks.reshape(-1, depth, columns)
    lines = np.empty((len(blocks), 1 + depth // 2, columns), np.int32)
    width = min(max(columns, 1), _CHUNK // depth)
    count = _CHUNK // (depth * width)
    for first in range(0, len(blocks), count):
        for left in range(0, columns, width):
            part = np.s_[first : first + count, :, left : left + width]
            largest = np.abs(blocks[part]).max(1, keepdims=True)
            unit = np.nan_to_num(blocks[part] / largest, copy=False, nan=0.0)
            length = np.sqrt(np.einsum("bkc,bkc->bc", unit, unit))[:, None]
            factor = np.minimum(np.float32(longest) / length, np.float32(32767))
            lines[part][:, :1] = (largest / factor).view(np.int32)
            lines[part][:, 1:] = _pairs(np.rint(unit * factor).astype(np.int16))
    return lines.reshape(*outer, 1 + depth // 2, columns)
