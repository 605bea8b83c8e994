"""Both operands in bfloat16. Each element keeps its own exponent, so there are no scales."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats.format import in_panels
from tvm_ep.compiler.cpu.formats.rounding import Factors, RoundingFormat, SourceRows
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, below, const, guarded, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, round_up, unravel
from tvm_ep.compiler.ir.tensors import compute, made_at_load, replaced, reshape

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class BFloat16Pairs(RoundingFormat):
    def pack(self, matrices: Tensor, width: int, taps: Size = 1) -> Tensor:
        pairs = self.in_chunks(matrices, taps)
        lines = made_at_load(
            "bfloat16 pairs", replaced(pairs.shape, pairs.rank - 2, 1), "int32", pairs
        )
        return in_panels(reshape(lines, replaced(pairs.shape, pairs.rank - 2)), width)

    def rounded(self, rows: SourceRows, factors: Factors | None = None) -> Tensor:
        """An element at a time, so that the step which makes the rows can take this in."""
        x, axis, depth = rows.tensor, rows.axis, rows.depth
        length = round_up(depth, self.chunk_depth)

        def element(*index: Size) -> Expr:
            if length == depth:
                return _bits(x[index])
            group, k = unravel(index[axis], (rows.groups, length))
            return _bits(guarded(below(k, depth), x[replaced(index, axis, group * depth + k)], 0))

        return compute(replaced(x.shape, axis, rows.groups * length), element)

    def emit_rounding(
        self, code: CodeWriter, row: Pointer, depth: int, place: Size, factors: Pointer | None
    ) -> None:
        rounded = Pointer(place, "uint16")
        for k in code.vectors(depth):
            code.store(rounded[k], _bits(row[k]))
        if depth % 2:
            code.store(rounded[depth], const(0, "uint16"))


def _bits(x: Expr) -> Expr:
    """The bits of the nearest bfloat16."""
    bits = x.reinterpret("int32")
    nearest = bits + 0x7FFF + (bits >> 16 & 1)
    return (where(apply("is_nan", x), -1, nearest) >> 16).astype("uint16")
