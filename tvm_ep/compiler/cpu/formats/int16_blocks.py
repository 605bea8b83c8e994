"""Both operands as 16-bit integers, in blocks.

A block's length is kept under the square root of 2**31, so that no sum of products overflows.

The elements of a block share a scale, so a huge one rounds the others away. That does no harm if
its terms are huge too. So weights are balanced: each channel's largest is made at least 1, and the
rows take the factor. An element of a row is then no larger than its largest term, and one whose
weights are all zero is zero.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.blocks import RoundedBlocks
from tvm_ep.compiler.cpu.formats.format import in_panels
from tvm_ep.compiler.cpu.formats.rounding import SourceRows
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import (
    ROUNDER,
    Expr,
    Load,
    Pointer,
    apply,
    const,
    fma,
    larger,
    lift,
    where,
)
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Shape, Size, product
from tvm_ep.compiler.ir.tensors import in_row_major, made_at_load, precomputed, reshape

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_LONGEST_BLOCK = 256  # The error grows with its square root, and is 1.4e-4 here.
_ORDINARY = 2.0**50  # and its reciprocal: the magnitudes whose squares can be summed
_RESCALING = 2.0**80  # brings any other among those
_SMALLEST = 2.0**-110  # a column's largest magnitude counts as at least this, to stay normal


@dataclass(frozen=True)
class Int16Blocks(RoundedBlocks):
    @staticmethod
    def of(target: Target, depth: int, longest_block: int = _LONGEST_BLOCK) -> Int16Blocks:
        """The format that cuts that depth into even blocks."""
        blocks = -(-depth // longest_block)
        dot = dots.for_integers(target, DTYPES["int16"].values, DTYPES["int16"].values)
        return Int16Blocks(dot, "int16", -(-depth // (2 * blocks)) * 2)

    @property
    def longest(self) -> float:
        """The length to which a block is scaled. Rounding adds at most the rest."""
        return 46339 - math.sqrt(self.block) / 2

    @property
    def deviation(self) -> float:
        """The most that a block's sum has as its error's standard deviation, over its two scales.

        Each operand errs evenly by up to half its scale, and meets a block of the longest length.
        """
        return self.longest * math.sqrt(2 / 12)

    def balanced(
        self, matrices: Tensor, stack: Shape, depth: Size, shared: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        taps = product(matrices.shape[:-1]) // product((*stack, depth))
        by_tap = reshape(matrices, (*stack, taps, depth, matrices.shape[-1]))
        own = [1 if axis in shared else size for axis, size in enumerate(stack)]
        factors = made_at_load("balance", (*own, 1, depth, 1), "float32", by_tap, argument=shared)
        even = precomputed(
            lambda w, factor: w / where(factor.equals(0), 1, factor), by_tap, factors
        )
        return reshape(even, matrices.shape), in_row_major(reshape(factors, (*own, depth)))

    def pack(self, matrices: Tensor, width: int, taps: Size = 1) -> Tensor:
        blocks, lines = self.in_chunks(matrices, taps), 1 + self.chunk_lines
        *batch, count, _, columns = blocks.shape
        shape = (*batch, count, lines, columns)
        words = made_at_load("int16 blocks", shape, "int32", blocks, argument=[self.longest])
        return in_panels(reshape(words, (*batch, count * lines, columns)), width)

    def prepare(self, product: Product) -> Product:
        rows = SourceRows.of(product)
        place, index = (Load.of(row.element).index for row in (product.right, product.left))
        matrices = product.right.tensor
        stack: Shape = (rows.groups,)
        axes: list[int | None] = []  # of the rows' tensor, that run along each of the stack's
        if rows.groups == 1:
            stack = matrices.shape[:-2]
            axes = [index.index(i) if i in index else None for i in place[:-2]]
        shared = [number for number, axis in enumerate(axes) if axis is None]
        weights, factors = self.balanced(matrices, stack, rows.depth, shared)

        def of_row(start: Shape, group: Size) -> Row:
            own = [0 if axis is None else start[axis] for axis in axes]
            return Row(factors[(*own, 0) if rows.groups == 1 else (group, 0)])

        product = rows.replaced_in(product, self.rounded(rows, of_row))
        return dataclasses.replace(product, right=Row(weights[place]))

    def round_block(self, code: CodeWriter, start: Expr, spare: Pointer, place: Size) -> None:
        block = Pointer(code.integer(start), "float32")
        largest, length = code.variables(self.measure(code, block))
        unit = code.variable(const(1, "float32"))
        with code.when(~(largest < _ORDINARY) | ((largest > 0) & (largest < 1 / _ORDINARY))):
            # Beside an infinity nothing else counts, so it becomes the unit.
            is_finite = largest < math.inf
            finite = where(largest > 1, const(_RESCALING, "float32"), 1 / _RESCALING)
            code.assign(unit, where(is_finite, finite, largest))
            for k in code.vectors(self.block):
                sign = where(abs(block[k]) < math.inf, 0.0, apply("copysign", 1.0, block[k]))
                code.store(spare[k], where(is_finite, block[k] / unit, sign))
            code.assign(start, lift(spare.address))
            for variable, value in zip((largest, length), self.measure(code, spare), strict=True):
                code.assign(variable, value)
        scale = code.variable(larger(length * (1 / self.longest), largest * (1 / 32767)))
        factor = code.variable(where(scale > 0, 1.0 / scale, 0.0))
        block = Pointer(code.integer(start), "float32")
        for k in code.vectors(self.block, 2 * code.lanes):
            bits = fma(block[k], factor, ROUNDER).reinterpret("int32")
            code.store(Pointer(place, "int16")[k], bits.astype("int16"))
        code.store(self.trailer(place)[0], scale * unit)


@dataclass(frozen=True)
class RoundColumns:
    """Rounds one block of a panel of floats. A column that is not finite gets NaN as its scale."""

    format: Int16Blocks
    width: int

    def emit(self, code: CodeWriter, source: Size, destination: Size) -> None:
        width, size = self.width, self.format.block
        floats, words = Pointer(source, "float32"), Pointer(destination, "int32") + width
        for j in code.vectors(width, min(width, code.wide)):
            bits = code.variable(const(_SMALLEST, "float32").reinterpret("int32"), j)
            with code.loop(size) as i:
                code.assign(bits, larger(bits, abs(floats[i * width + j]).reinterpret("int32")))
            largest = code.variable(bits.reinterpret("float32"))
            inverse, squares = code.variable(1.0 / largest), code.variable(const(0, "float32"), j)
            with code.loop(size) as i:
                share = code.variable(floats[i * width + j] * inverse)
                code.assign(squares, fma(share, share, squares))
            unit = larger(apply("sqrt", squares) * (1 / self.format.longest), 1 / 32767)
            scale = code.variable(unit * largest)
            code.store(Pointer(destination, "float32")[j], scale)
            factor = code.variable(1.0 / scale)
            with code.loop(size // 2) as line:
                low, high = (
                    fma(floats[(2 * line + i) * width + j], factor, ROUNDER).reinterpret("int32")
                    for i in (0, 1)
                )
                code.store(words[line * width + j], low & 0xFFFF | high << 16)
