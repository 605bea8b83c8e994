"""LLVM's intrinsics on the narrow elements within 32-bit lanes."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.tir.function import Function
from tvm_ep.compiler.tir.operations import (
    Tir,
    call,
    cast,
    constant,
    extern,
    intrinsic,
    shuffle,
    type_of,
    vector_type,
)

_IN_LLVM = {"float32": "float", "int32": "i32", "bfloat16": "bfloat"}


def call_on_words(
    function: Function, name: str, signature: str, dtype: str, operands: Sequence[Tir]
) -> Tir:
    """Calls an intrinsic. `signature` names the elements of the result and of each operand."""
    lanes = type_of(operands[0])[1]
    result, *elements = signature.split()
    if "bfloat16" in elements:
        return _through_llvm(function, name, dtype, elements, operands)

    def typed(element: str) -> str:
        return vector_type(element, lanes * 32 // DTYPES[element].bits)

    split = (call("reinterpret", typed(e), x) for e, x in zip(elements, operands, strict=True))
    return call("reinterpret", vector_type(dtype, lanes), intrinsic(name, typed(result), *split))


def opaque(function: Function, words: Tir) -> Tir:
    """The same x86 vector, of which LLVM knows nothing, so that it regroups no sums around it."""
    dtype, lanes = type_of(words)
    vector, symbol = f"<{lanes} x {_IN_LLVM[dtype]}>", f"opaque_{dtype}x{lanes}"
    function.import_llvm(
        f"define {vector} @{symbol}({vector} %given) {{",
        f'%same = call {vector} asm "", "=v,0"({vector} %given) nounwind memory(none)',
        f"ret {vector} %same }}",
    )
    return extern(symbol, vector_type(dtype, lanes), words)


def nearest_bytes(function: Function, real: Tir, zero: Tir) -> Tir:
    """`nearest_level` for whole AVX vectors, whose packing instructions saturate for nothing.

    Converting gives the lowest integer for NaN, and for any number that is out of range.
    """
    dtype, lanes = type_of(zero)

    def saturated(value: Tir, narrow: str) -> Tir:
        low, high = (constant(DTYPES[narrow].values[end], *type_of(value)) for end in (0, -1))
        return function.keep(cast(tirx.Min(tirx.Max(value, low), high), narrow))

    ceiling = constant(2.0**15, "float32", lanes)
    real = function.keep(tirx.Select(tirx.LT(ceiling, real), ceiling, real))
    vectors = (shuffle([real], range(start, start + 8)) for start in range(0, lanes, 8))
    whole = [intrinsic("x86.avx.cvt.ps2dq.256", "int32x8", each) for each in vectors]
    int16s = saturated(shuffle(whole, range(lanes)), "int16")
    return saturated(intrinsic("sadd.sat", f"int16x{lanes}", int16s, cast(zero, "int16")), dtype)


def looked_up(function: Function, sixteenths: Sequence[Tir], places: Tir) -> Tir:
    """The bytes of a table of 256 at some uint8 places, by AVX2's shuffles of 16 bytes each."""
    dtype, lanes = type_of(sixteenths[0])[0], type_of(places)[1]
    vectors = []
    for start in range(0, lanes, 32):
        own = function.keep(shuffle([places] * 2, [min(start + i, lanes - 1) for i in range(32)]))
        low = function.keep(tirx.BitwiseAnd(own, constant(15, "uint8", 32)))
        tables = (shuffle([each] * 2, range(32)) for each in sixteenths)
        found = [intrinsic("x86.avx2.pshuf.b", f"{dtype}x32", each, low) for each in tables]
        for bit in (16, 32, 64, 128):
            masked = tirx.BitwiseAnd(own, constant(bit, "uint8", 32))
            is_clear = function.keep(tirx.EQ(masked, constant(0, "uint8", 32)))
            pairs = zip(found[::2], found[1::2], strict=True)
            found = [function.keep(tirx.Select(is_clear, a, b)) for a, b in pairs]
        vectors += found
    return shuffle(vectors, range(lanes))


def _through_llvm(
    function: Function, name: str, dtype: str, elements: Sequence[str], operands: Sequence[Tir]
) -> Tir:
    """TVM's code generator has no bfloat16, so a function in LLVM's own language casts to it."""
    lanes = type_of(operands[0])[1]

    def typed(element: str) -> str:
        return f"<{lanes * 32 // DTYPES[element].bits} x {_IN_LLVM[element]}>"

    symbol, result = name.replace(".", "_"), typed(dtype)
    given = [f"{typed(type_of(x)[0])} %given{i}" for i, x in enumerate(operands)]
    casts = [f"%cast{i} = bitcast {given[i]} to {typed(e)}" for i, e in enumerate(elements)]
    arguments = ", ".join(f"{typed(e)} %cast{i}" for i, e in enumerate(elements))
    function.import_llvm(
        f"declare {result} @llvm.{name}({', '.join(map(typed, elements))})",
        f"define {result} @{symbol}({', '.join(given)}) {{",
        *casts,
        f"%result = call {result} @llvm.{name}({arguments})",
        f"ret {result} %result }}",
    )
    return extern(symbol, vector_type(dtype, lanes), *operands)
