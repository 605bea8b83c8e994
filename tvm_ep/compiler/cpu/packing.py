"""Weights as the lines that an `Arithmetic` reads. All of it is done once, at load."""

from tvm_ep.compiler.cpu.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.rounding import longest
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import cast, made_at_load, move_axis, pad_end, reshape


def as_lines(matrices: Tensor, arithmetic: Arithmetic, taps: Size = 1) -> Tensor:
    """[..., tap and depth, column], for `Tile.pack`. Each tap is padded to whole steps."""
    if arithmetic.is_packed and matrices.dtype == "int32":
        return matrices  # as `blocks_as_lines` has made them
    if not arithmetic.row_values:
        return cast(matrices, arithmetic.stored)
    *batch, whole, columns = matrices.shape
    steps = arithmetic.steps(whole // taps)
    by_tap = reshape(matrices, (*batch, taps, whole // taps, columns))
    padded = pad_end(by_tap, (*batch, taps, steps * arithmetic.step_depth, columns))
    blocks = reshape(padded, (*batch, taps * steps, arithmetic.step_depth, columns))
    shape = (*batch, taps * steps, arithmetic.step_lines, columns)
    if arithmetic.block:
        lines = made_at_load(
            "int16 blocks", shape, "int32", blocks, argument=[longest(arithmetic.block)]
        )
    else:
        lines = made_at_load("bfloat16 pairs", shape, "int32", blocks)
    return reshape(lines, (*batch, taps * steps * arithmetic.step_lines, columns))


def blocks_as_lines(weights: Quantised, arithmetic: Arithmetic) -> Tensor:
    """Of a [depth, column] matrix of unsigned codes."""
    depth, columns = weights.codes.shape
    steps, per_step = arithmetic.steps(depth), arithmetic.step_lines - arithmetic.header_lines
    codes = pad_end(move_axis(weights.codes, 0, 1), (columns, steps * arithmetic.block))
    shape = columns, steps, per_step
    if packed := codes.source("unpack"):
        words = made_at_load("bits", shape, "int32", packed)
    else:
        words = made_at_load("pack", shape, "int32", codes, argument=[weights.bits])
    headers = []
    for each in (weights.scale, weights.zero)[: arithmetic.header_lines]:
        by_column = move_axis(cast(each, "float32"), 0, 1)
        headers.append(
            made_at_load("bits", (columns, steps, 1), "int32", _spread(by_column, columns, steps))
        )
    joined = made_at_load("join", (columns, steps, arithmetic.step_lines), "int32", *headers, words)
    return move_axis(reshape(joined, (columns, steps * arithmetic.step_lines)), 0, 1)


def _spread(values: Tensor, columns: Size, steps: Size) -> Tensor:
    return made_at_load("broadcast", (columns, steps), values.dtype, values)
