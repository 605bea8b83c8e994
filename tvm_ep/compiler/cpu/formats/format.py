"""What every format of a product's operands has in common, and the two that need nothing more.

A panel is made of lines. A line has one word for each column, which holds one element, or several
narrow ones that follow each other along the depth. A chunk is the least depth that a tile can be
asked to multiply: the elements of one word, or a block that shares a scale.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.dots import Dot
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import FALSE, TRUE, Expr, Pointer
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Shape, Size, ceildiv
from tvm_ep.compiler.ir.tensors import cast, in_row_major, move_axis, pad_end, reshape

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class Cursor:
    """Where a tile stands: the addresses of its rows and of its panel, and the panel's vectors."""

    code: CodeWriter
    rows: Sequence[Size]
    panel: Size
    lane: Size
    lanes: int
    vectors: int
    table: Pointer | None = None  # of the values that the panel's elements stand for, if any

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def columns(self) -> list[Size]:
        """The columns that each vector holds."""
        return [vector * self.lanes + self.lane for vector in range(self.vectors)]


@dataclass(frozen=True)
class RowTable:
    """The left operand of a product: for each tap, `room` pointers, of which `count` are set."""

    pointers: Pointer
    count: Size
    depth: Size  # the elements behind each pointer
    taps: Size = 1
    room: Size = 0
    zeros: Size = 0  # the address of the row of padding, if taps that point at it are to be skipped


@dataclass(frozen=True)
class Way:
    """A format in which some rows are multiplied, if the run finds that they allow it."""

    format: Format
    is_taken: Expr = TRUE
    # Adds what the format left out. It takes the panel, the sums and the stride of their rows.
    complete: Callable[[Cursor, Pointer, Size], None] | None = None


