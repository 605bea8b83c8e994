"""ORT's operators on weights of 2, 4 or 8 bits, which have a scale for each block."""

from tvm_ep.compiler.frontend.ops.linear import mat_mul
from tvm_ep.compiler.frontend.ops.operands import axis_of, expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.quantised import LONGEST_ROUNDED_BLOCK, level_in, with_zero_points
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.signature import SUB_BYTE
from tvm_ep.compiler.ir.expr import Expr, as_index, below, clamp, const, guarded, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.quantised import Quantised, by_element, dequantise
from tvm_ep.compiler.ir.sizes import Size, ceildiv
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    as_float16,
    cast,
    compute,
    crop,
    derived,
    filled,
    move_axis,
    precomputed,
    replaced,
    reshape,
)

_FP4 = (0.0, 5.208333333e-03, 2 / 3, 1.0, 1 / 3, 0.5, 1 / 6, 0.25)
_TABLES = (
    (*_FP4, *(-level for level in _FP4)),
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
)
"""What bitsandbytes' levels stand for, in FP4 and in NF4."""


def unpacked(packed: Tensor, bits: int, count: Size) -> Tensor:
    """The first `count` levels along the last axis, where the earlier is in a byte's lower bits."""
    per_byte = 8 // bits
    levels = compute(
        (*packed.shape[:-1], packed.shape[-1] * per_byte),
        lambda *i: level_in(packed[(*i[:-1], i[-1] // per_byte)], i[-1] % per_byte, bits),
    )
    return crop(derived(levels, "unpack", packed, argument=[bits]), levels.rank - 1, 0, count)


def _as_matrix(x: Tensor, rows: Size, columns: Size, what: str) -> Tensor:
    sizes().same(x.size, rows * columns, f"the actual and the expected size of {what}")
    return reshape(x, (rows, columns))


def _product(a: Tensor, levels: Tensor, scale: Tensor, zero: Tensor, **more: object) -> Tensor:
    """Multiplies `a` by quantised weights, given with a row for each column of the result."""
    levels, scale, zero = (move_axis(x, 0, -1) if x.rank else x for x in (levels, scale, zero))
    return mat_mul(a, dequantise(Quantised.of(levels, scale, zero, **more)))


@lowers("com.microsoft.MatMulNBits", dtypes=("float32", "float16"))
def mat_mul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    supported_if(not g_idx and not weight_prepacked, "its weights are in another order")
    supported_if(bits in (2, 4, 8), f"weights of {bits} bits are not supported")
    if bias:
        expect_shape(bias, (N,), "the bias")
    if not all(
        sizes().usually_at_least(size, 1) for size in b.shape
    ):  # an adapter that is left out
        zeros = compute((*a.shape[:-1], N), lambda *_: const(0, a.dtype))
        return arithmetic("add", zeros, bias) if bias else zeros
    expect(
        block_size >= 16 and block_size.bit_count() == 1, "block_size is no power of two from 16"
    )
    blocks = ceildiv(K, block_size)
    levels = unpacked(_as_matrix(b, N, blocks * block_size * bits // 8, "B"), bits, K)
    if zeros is None:
        zero = filled(1 << bits - 1, "uint8")
    elif zeros.dtype == "uint8":
        zero = unpacked(
            _as_matrix(zeros, N, ceildiv(blocks * bits, 8), "zero_points"), bits, blocks
        )
    else:
        zero = _as_matrix(zeros, N, blocks, "zero_points")
    rounds_rows = (
        accuracy_level == 4 and zero.dtype == "uint8" and block_size <= LONGEST_ROUNDED_BLOCK
    )
    scale = _as_matrix(scales, N, blocks, "scales")
    y = _product(
        a, levels, scale, zero, block=block_size, narrow_bits=bits, rounds_rows=rounds_rows
    )
    return arithmetic("add", y, bias) if bias else y


@lowers("com.microsoft.MatMulBnb4", dtypes=("float32", "float16"))
def mat_mul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """A product by weights whose blocks run through the whole matrix, upper bits first."""
    supported_if(transB and not training_mode, "only the forward product is supported")
    expect(quant_type in (0, 1) and block_size >= 16, "quant_type or block_size is out of range")
    supported_if(
        K % 2 == 0 and b.recipe and absmax.recipe, "its rows are not whole bytes of a weight"
    )
    swapped = precomputed(lambda byte: byte * 16 + byte / 16, _as_matrix(b, N, K // 2, "B"))
    block = block_size if K % block_size == 0 else K & -K
    flat = _as_matrix(absmax, 1, ceildiv(N * K, block_size), "absmax")
    scale = by_element(flat, (1, N * K // block), 1, block_size // block)
    parts = unpacked(swapped, 4, K), reshape(scale, (N, K // block)), filled(0, "uint8")
    return _product(a, *parts, block=block, narrow_bits=4, table=_TABLES[quant_type])


@lowers("com.microsoft.GatherBlockQuantized", dtypes=("uint8", *SUB_BYTE), widens=False)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    """Gathers from a table that is quantised in blocks. An index out of range gives zeros."""
    axis, blocked = (axis_of(each, data.rank) for each in (gather_axis, quantize_axis))
    expect(block_size > 0 and bits in (2, 4, 8), "block_size or bits is out of range")
    if data.dtype == "uint8":
        supported_if(
            axis == 0 and blocked == data.rank - 1, "its bytes are blocked along another axis"
        )
        levels = unpacked(data, bits, data.shape[-1] * 8 // bits)
        if zeros:
            whole = ceildiv(scales.shape[-1] * bits, 8)
            expect_shape(zeros, (*scales.shape[:-1], whole), "zero_points")
        zero = unpacked(zeros, bits, scales.shape[-1]) if zeros else filled(1 << bits - 1, "uint8")
    else:
        if zeros:
            expect_shape(zeros, scales.shape, "zero_points")
        levels, zero, _ = with_zero_points(data, zeros)
    blocks = ceildiv(levels.shape[blocked], block_size)
    expect_shape(scales, replaced(levels.shape, blocked, blocks), "scales")
    size, end = levels.shape[axis], axis + indices.rank

    def element(*index: Size) -> Expr:
        given = indices[index[axis:end]].astype("int64")
        place = where(given < 0, given + size, given)
        at = (*index[:axis], as_index(clamp(place, 0, size - 1)), *index[end:])
        block = replaced(at, blocked, at[blocked] // block_size)
        value = levels[at].astype("float32") - zero[block if zero.rank else ()].astype("float32")
        value *= scales[block].astype("float32")
        return guarded(below(0, size), where((place >= 0) & (place < size), value, 0), 0)

    y = compute(replaced(levels.shape, axis, *indices.shape), element)
    return as_float16(y) if scales.dtype == "float16" else cast(y, scales.dtype)
