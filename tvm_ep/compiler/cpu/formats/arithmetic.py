"""How a product's operands are held in memory, and by which instruction they are multiplied.

A panel is made of lines. A line has one word for each column, which holds one element, or several
narrow ones that follow each other along the depth.

With scales, the depth comes in blocks. In a panel a block starts with a line of scales and, if they
differ, a line of zero points. In a row of integers it ends with the row's scale and, if the panel
has a zero point, with what that takes off the block's total.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.dots import Dot
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, Pointer, apply, as_index
from tvm_ep.compiler.ir.sizes import Size, ceildiv

_FLOAT_WITH_UNITS = 0x4B000000  # 2**23, whose lowest bits count ones


@dataclass(frozen=True)
class Arithmetic:
    dot: Dot
    stored: str  # the format of a panel's elements, which are widened in registers if need be
    block: int = 0  # the elements along the depth that share a scale, if there are scales
    zero: int | None = 0  # the panel's zero point, or None if each block has its own
    row_values: str = ""  # the format to which the rows are rounded, if they are
    has_levels: bool = False  # a code is a place in a table of values

    @staticmethod
    def plain(dtype: str, stored: str = "") -> Arithmetic:
        return Arithmetic(dots.multiply_add(dtype), stored or dtype)

    @property
    def sums(self) -> str:
        return "float32" if self.block else self.dot.accumulator

    @property
    def is_packed(self) -> bool:
        """Whether a panel's words are 32 bits of several elements."""
        return self.dot.group > 1 or self.block > 0

    @property
    def word(self) -> str:
        return "int32" if self.is_packed else self.stored

    @property
    def per_word(self) -> int:
        return 32 // DTYPES[self.stored].bits if self.is_packed else 1

    @property
    def parts(self) -> int:
        """The instructions that a word feeds. Part p has its elements p, p + parts, and so on."""
        return self.per_word // self.dot.group

    @property
    def step_depth(self) -> int:
        """The elements of a row in one step, the least that a tile can be asked to multiply."""
        return self.block or self.per_word

    @property
    def header_lines(self) -> int:
        return 0 if not self.block else 2 if self.zero is None else 1

    @property
    def step_lines(self) -> int:
        return self.header_lines + self.step_depth // self.per_word

    @property
    def has_scaled_rows(self) -> bool:
        return self.block > 0 and self.dot.accumulator == "int32"

    @property
    def row_codes_bytes(self) -> int:
        return self.step_depth * DTYPES[self.dot.left].bits // 8

    @property
    def row_step_bytes(self) -> int:
        trailer = 0 if not self.has_scaled_rows else 4 if self.zero == 0 else 8
        return self.row_codes_bytes + trailer

    def steps(self, depth: Size) -> Size:
        return ceildiv(depth, self.step_depth)

    def operand(self, word: Expr, part: int, zero: Expr | None, levels: Size) -> Expr:
        """One part of a panel's word, as the instruction takes it. A float is less its zero."""
        if not self.is_packed:
            return word.astype(self.dot.right)
        if self.parts == 1:
            return word
        stored, field = DTYPES[self.stored], DTYPES[self.dot.right].bits
        if stored.is_signed:
            return apply("high_bytes", word if part else word << 8)
        mask = sum((1 << stored.bits) - 1 << start for start in range(0, 32, field))
        code = word >> part * stored.bits & mask
        if self.dot.group > 1:
            return code
        if self.has_levels:
            return Pointer(levels, "float32")[as_index(code)]
        if self.zero is None:
            assert zero is not None
            return code.astype("float32") - zero
        return (code | _FLOAT_WITH_UNITS).reinterpret("float32") - float(2**23 + self.zero)
