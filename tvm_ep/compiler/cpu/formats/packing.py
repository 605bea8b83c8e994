"""Weights as the lines that an `Arithmetic` reads. All of it is done once, at load."""

from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.formats.rounding import longest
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
    """Of [..., depth, column] matrices of unsigned codes."""
    *batch, depth, columns = weights.levels.shape
    steps = arithmetic.steps(depth)
    blocks = (*batch, columns, steps)
    codes = pad_end(move_axis(weights.levels, -2, -1), (*batch, columns, steps * arithmetic.block))
    shape = (*blocks, arithmetic.step_lines - arithmetic.header_lines)
    if packed := codes.source("unpack"):
        words = made_at_load("bits", shape, "int32", packed)
    else:
        words = made_at_load("pack", shape, "int32", codes, argument=[weights.bits])

    def header(values: Tensor) -> Tensor:
        by_column = move_axis(cast(values, "float32"), -2, -1)
        spread = made_at_load("broadcast", blocks, "float32", by_column)
        return made_at_load("bits", (*blocks, 1), "int32", spread)

    headers = map(header, (weights.scale, weights.zero)[: arithmetic.header_lines])
    joined = made_at_load("join", (*blocks, arithmetic.step_lines), "int32", *headers, words)
    return move_axis(reshape(joined, (*batch, columns, steps * arithmetic.step_lines)), -2, -1)
