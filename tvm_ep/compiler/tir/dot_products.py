"""Dot products of the small integers within each 32-bit lane, added to a total."""

from collections.abc import Callable

from tvm import tirx

from tvm_ep.compiler.tir.machine import Machine
from tvm_ep.compiler.tir.operations import OPERATIONS, Tir, call, constant, intrinsic, type_of

# By the number of lanes.
_OF_BYTES = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_OF_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _as(dtype: str, words: Tir) -> Tir:
    parts = {"int8": 4, "int16": 2}[dtype]
    return call("reinterpret", f"{dtype}x{parts * type_of(words)[1]}", words)


def dot_of_bytes(target: Machine, unsigned: Tir, signed: Tir, total: Tir) -> Tir:
    """Without `Target.has_byte_dot`, each pair of products must fit 16 bits."""
    lanes, operands = type_of(total)[1], (_as("int8", unsigned), _as("int8", signed))
    words = f"int32x{lanes}"
    if target.has_byte_dot:
        return intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes}", words, total, *operands)
    pairs = intrinsic(f"x86.{_OF_BYTES[lanes]}", f"int16x{2 * lanes}", *operands)
    ones = constant(0x00010001, "int32", lanes)
    return dot_of_pairs(target, call("reinterpret", words, pairs), ones, total)


def dot_of_pairs(target: Machine, a: Tir, b: Tir, total: Tir) -> Tir:
    lanes = type_of(total)[1]
    if target.has_saturating_byte_dot:
        operands = _as("int16", a), _as("int16", b)
        products = intrinsic(f"x86.{_OF_PAIRS[lanes]}", f"int32x{lanes}", *operands)
    else:
        half = constant(16, "int32", lanes)
        low = tirx.Mul(*(tirx.RShift(tirx.LShift(x, half), half) for x in (a, b)))
        products = tirx.Add(low, tirx.Mul(*(tirx.RShift(x, half) for x in (a, b))))
    return OPERATIONS["add"](total, products)


def odd_bytes(target: Machine, words: Tir) -> Tir:
    """As two int16."""
    halves = _as("int16", words)
    shifted = tirx.RShift(halves, constant(8, *type_of(halves)))
    return call("reinterpret", str(words.ty.dtype), shifted)


def even_bytes(target: Machine, words: Tir) -> Tir:
    return odd_bytes(target, tirx.LShift(words, constant(8, *type_of(words))))


DOT_PRODUCTS: dict[str, Callable[..., Tir]] = {
    function.__name__: function for function in (dot_of_bytes, dot_of_pairs, odd_bytes, even_bytes)
}
