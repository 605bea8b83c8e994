"""Products of matrices, and the choice of each one's strategy and format."""

import dataclasses
from collections.abc import Iterator
from functools import partial

from tvm_ep.compiler.backend import Knobs, Offer, describe
from tvm_ep.compiler.cpu.formats import precision
from tvm_ep.compiler.cpu.formats.format import Format
from tvm_ep.compiler.cpu.formats.level_blocks import LevelBlocks
from tvm_ep.compiler.cpu.formats.widened_bytes import for_bytes
from tvm_ep.compiler.cpu.matmul import streamed_gemm
from tvm_ep.compiler.cpu.matmul.gemm import Gemm, SkippingGemm, add_packed
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import TRUE, lift, reduce
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import Product, as_product
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import (
    Shape,
    Size,
    bounds,
    typical,
)
from tvm_ep.compiler.ir.tensors import (
    at_load,
    broadcast_reader,
    compute,
    copy,
    in_row_major,
    move_axis,
)

_FEW_ROWS = (1, 2)
_FEW_COLUMNS = 3
_MOST_FOR_LOOPS = 16  # rows or columns, up to which the tuner may try plain loops
_DEPTH_OF_A_DOT = 32  # below it, adding up a vector's lanes costs more than the idle ones


def multiply(a: Tensor, b: Tensor, shape: Shape, needed_rows: Tensor | None = None) -> Tensor:
    """The product of two stacks of matrices that broadcast. Bytes, in fours, give int32."""
    a = at_load(a)
    product = as_product(a, b, Tensor(shape, DTYPES[a.dtype].accumulator))
    if needed_rows:
        is_needed = lift(product.result_index[-2]) < needed_rows[()]
        product = dataclasses.replace(product, is_stored=is_needed)
    knobs = Knobs.of(workload_of(product, a.dtype))
    return knobs.choose([*_by_loops(a, b, product), *_by_tiles(product, knobs)]) or product.result


def add_product(product: Product, knobs: Knobs, is_mostly_padding: bool = False) -> Tensor:
    """Adds a convolution's product to the graph, in the way that suits it. Returns its result."""

    def add_skipping() -> None:
        add_packed(product, _format(product, knobs), knobs, skips_taps=True)

    can_skip = product.inside_input is not TRUE and product.left.element.is_float
    skipping = Offer(SkippingGemm.strategy, add_skipping, is_mostly_padding) if can_skip else None
    knobs.choose([skipping, *_by_tiles(product, knobs)])
    return product.result


def multiply_blocked(a: Tensor, weights: Quantised, shape: Shape) -> Tensor:
    format = LevelBlocks.of(current_target(), weights)
    a = format.readable(a)
    product = as_product(a, Tensor((a.shape[-1], shape[-1]), a.dtype), Tensor(shape, a.dtype))
    product = dataclasses.replace(product, right=Row(at_load(weights.levels)[0, 0]))
    add_packed(product, format, Knobs.of(workload_of(product, format.stored)), weights)
    return product.result


def workload_of(product: Product, dtype: str) -> str:
    extents = {"batch": product.batch, "m": product.row, "n": product.column, "k": product.depth}
    return describe("gemm", dtype, **extents, taps=product.tap)


def _by_tiles(product: Product, knobs: Knobs) -> list[Offer[None] | None]:
    packed = Offer(Gemm.strategy, lambda: add_packed(product, _format(product, knobs), knobs))
    return [streamed_gemm.offer(product, knobs), packed]


def _format(product: Product, knobs: Knobs) -> Format:
    target, matrices, rows = current_target(), product.right.tensor, product.left.tensor
    if matrices.dtype == "int8":
        return for_bytes(target, rows.dtype)
    # A row that several taps read is rounded once, but so is one that a stride passes over.
    columns = typical(product.flops) // 2 // max(typical(rows.size), 1)
    has_taps = product.tap.extent != 1
    columns = max(columns, 1) if has_taps else min(columns, typical(product.column.extent))
    found = precision.candidates(target, matrices, product.depth.extent)
    return precision.choose(target, found, product.depth.extent, columns, knobs)


def _by_loops(a: Tensor, b: Tensor, product: Product) -> Iterator[Offer[Tensor]]:
    """For so few columns that a tile's lanes would idle, or too few rows to pay for packing."""
    rows, columns, depth = (x.extent for x in (product.row, product.column, product.depth))
    operands = a, b, product.result.shape, depth
    if a.dtype == b.dtype == "float32" and (most := bounds(columns)[1]) <= _MOST_FOR_LOOPS:
        is_thin = most <= _FEW_COLUMNS and bounds(depth)[1] >= most * _DEPTH_OF_A_DOT
        yield Offer("dot products", partial(_by_dot_products, *operands), is_thin)
    if not b.recipe and b.dtype != "int8" and (depth == 1 or bounds(rows)[1] <= _MOST_FOR_LOOPS):
        yield Offer(
            "scaled rows", partial(_by_scaled_rows, *operands), rows in _FEW_ROWS or depth == 1
        )


def _by_scaled_rows(a: Tensor, b: Tensor, shape: Shape, depth: Size) -> Tensor:
    left, right = (broadcast_reader(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))
    return compute(
        shape,
        lambda *i: reduce(
            "add", [depth], lambda k: left((*i[:-1], k)) * right((*i[:-2], k, i[-1]))
        ),
    )


def _by_dot_products(a: Tensor, b: Tensor, shape: Shape, depth: Size) -> Tensor:
    columns = in_row_major(move_axis(b, -1, -2))
    left, right = (broadcast_reader(x, (*shape[:-2], *x.shape[-2:])) for x in (a, columns))
    result = compute(
        shape,
        lambda *i: reduce(
            "add", [depth], lambda k: left((*i[:-1], k)) * right((*i[:-2], i[-1], k))
        ),
    )
    if a.source("transpose") and a.rank == 2:  # its vectors run down the columns
        result.order = (*range(result.rank - 2), result.rank - 1, result.rank - 2)
        return copy(result)
    return result
