"""Weights in formats of fewer than 32 bits, as the words that kernels read."""

from typing import Any

import ml_dtypes
import numpy as np

_Array = np.ndarray[Any, Any]

_CHUNK = 1 << 18  # elements that are rounded at once, so that they stay in the cache


def unpack(packed: _Array, bits: int) -> _Array:
    """Bytes as the codes in them, lowest bits first, along the last axis."""
    codes = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(codes, -1).reshape(*packed.shape[:-1], -1)


def pack(codes: _Array, bits: int) -> _Array:
    """Undoes `unpack`."""
    per_byte = 8 // bits
    packed = codes[..., ::per_byte].astype(np.uint8)
    for number in range(1, per_byte):
        packed |= codes[..., number::per_byte] << number * bits
    return packed


def _pairs(halves: _Array) -> _Array:
    """[..., depth, column] of 16 bits as words of two neighbours along the depth."""
    bits = halves.view(np.uint16)
    return (bits[..., 1::2, :].astype(np.uint32) << 16 | bits[..., ::2, :]).view(np.int32)


def bfloat16_pairs(values: _Array) -> _Array:
    return _pairs(values.astype(ml_dtypes.bfloat16))


def int16_blocks(blocks: _Array, longest: float) -> _Array:
    """[..., depth, column] as a line of scales, then pairs of codes at most `longest` long."""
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
