"""Rotary position embeddings, as ONNX and as ORT spell them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tvm_ep.compiler.frontend.ops.heads import join_heads, split_heads
from tvm_ep.compiler.frontend.ops.indexing import checked
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, scalar, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import Expr, below, guarded, lift, where
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size
from tvm_ep.compiler.ir.tensors import check, compute, constant, reshape
from tvm_ep.runtime.program.recipe import Array

RowOfAngles = Callable[[Size, Size], Shape]
"""From a sequence and a position in it, to the index of a row in the tables of cos and sin."""


def rotate(x: Tensor, cos: Tensor, sin: Tensor, row_of: RowOfAngles, interleaved: int) -> Tensor:
    """Turns the features of [batch, head, position, feature]. Tables have a column a pair."""
    expect_shape(sin, cos.shape, "the cache of sines")
    half = cos.shape[-1]
    sizes().require(x.shape[3], 2 * half, "the caches of angles are wider than half a head")

    def element(sequence: Size, head: Size, position: Size, i: Size) -> Expr:
        def feature(j: Size) -> Expr:
            return x[sequence, head, position, j]

        def turned(pair: Size, partner: Size, sign: Expr | int) -> Expr:
            cosine, sine = (t[(*row_of(sequence, position), pair)] for t in (cos, sin))
            own, other = feature(i), feature(partner)
            return own * cosine.astype(x.dtype) + other * sine.astype(x.dtype) * sign

        if interleaved:
            value = turned(i // 2, i + 1 - 2 * (i % 2), lift(2 * (i % 2) - 1, x.dtype))
        else:
            value = guarded(below(i, half), turned(i, i + half, -1), turned(i - half, i - half, 1))
        return guarded(below(i, 2 * half), value, feature(i))

    return compute(x.shape, element)


def looked_up(positions: Tensor, table: Tensor) -> RowOfAngles:
    expect(table.rank == 2, "a cache of angles is not a matrix")
    check(positions, lambda position: position < 0, "position {value} is negative")
    lookup = checked(positions, table.shape[0])
    return lambda sequence, position: (lookup((sequence, position)),)


@lowers("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    by_head = split_heads(x, num_heads)
    batch, _, length, width = by_head.shape
    half = (rotary_embedding_dim or width) // 2
    row_of = looked_up(positions, cos) if positions else lambda *index: index
    outer = positions.shape if positions else cos.shape[:-1]
    expect(len(outer) == 2, "the angles are not by sequence and position")
    for actual, expected in zip((*outer, cos.shape[-1]), (batch, length, half), strict=True):
        sizes().same(actual, expected, "the actual and the expected size of a cache of angles")
    y = rotate(by_head, cos, sin, row_of, interleaved)
    return y if x.rank == 4 else join_heads(y)


@lowers("com.microsoft.RotaryEmbedding")
def ort_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,  # ORT ignores it
) -> Tensor:
    supported_if(not is_packed_batching, "packed batching is not supported")
    expect(x.rank in (3, 4) and cos.rank == 2, "the input or a cache has the wrong rank")
    if not sizes().usually_at_least(x.shape[-1], 1):
        return x
    by_head = split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    batch, _, length, width = by_head.shape
    if rotary_embedding_dim:
        cos, sin = (_rows_of_pairs(table, rotary_embedding_dim // 2, width) for table in (cos, sin))
    if positions.rank < 2:
        first = scalar(positions)
        positions = compute((batch, length), lambda _, position: first + position)
    y = rotary_embedding(
        by_head,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        rotary_embedding_dim=rotary_embedding_dim,
    )
    return y if x.rank == 4 else join_heads(y)


def _rows_of_pairs(table: Tensor, pairs: int, head_size: Size) -> Tensor:
    """A table of angles as ORT reads it: in rows of `pairs`, even if it is half a head wide."""
    rows, width = table.shape
    if width == pairs:
        return table
    misfit = (width - pairs) * (width - head_size // 2)
    sizes().same(misfit, 0, "the width of a cache of angles and half of what turns, or of a head,")
    sizes().require(width, pairs, "rotary_embedding_dim is larger than a head")
    flat = reshape(table, (table.size,))
    return compute((rows, pairs), lambda row, pair: flat[row * pairs + pair])


@lowers("com.microsoft.MRotaryEmbedding", dtypes=("float32", "float16"))
def multimodal_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has three positions, and each pair of features takes its angle from one of them."""
    supported_if(not is_packed_batching, "packed batching is not supported")
    expect(x.rank in (3, 4) and cos.rank == 2, "the input or a cache has the wrong rank")
    expect(len(mrope_section) == 3 and min(mrope_section) >= 0, "mrope_section is not 3 counts")
    expect(mrope_layout in (0, 1), "mrope_layout is neither 0 nor 1")
    pairs = sum(mrope_section)
    by_head = split_heads(x, num_heads or x.shape[2] // (2 * pairs))
    batch, _, length, width = by_head.shape
    sizes().same(
        rotary_embedding_dim or width, 2 * pairs, "what turns and twice mrope_section's sum"
    )
    expect_shape(positions, (3, batch, length), "position_ids")
    expect_shape(sin, cos.shape, "the cache of sines")
    sections = constant(_sections_of_pairs(mrope_section, mrope_layout))

    def angles() -> list[Tensor]:
        check(positions, lambda position: position < 0, "position {value} is negative")
        lookup = checked(positions, cos.shape[0])

        def element(table: Tensor, sequence: Size, position: Size, pair: Size) -> Expr:
            first, second, third = (table[lookup((n, sequence, position)), pair] for n in range(3))
            return (
                where(sections[pair] < 1, first, where(sections[pair] < 2, second, third)) * scale
            )

        tables = (_rows_of_pairs(table, pairs, width) for table in (cos, sin))
        return [compute((batch, length, pairs), partial(element, table)) for table in tables]

    # The queries and the keys of every layer turn by the same angles.
    key = positions, cos, sin, tuple(mrope_section), mrope_layout, scale, width
    cosines, sines = current().once(key, angles)
    y = rotate(by_head, cosines, sines, lambda *index: index, interleaved)
    return y if x.rank == 4 else join_heads(y)


def _sections_of_pairs(counts: Sequence[int], is_interleaved: int) -> Array:
    """Which of a token's three positions each pair of features turns by."""
    if not is_interleaved:
        return np.repeat(np.arange(3, dtype="int32"), counts)
    pairs = np.arange(sum(counts), dtype="int32")
    return np.where(pairs < 3 * np.take(counts, pairs % 3), pairs % 3, 0)