@dataclass(frozen=True)
class Format:
    """How a product's operands are held in memory, and by which instruction they are multiplied.

    It is plain data, since it identifies the routines that kernels share.
    """

    dot: Dot
    stored: str  # the type of a panel's elements, which are widened in registers if need be

    # Sizes

    @property
    def sums(self) -> str:
        """The type of the product's results."""
        return self.dot.accumulator

    @property
    def word(self) -> str:
        """The type in which a panel is loaded."""
        return "int32"

    @property
    def per_word(self) -> int:
        return 32 // DTYPES[self.stored].bits

    @property
    def parts(self) -> int:
        """The operands that a word holds. Part p has its elements p, p + parts, and so on."""
        return self.per_word // self.dot.group

    @property
    def chunk_depth(self) -> int:
        return self.per_word

    @property
    def chunk_lines(self) -> int:
        """The lines of a chunk that hold its elements."""
        return self.chunk_depth // self.per_word

    @property
    def row_chunk_bytes(self) -> int:
        return self.chunk_depth * DTYPES[self.dot.left].bits // 8

    def chunks(self, depth: Size) -> Size:
        return ceildiv(depth, self.chunk_depth)

    def chunk_bytes(self, width: int) -> int:
        """The bytes that a chunk takes of a panel with that many columns."""
        return self.chunk_lines * width * np.dtype(self.word).itemsize

    def chunks_within(self, lines: int) -> int:
        """How many chunks, while they are multiplied, take the cache of that many lines."""
        return lines

    def operand_registers(self, vectors: int) -> int:
        """The registers that a tile of that many vectors cannot use for its sums."""
        return 1 + vectors * self.dot.shape.words + self.dot.spare_registers

    def cost(self, each: float, vectors: int, lanes: int) -> float:
        """The time of a row's chunk by that many vectors, if one product takes `each`."""
        return vectors * self.chunk_depth * each

    # Packing

    def balanced(
        self, matrices: Tensor, stack: Shape, depth: Size, shared: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The weights to pack, and any [*stack, depth] factors that were taken out of them.

        `matrices` is read as [*stack, tap, depth, column]. Along the `shared` axes of the stack the
        matrices meet the same rows, so they have the same factors.
        """
        return matrices, None

    def pack(self, matrices: Tensor, width: int, taps: Size = 1) -> Tensor:
        """[..., tap and depth, column] as [..., panel, line, column], padded in each tap."""
        return in_panels(cast(matrices, self.stored), width, self.per_word)

    def summary(self, matrices: Tensor) -> Expr:
        """A fact about the right operand, found at load, which `ways` needs."""
        return FALSE

    # Rows

    def prepare(self, product: Product) -> Product:
        """The same product, by rows in this format. It may add steps to the current graph."""
        return product

    def row_memory(
        self, code: CodeWriter, floats: Pointer, depth: Size, count: Size
    ) -> tuple[Pointer, Size]:
        """Where a tile reads the rows that a kernel makes in `floats`, and the stride of those."""
        return floats, depth

    def float_memory(
        self, code: CodeWriter, rows: Pointer, pitch: Size, depth: Size, count: Size
    ) -> tuple[Pointer, Size]:
        """Where a kernel makes the floats that become those rows, and their stride."""
        return rows, pitch

    def round_row(
        self, code: CodeWriter, source: Size, depth: Size, place: Size, factors: Row | None = None
    ) -> None:
        """Brings a row of floats, times the factors of `balanced`, to where a tile reads it."""

    def ways(self, code: CodeWriter, rows: RowTable, summary: Expr) -> Sequence[Way]:
        """Looks at a block of rows, which it may point at copies. Exactly one way is then taken."""
        return (Way(self),)

    # Sums

    @property
    def widened(self) -> Format | None:
        """The format to which `widen` brings a panel, where many rows make that worth while."""
        return None

    def widen(self, at: Cursor, chunks: Size, destination: Size) -> None:
        raise NotImplementedError

    def operand(self, at: Cursor, word: Expr, part: int, column: Size) -> Expr:
        """One part of a panel's word, as the instruction takes it."""
        return word

    def add_lines(self, at: Cursor, totals: Sequence[Expr], lines: Sequence[Size]) -> None:
        """Adds the products by some consecutive lines to the totals, which go row by row."""
        panel, count = Pointer(at.panel, self.word), self.dot.shape.words
        parts = [(line, part) for line in lines for part in range(self.parts)]
        for first in range(0, len(parts), count):
            rights = [
                at.code.variables(
                    [self.operand(at, panel[line * at.width + j], part, j) for j in at.columns]
                )
                for line, part in parts[first : first + count]
            ]
            line, part = parts[first]
            lefts = [Pointer(row, self.dot.word) for row in at.rows]
            self.dot.add_tile(at.code, totals, lefts, line * self.parts + part, rights)


@dataclass(frozen=True)
class Plain(Format):
    """One element to a word, and plain multiply-adds. The panel may be stored in a narrow float."""

    @staticmethod
    def of(dtype: str, stored: str = "") -> Plain:
        return Plain(dots.multiply_add(dtype), stored or dtype)

    @property
    def word(self) -> str:
        return self.stored

    @property
    def per_word(self) -> int:
        return 1

    def operand(self, at: Cursor, word: Expr, part: int, column: Size) -> Expr:
        return word.astype(self.dot.right)


@dataclass(frozen=True)
class Integers(Format):
    """Integers of 8 or 16 bits, which the instruction takes as they lie. Their sums are exact."""


def in_panels(lines: Tensor, width: int, group: int = 1) -> Tensor:
    """[..., line, column] as [..., panel, line, column]. Each `group` of lines becomes one."""
    *batch, depth, columns = lines.shape
    panels, count = ceildiv(columns, width), depth // group
    padded = pad_end(lines, (*batch, depth, panels * width))
    split = reshape(padded, (*batch, count, group, panels, width))
    ordered = move_axis(move_axis(split, -3, -1), -3, -4)
    return in_row_major(reshape(ordered, (*batch, panels, count, width * group)))
