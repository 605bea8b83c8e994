"""Products of matrices, and the choice of every `Gemm`'s arithmetic."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tvm_ep.compiler.backend import Knobs, describe
from tvm_ep.compiler.cpu.formats import dots, precision
from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.formats.balancing import balanced
from tvm_ep.compiler.cpu.formats.packing import blocks_as_lines
from tvm_ep.compiler.cpu.formats.rounding import rounded
from tvm_ep.compiler.cpu.matmul.gemm import Gemm
from tvm_ep.compiler.cpu.target import Target, resolve_target
from tvm_ep.compiler.ir.assumptions import simpler
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.dtypes import DTYPES, unsigned
from tvm_ep.compiler.ir.expr import FALSE, accumulator, reduce
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.quantised import Quantised, known_value
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Shape,
    Size,
    axes_of,
    bounds,
    product,
    round_up,
    typical,
    unravel,
)
from tvm_ep.compiler.ir.tensors import (
    at_load,
    broadcast_reader,
    compute,
    constant,
    copy,
    in_row_major,
    made_at_load,
    move_axis,
    pad_end,
    replaced,
)

_FEW_ROWS = (1, 2)
_FEW_COLUMNS = 3
_DEPTH_OF_A_DOT = 32  # below it, adding up a vector's lanes costs more than the idle ones
_SMALL_WEIGHTS = range(-64, 65)  # two products of which fit 16 bits
_EVEN_BLOCKS = (256, 192, 128, 96, 64, 48, 32, 16)  # for a scale that the whole depth shares


def current_target() -> Target:
    return resolve_target(current().settings.target)


def multiply(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """Of two stacks of matrices that broadcast. Bytes, in fours, give int32."""
    a = at_load(a)
    gemm = _as_gemm(a, b, shape)
    if a.dtype == b.dtype == "float32" and _is_narrow(gemm):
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


def _is_narrow(gemm: Gemm) -> bool:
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
    depth, stored = weights.levels.static_shape[0], unsigned(weights.bits)
    block = weights.block or next((size for size in _EVEN_BLOCKS if depth % size == 0), 64)
    block = min([block, *(size for size in _EVEN_BLOCKS if size >= depth)])  # the rest is padding
    zero = known_value(weights.zero)
    common = int(zero) if zero is not None and zero in stored.values else None
    if weights.rounds_rows:
        dot = dots.for_integers(current_target(), range(-127, 128), stored.values, block)
        arithmetic = Arithmetic(dot, stored.name, block, common, row_values="int8")
    else:
        dot = dots.multiply_add("float32")
        arithmetic = Arithmetic(dot, stored.name, block, common, has_levels=bool(weights.table))
        a = pad_end(a, (*a.shape[:-1], round_up(depth, block)))
    gemm = _as_gemm(a, Tensor((a.shape[-1], shape[-1]), a.dtype), shape)
    levels = Row(constant(np.array(weights.table, "float32"))[0]) if weights.table else None
    lines, label = blocks_as_lines(weights, arithmetic), _workload(gemm, stored.name)
    gemm = dataclasses.replace(gemm, right=Row(lines[0, 0]), levels=levels, label=label)
    return _add_with(gemm, arithmetic)


def add_product(gemm: Gemm) -> Tensor:
    """Adds it to the graph, in the arithmetic that suits it. Returns its result."""
    target, matrices, rows = current_target(), gemm.right.element.args[0], gemm.left.element
    gemm = dataclasses.replace(gemm, label=gemm.label or _workload(gemm, rows.dtype))
    if matrices.dtype == "int8":
        return _add_with_bytes(gemm, target)
    # A row that several taps read is rounded once, but so is one that a stride passes over.
    products = typical(gemm.flops) // 2
    columns = products // max(typical(rows.args[0].size), 1)
    found = precision.candidates(target, matrices, gemm.depth.extent)
    knobs = Knobs(gemm.label)
    columns = max(columns, 1) if gemm.tap.extent != 1 else min(columns, typical(gemm.column.extent))
    return _add_with(gemm, precision.choose(target, found, gemm.depth.extent, columns, knobs))


def _workload(gemm: Gemm, dtype: str) -> str:
    extents = {"batch": gemm.batch, "m": gemm.row, "n": gemm.column, "k": gemm.depth}
    return describe("gemm", dtype, **extents, taps=gemm.tap)


def _add_with_bytes(gemm: Gemm, target: Target) -> Tensor:
    matrices, rows = gemm.right.element.args[0], DTYPES[gemm.left.element.dtype].values
    exact, quick = (
        dots.for_integers(target, rows, weights)
        for weights in (DTYPES["int8"].values, _SMALL_WEIGHTS)
    )
    if quick.cost_on(target) < exact.cost_on(target):
        is_small = FALSE
        if matrices.recipe:
            is_small = made_at_load("magnitude", (), "int32", matrices)[()] <= _SMALL_WEIGHTS[-1]
        gemm = dataclasses.replace(
            gemm, shortcut=Arithmetic(quick, "int8"), has_small_weights=is_small
        )
    return _add_with(gemm, Arithmetic(exact, "int8"))


def _balanced(gemm: Gemm, groups: Size) -> tuple[Gemm, Callable[[Shape, Size], Row]]:
    """The product by balanced weights, and the factors for a row, by its index and its group."""
    (matrices, *place), (_, *index) = gemm.right.element.args, gemm.left.element.args
    stack = matrices.shape[:-2] if groups == 1 else (groups,)
    axes = [index.index(i) if i in index else None for i in place[:-2]] if groups == 1 else []
    shared = [number for number, axis in enumerate(axes) if axis is None]
    weights, factors = balanced(matrices, stack, gemm.depth.extent, shared)

    def of_row(at: Shape, group: Size) -> Row:
        own = [0 if axis is None else at[axis] for axis in axes] if groups == 1 else [group]
        return Row(factors[(*own, 0)])

    return dataclasses.replace(gemm, right=Row(weights[place])), of_row


def _add_with(gemm: Gemm, arithmetic: Arithmetic) -> Tensor:
    left, depth = gemm.left, gemm.depth
    if arithmetic.row_values and isinstance(length := depth.extent, int):
        x, *index = left.element.args
        axis = next((n for n, i in enumerate(index) if depth in axes_of(i)), x.rank - 1)
        groups = x.shape[axis] // length if index[axis] not in (depth, 0) else 1
        factors = None
        if arithmetic.row_values == "int16":
            gemm, factors = _balanced(gemm, groups)
        rows = rounded(x, axis, groups, length, arithmetic, factors)
        word = Axis(rows.shape[axis] // groups)
        group = (index[axis] - depth) // length if groups != 1 else 0
        left = Row(rows[replaced(index, axis, group * word.extent + word)], word)
    current().add(dataclasses.replace(gemm, left=left, arithmetic=arithmetic))
    result: Tensor = gemm.store.args[0]
    return result
