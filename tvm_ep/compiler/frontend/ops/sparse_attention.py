"""ORT's SparseAttention, as in Phi-3 small: GroupQueryAttention with a mask over blocks of keys."""

from typing import Any

import numpy as np

from tvm_ep.compiler.frontend.ops.group_query_attention import group_query_attention
from tvm_ep.compiler.frontend.ops.operands import as_sizes, expect
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import TRUE, Expr, as_index, clamp, const, where
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.loops import Update
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum
from tvm_ep.compiler.ir.tensors import axes_in, check, compute, new_index, pointwise

_LOWEST = float(np.finfo("float32").min)


@lowers("com.microsoft.SparseAttention", dtypes=("float32", "float16"), widens=False)
def sparse_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_keys: Tensor,
    past_values: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    total: Tensor,
    lengths: Tensor,
    *angles: Tensor | None,
    sparse_block_size: int,
    **attributes: Any,
) -> list[Tensor]:
    """`row_starts` and `columns` list the open blocks of each layout. Heads take those in turn."""
    expect(row_starts.rank == columns.rank == 2, "the indices of the blocks are not matrices")
    expect(past_keys.rank == 4 and sparse_block_size > 0, "the past or the block is misshapen")
    layouts = sizes().same(row_starts.shape[0], columns.shape[0], "the numbers of layouts")
    sizes().require(minimum(layouts, columns.shape[1]), 1, "the layouts are empty")
    sizes().same(total.size, 1, "the size of total_sequence_length and 1")
    (longest,) = as_sizes(total, "total_sequence_length")
    blocks = ceildiv(longest, sparse_block_size)
    sizes().require(past_keys.shape[2], longest, "the cache is shorter than the sequence")
    sizes().require(row_starts.shape[1] - 1, blocks, "the layouts are shorter than the sequence")
    check(
        lengths, lambda n: n.astype("int64") > longest, "a sequence's length of {value} is too long"
    )
    key = row_starts, columns, blocks
    is_open = current().once(key, lambda: _open_blocks(row_starts, columns, blocks))

    def masked(score: Expr, head: Size, query: Size, key: Size) -> Expr:
        row, column = (
            minimum(position // sparse_block_size, blocks - 1) for position in (query, key)
        )
        return where(is_open[head % layouts, row, column], score, _LOWEST)

    last = pointwise(lambda length: length - 1, lengths)
    operands: tuple[Any, ...] = q, k, v, past_keys, past_values, last, total, *angles
    return group_query_attention(*operands, masked=masked, **attributes)


def _open_blocks(row_starts: Tensor, columns: Tensor, blocks: Size) -> Tensor:
    """Whether a block of queries sees a block of keys, as [layout, query's block, key's block]."""
    layouts, entries = columns.shape
    is_open = compute((layouts, blocks, blocks + 1), lambda *_: const(False, "bool"))
    is_open.content = None  # it changes below
    index = layout, row, number = new_index((layouts, blocks, blocks))
    entry = row_starts[layout, row].astype("int64") + number
    column = columns[layout, as_index(clamp(entry, 0, entries - 1))].astype("int64")
    is_listed = (entry < row_starts[layout, row + 1].astype("int64")) & (column >= 0)
    place = where(is_listed, clamp(column, 0, blocks), blocks)  # nothing reads the last column
    current().add(Update(is_open[layout, row, as_index(place)], TRUE, axes_in(index)))
    return is_open
