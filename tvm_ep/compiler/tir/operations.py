"""Arithmetic as TIR, on scalars and vectors alike.

Nodes are built directly and no TIR pass runs on them, since TVM's simplifier folds `x * 0`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

Tir = Any


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def type_of(value: Tir) -> tuple[str, int]:
    dtype, _, lanes = str(value.ty.dtype).partition("x")
    return dtype, int(lanes or 1)


def constant(value: float, dtype: str = "int64", lanes: int = 1) -> Tir:
    if dtype.startswith("float"):
        scalar = tirx.FloatImm(dtype, value)
    elif dtype == "uint64":
        scalar = tirx.Cast(dtype, constant(value))
    else:
        scalar = tirx.IntImm(dtype, (int(value) + (1 << 63)) % (1 << 64) - (1 << 63))
    return spread(scalar, lanes)


def spread(value: Tir, lanes: int) -> Tir:
    return value if lanes == 1 or type_of(value)[1] > 1 else tirx.Broadcast(value, lanes)


def call(name: str, dtype: str, *args: Tir) -> Tir:
    return ir.Call(f"tirx.{name}", list(args), ret_ty=ir.PrimType(dtype))


def extern(symbol: str, dtype: str, *args: Tir) -> Tir:
    return call("call_extern", dtype, ir.StringImm(symbol), *args)


@functools.cache
def _intrinsic_id(name: str) -> Tir:
    return constant(tvm.target.codegen.llvm_lookup_intrinsic_id(f"llvm.{name}"), "uint32")


def intrinsic(name: str, dtype: str, *args: Tir) -> Tir:
    return call("call_llvm_intrin", dtype, _intrinsic_id(name), *args)


def shuffle(values: Sequence[Tir], picks: Sequence[int]) -> Tir:
    return tirx.Shuffle(list(values), [constant(pick, "int32") for pick in picks])


def _like(example: Tir, value: float) -> Tir:
    return constant(value, *type_of(example))


def _is_float(value: Tir) -> bool:
    return type_of(value)[0].startswith("float")


def _same_type(name: str) -> Callable[..., Tir]:
    return lambda *args: intrinsic(name, str(args[0].ty.dtype), *args)


def _is_nan(a: Tir) -> Tir:
    return call("isnan", vector_type("bool", type_of(a)[1]), a)


def _numeric(a: Tir) -> Tir:
    """LLVM would compare truth values as signed, with true below false."""
    dtype, lanes = type_of(a)
    return tirx.Cast(vector_type("uint8", lanes), a) if dtype == "bool" else a


def _extreme(wins: Callable[[Tir, Tir], Tir]) -> Callable[[Tir, Tir], Tir]:
    def pick(a: Tir, b: Tir) -> Tir:
        best = tirx.Select(wins(_numeric(a), _numeric(b)), a, b)  # b if either is NaN
        return tirx.Select(_is_nan(a), a, best) if _is_float(a) else best

    return pick


def _wrapping(make: Callable[[Tir, Tir], Tir]) -> Callable[[Tir, Tir], Tir]:
    """TVM tells LLVM that integers do not overflow, but ONNX's wrap.

    At twice the width that is true, and LLVM goes back to the given width.
    """

    def build(a: Tir, b: Tir) -> Tir:
        dtype, lanes = type_of(a)
        bits = 8 * np.dtype(dtype).itemsize
        if _is_float(a) or bits < 32:
            return make(a, b)
        signed, wide = (vector_type(f"int{n}", lanes) for n in (bits, 2 * bits))
        return tirx.Cast(a.ty, make(*(tirx.Cast(wide, tirx.Cast(signed, x)) for x in (a, b))))

    return build


def _multiply(a: Tir, b: Tir) -> Tir:
    if not _is_float(a):
        return _wrapping(tirx.Mul)(a, b)
    # Fused with a later subtraction, a product would no longer equal its own stored value.
    return _same_type("arithmetic.fence")(tirx.Mul(a, b))


def _negate(a: Tir) -> Tir:
    return _wrapping(tirx.Sub)(_like(a, -0.0), a)


def _absolute(a: Tir) -> Tir:
    if _is_float(a):
        return _same_type("fabs")(a)
    return tirx.Select(tirx.LT(a, _like(a, 0)), _negate(a), a)


def _divide(a: Tir, b: Tir, remainder: bool = False) -> Tir:
    """Integers truncate. The two divisors that trap, 0 and -1, are kept from the instruction."""
    divide = tirx.Mod if remainder else tirx.Div
    if _is_float(a):
        return divide(a, b)
    safe = tirx.Select(tirx.EQ(b, _like(b, 0)), _like(b, 1), b)
    if type_of(a)[0].startswith("uint"):
        return divide(a, safe)
    flips = tirx.EQ(b, _like(b, -1))
    result = divide(a, tirx.Select(flips, _like(b, 1), safe))
    return result if remainder else tirx.Select(flips, _negate(a), result)


def _logical(on_truths: Callable[..., Tir], on_bits: Callable[..., Tir]) -> Callable[..., Tir]:
    return lambda *args: (on_truths if type_of(args[0])[0] == "bool" else on_bits)(*args)


def _fma(a: Tir, b: Tir, c: Tir) -> Tir:
    if _is_float(a):
        return _same_type("fmuladd")(a, b, c)
    return _wrapping(tirx.Add)(_multiply(a, b), c)


def _high_bytes(words: Tir) -> Tir:
    """The upper byte of each int16 in a 32-bit word, as an int16."""
    int16s = call("reinterpret", f"int16x{2 * type_of(words)[1]}", words)
    return call("reinterpret", str(words.ty.dtype), tirx.RShift(int16s, _like(int16s, 8)))


def _add_int16s(a: Tir, b: Tir) -> Tir:
    """Adds words as pairs of int16, with no carry from one to the other."""
    int16s = (call("reinterpret", f"int16x{2 * type_of(x)[1]}", x) for x in (a, b))
    return call("reinterpret", str(a.ty.dtype), tirx.Add(*int16s))


OPERATIONS: dict[str, Callable[..., Tir]] = {
    "add": _wrapping(tirx.Add),
    "sub": _wrapping(tirx.Sub),
    "mul": _multiply,
    "div": _divide,
    "rem": functools.partial(_divide, remainder=True),
    "fma": _fma,
    "neg": _negate,
    "abs": _absolute,
    "min": _extreme(tirx.LT),
    "max": _extreme(tirx.GT),
    "max_of_numbers": lambda a, b: tirx.Select(tirx.GT(a, b), a, b),  # b if either is NaN
    "less": lambda a, b: tirx.LT(_numeric(a), _numeric(b)),
    "less_equal": lambda a, b: tirx.LE(_numeric(a), _numeric(b)),
    "equal": lambda a, b: tirx.EQ(_numeric(a), _numeric(b)),
    "is_nan": _is_nan,
    "and": _logical(tirx.And, tirx.BitwiseAnd),
    "or": _logical(tirx.Or, tirx.BitwiseOr),
    "xor": _logical(lambda a, b: tirx.NE(_numeric(a), _numeric(b)), tirx.BitwiseXor),
    "not": _logical(tirx.Not, tirx.BitwiseNot),
    "shift_left": tirx.LShift,
    "shift_right": tirx.RShift,
    "high_bytes": _high_bytes,
    "add_int16s": _add_int16s,
    "select": tirx.Select,
    "round": _same_type("nearbyint"),
    **{name: _same_type(name) for name in ("sqrt", "floor", "ceil", "copysign")},
}


def cast(value: Tir, dtype: str) -> Tir:
    source, lanes = type_of(value)
    if "float16" in (source, dtype) and "float32" not in (source, dtype):
        return cast(cast(value, "float32"), dtype)
    if source.startswith("float") and "int" in dtype:
        return _truncate(value, dtype)
    return tirx.Cast(vector_type(dtype, lanes), value)


def _truncate(value: Tir, dtype: str) -> Tir:
    """Out of range, LLVM's result is poison, which must never reach an index. This gives x86's."""
    lanes = type_of(value)[1]
    wide = "int64" if dtype == "uint32" else dtype if np.dtype(dtype).itemsize >= 4 else "int32"
    limits = np.iinfo(wide)
    fits = tirx.And(
        tirx.LT(value, _like(value, float(limits.max + 1))),
        tirx.GE(value, _like(value, float(limits.min))),
    )
    whole = tirx.Cast(vector_type(wide, lanes), value)
    return cast(tirx.Select(fits, whole, _like(whole, limits.min)), dtype)


def library_call(name: str, args: Sequence[Tir]) -> Tir:
    """A function of the C library, a lane at a time."""
    dtype, lanes = type_of(args[0])
    symbol = f"{name}f" if dtype == "float32" else name
    if lanes == 1:
        return extern(symbol, dtype, *args)
    each = [extern(symbol, dtype, *(shuffle([x], [lane]) for x in args)) for lane in range(lanes)]
    return shuffle(each, range(lanes))


def is_register(value: Tir) -> bool:
    """Whether a value is what `Function.variable` gives."""
    inner = value.value if isinstance(value, tirx.Cast) and type_of(value)[0] == "bool" else value
    return isinstance(inner, ir.TensorLoad) and inner.source.name == "register"
