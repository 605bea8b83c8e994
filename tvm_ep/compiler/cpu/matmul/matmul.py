"""Products of matrices, and the choice of every `Gemm`'s format."""

import dataclasses

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.formats import precision
from tvm_ep.compiler.cpu.formats.format import Format
from tvm_ep.compiler.cpu.formats.level_blocks import LevelBlocks
from tvm_ep.compiler.cpu.formats.widened_bytes import for_bytes
from tvm_ep.compiler.cpu.matmul.gemm import Gemm
from tvm_ep.compiler.cpu.target import Target, resolve_target
from tvm_ep.compiler.ir.assumptions import simpler
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import accumulator, reduce
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Shape,
    Size,
    bounds,
    product,
    typical,
    unravel,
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
_DEPTH_OF_A_DOT = 32  # below it, adding up a vector's lanes costs more than the idle ones


def current_target() -> Target:
    return resolve_target(current().settings.target)


def multiply(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """Of two stacks of matrices that broadcast. Bytes, in fours, give int32."""
    a = at_load(a)
    gemm = _as_gemm(a, b, shape)
    if a.dtype == b.dtype == "float32" and _is_thin(gemm):
        return _by_dot_products(a, b, shape, gemm.depth.extent)
    is_short = gemm.row.extent in _FEW_ROWS or gemm.depth.extent == 1
    if b.recipe or b.dtype == "int8" or not is_short:
        return add_product(gemm)
    left, right = (broadcast_reader(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))
    return compute(  # packing b would take longer than the product
        shape,
        lambda *i: reduce(
            "add", [gemm.depth.extent], lambda k: left((*i[:-1], k)) * right((*i[:-2], k, i[-1]))
        ),
    )


def _is_thin(gemm: Gemm) -> bool:
    """Whether so few columns would leave most of a tile's lanes idle."""
    columns = bounds(gemm.column.extent)[1]
    return columns <= _FEW_COLUMNS and bounds(gemm.depth.extent)[1] >= columns * _DEPTH_OF_A_DOT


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


def _as_gemm(a: Tensor, b: Tensor, shape: Shape) -> Gemm:
    stack, inner = shape[:-2], simpler(a.shape[-1], b.shape[-2])
    left, right = (broadcast_reader(x, (*stack, *x.shape[-2:])) for x in (a, b))
    # Trailing axes of the stack over which b does not change are just more rows.
    own = len(stack)
    while own and (own <= len(stack) + 2 - b.rank or b.shape[own - len(stack) - 3] == 1):
        own -= 1
    tall = (*stack[own:], a.shape[-2])
    batch, row, column, depth = map(Axis, (product(stack[:own]), product(tall), b.shape[-1], inner))
    index = (*unravel(batch, stack[:own]), *unravel(row, tall))
    result = Tensor(shape, DTYPES[a.dtype].accumulator)
    operands = Row(left((*index, depth)), depth), Row(right((*index[:-1], depth, column)))
    axes = batch, row, column, Axis(1), depth
    return Gemm(result[(*index, column)], accumulator(result.dtype), *axes, *operands)


def multiply_blocked(a: Tensor, weights: Quantised, shape: Shape) -> Tensor:
    format = LevelBlocks.of(current_target(), weights)
    a = format.readable(a)
    gemm = _as_gemm(a, Tensor((a.shape[-1], shape[-1]), a.dtype), shape)
    right, label = Row(at_load(weights.levels)[0, 0]), _workload(gemm, format.stored)
    return _add_with(dataclasses.replace(gemm, right=right, levels=weights, label=label), format)


def add_product(gemm: Gemm) -> Tensor:
    """Adds it to the graph, in the format that suits it. Returns its result."""
    target, matrices, rows = current_target(), gemm.right.tensor, gemm.left.tensor
    gemm = dataclasses.replace(gemm, label=gemm.label or _workload(gemm, rows.dtype))
    if matrices.dtype == "int8":
        return _add_with(gemm, for_bytes(target, rows.dtype))
    # A row that several taps read is rounded once, but so is one that a stride passes over.
    products = typical(gemm.flops) // 2
    columns = products // max(typical(rows.size), 1)
    found = precision.candidates(target, matrices, gemm.depth.extent)
    knobs = Knobs(gemm.label)
    columns = max(columns, 1) if gemm.tap.extent != 1 else min(columns, typical(gemm.column.extent))
    return _add_with(gemm, precision.choose(target, found, gemm.depth.extent, columns, knobs))


def _workload(gemm: Gemm, dtype: str) -> str:
    extents = {"batch": gemm.batch, "m": gemm.row, "n": gemm.column, "k": gemm.depth}
    return describe("gemm", dtype, **extents, taps=gemm.tap)


def _add_with(gemm: Gemm, format: Format) -> Tensor:
    current().add(dataclasses.replace(format.prepare(gemm), format=format))
    return gemm.result
