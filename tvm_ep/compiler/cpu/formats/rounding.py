"""The formats whose operands are rounded from float32, and the kernel that rounds the rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.formats.format import Format
from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import Load, Pointer, accumulator, address_of
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, axes_of, product, round_up, unravel
from tvm_ep.compiler.ir.tensors import pad_end, replaced, reshape
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_AN_ELEMENT = 16  # in multiply-adds
_COST_OF_A_VECTOR = 4  # in a vector's multiply-adds

Factors = Callable[[Shape, Size], Row]
"""Gives a row's factors, from the index of its start and the number of its group."""


@dataclass(frozen=True)
class SourceRows:
    """The tensor that a product reads. Along `axis` lie `groups` rows of `depth` elements."""

    tensor: Tensor
    axis: int
    groups: Size
    depth: int

    @staticmethod
    def of(product: Product) -> SourceRows:
        x, index, depth = product.left.tensor, Load.of(product.left.element).index, product.depth
        assert isinstance(depth.extent, int)
        axis = next((n for n, i in enumerate(index) if depth in axes_of(i)), x.rank - 1)
        groups = x.shape[axis] // depth.extent if index[axis] not in (depth, 0) else 1
        return SourceRows(x, axis, groups, depth.extent)

    def replaced_in(self, product: Product, rounded: Tensor) -> Product:
        """The product, reading a tensor that has these rows in another format."""
        index = Load.of(product.left.element).index
        word = Axis(rounded.shape[self.axis] // self.groups)
        group = (index[self.axis] - product.depth) // self.depth if self.groups != 1 else 0
        element = rounded[replaced(index, self.axis, group * word.extent + word)]
        return dataclasses.replace(product, left=Row(element, word))


@dataclass(frozen=True)
class RoundingFormat(Format):
    """Its rows are float32, and are rounded before they are multiplied."""

    def cost(self, each: float, vectors: int, lanes: int) -> float:
        return super().cost(each, vectors, lanes) + self.chunk_depth / lanes * _COST_OF_A_VECTOR

    def prepare(self, product: Product) -> Product:
        """All the products that read the same rows share their rounded form."""
        rows = SourceRows.of(product)
        return rows.replaced_in(product, current().once((rows, self), lambda: self.rounded(rows)))

    def rounded(self, rows: SourceRows, factors: Factors | None = None) -> Tensor:
        """The rows' tensor, with words of this format along their axis."""
        x, axis, groups, depth = rows.tensor, rows.axis, rows.groups, rows.depth
        length = self.chunks(depth) * self.row_chunk_bytes // 4
        y = Tensor(replaced(x.shape, axis, groups * length), "int32")
        outer = (*replaced(x.shape, axis), groups)
        row, word, k = Axis(product(outer)), Axis(length), Axis(depth)
        *index, group = unravel(row, outer)

        def at(place: Size) -> Shape:
            return (*index[:axis], place, *index[axis:])

        store, source = y[at(group * length + word)], Row(x[at(group * depth + k)], k)
        own = factors(at(0), group) if factors else None
        rounding = RoundedRows(store, accumulator("int32"), row, word, source, own)
        current().add(rounding, RowByRow(self, depth))
        return y

    def row_memory(
        self, code: CodeWriter, floats: Pointer, depth: Size, count: Size
    ) -> tuple[Pointer, Size]:
        pitch = self.chunks(depth) * self.row_chunk_bytes
        return code.scratch("uint8", count * pitch), pitch

    def float_memory(
        self, code: CodeWriter, rows: Pointer, pitch: Size, depth: Size, count: Size
    ) -> tuple[Pointer, Size]:
        pitch = round_up(depth, code.lanes)
        return code.scratch("float32", count * pitch), pitch

    def round_row(
        self, code: CodeWriter, source: Size, depth: Size, place: Size, factors: Row | None = None
    ) -> None:
        """It writes whole chunks."""
        assert isinstance(depth, int)
        more = [address_of(factors.element)] if factors else []
        code.call(_RoundRow(self, depth, has_factors=bool(more)), source, place, *more)

    def emit_rounding(
        self, code: CodeWriter, row: Pointer, depth: int, place: Size, factors: Pointer | None
    ) -> None:
        """Writes the routine behind `round_row`."""
        raise NotImplementedError

    def in_chunks(self, matrices: Tensor, taps: Size) -> Tensor:
        """[..., tap and depth, column] as [..., chunk, element, column], padded in each tap."""
        *batch, whole, columns = matrices.shape
        chunks = self.chunks(whole // taps)
        by_tap = reshape(matrices, (*batch, taps, whole // taps, columns))
        padded = pad_end(by_tap, (*batch, taps, chunks * self.chunk_depth, columns))
        return reshape(padded, (*batch, taps * chunks, self.chunk_depth, columns))


@dataclass(frozen=True)
class _RoundRow:
    format: RoundingFormat
    depth: int
    has_factors: bool

    def emit(self, code: CodeWriter, source: Size, place: Size, factors: Size = 0) -> None:
        own = Pointer(factors, "float32") if self.has_factors else None
        self.format.emit_rounding(code, Pointer(source, "float32"), self.depth, place, own)


@dataclass(frozen=True)
class RoundedRows(Computation):
    row: Axis
    word: Axis
    source: Row
    factors: Row | None

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.word


@dataclass(frozen=True)
class RowByRow(Schedule[RoundedRows]):
    strategy = "rounding"
    format: RoundingFormat
    depth: int

    def work(self, rows: RoundedRows) -> Size:
        return rows.row.extent * self.depth * _COST_OF_AN_ELEMENT

    def emit(self, code: CodeWriter, rows: RoundedRows) -> None:
        shared = code.shared([], rows.row.extent, split_runs=True)
        with shared as (_, start, count), code.loop(count, start) as row:
            at = {rows.row: row, rows.word: 0, rows.source.axis: 0}
            source, store, factors = substitute((rows.source.element, rows.store, rows.factors), at)
            self.format.round_row(code, address_of(source), self.depth, address_of(store), factors)
