"""Moves data between two axes that are each dense on one side, a square of vectors at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, Pointer
from tvm_ep.compiler.ir.sizes import Axis, Size, ceildiv, minimum
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


def can_transpose(value: Expr) -> bool:
    return np.dtype(value.dtype).itemsize <= 4


@dataclass(frozen=True)
class _Transpose:
    """A square in place. Each round swaps the off-diagonal blocks of one size."""

    def emit(self, code: CodeWriter, address: Size) -> None:
        side, square = code.lanes, Pointer(address, "float32")
        lane = code.lane(side, side)
        rows = code.variables([square[i * side + lane] for i in range(side)])
        block = side // 2
        while block:
            for i in (i for i in range(side) if not i & block):
                upper = [j - block + side if j & block else j for j in range(side)]
                pair = rows[i], rows[i + block]
                rows[i] = code.shuffle(*pair, upper)
                rows[i + block] = code.shuffle(*pair, [j + block for j in upper])
            block //= 2
        for i, row in enumerate(rows):
            code.store(square[i * side + lane], row)


def transpose_strip(
    code: CodeWriter, store: Expr, value: Expr, read: Axis, written: Axis, strip: Size
) -> None:
    """Stores a value for all of the axis `written`, and one vector of the axis `read`."""
    side = code.lanes
    square = code.scratch("float32" if value.is_float else "int32", side * side)

    def part(axis: Axis, number: Size) -> Size:
        return side if axis.extent % side == 0 else minimum(axis.extent - number * side, side)

    with code.loop(ceildiv(written.extent, side)) as block:
        height, width = part(read, strip), part(written, block)
        with code.loop(width) as j:
            for i in code.vectors(height):
                at = {read: strip * side + i, written: block * side + j}
                code.store(square[j * side + i], substitute(value, at).astype(square.dtype))
        code.call(_Transpose(), square.address)
        with code.loop(height) as i:
            for j in code.vectors(width):
                at = {read: strip * side + i, written: block * side + j}
                code.store(substitute(store, at), square[i * side + j].astype(value.dtype))
