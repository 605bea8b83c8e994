"""The right operand of a product, wherever it lies. Gemm, attention and recurrences all use this.

`Prepacked` was packed before the kernel started. `Panels` and `RoundedPanels` are packed into the
kernel's scratch. `InPlace` is read where it lies.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tvm_ep.compiler.cpu.formats.format import RowTable, Way
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import TRUE, Expr, Pointer, Value, address_of, lift, where
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

Range = tuple[Size, Size]
"""A start and a length."""


@dataclass(frozen=True)
class Rows:
    """The left operand of a product, and the place for its result."""

    table: RowTable
    sums: Pointer
    pitch: Size  # of the sums, which have room for whole panels
    start: Size = 0  # the place along the right operand's depth that a row's first element meets
    ways: Sequence[
        Way
    ] = ()  # in which these rows may be multiplied, if a format has looked at them

    @property
    def count(self) -> Size:
        return self.table.count

    def part(self, first: Size, count: Size) -> Rows:
        """Some of these rows, with their sums."""
        table = dataclasses.replace(self.table, pointers=self.table.pointers + first, count=count)
        return dataclasses.replace(self, table=table, sums=self.sums + first * self.pitch)


class Operand(Protocol):
    def multiply(self, code: CodeWriter, rows: Rows, columns: Range) -> None:
        """Sets the rows' sums to their products by those columns, which start with a panel."""


def point_at_rows(
    code: CodeWriter, table: Pointer, first: Pointer, stride: Size, rows: Size
) -> None:
    """Fills a table with pointers to evenly spaced rows."""
    for row in code.vectors(rows):
        code.store(table[row], lift((first + row * stride).address))


def start_of(
    code: CodeWriter, row: Row, inside_input: Expr, padding: Value = 0
) -> tuple[Expr, Size]:
    """The address of a row or, where it is not inside the input, of a row of padding; and that."""
    assert row.axis is not None
    start = lift(substitute(address_of(row.element), {row.axis: 0}))
    if inside_input is TRUE:
        return start, 0
    outside = code.scratch(row.element.dtype, row.axis.extent)
    for i in code.vectors(row.axis.extent):
        code.store(outside[i], lift(padding).astype(outside.dtype))
    return where(inside_input, start, outside.address), outside.address
