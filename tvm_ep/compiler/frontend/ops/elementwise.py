"""Operators on single elements."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_ep.compiler.frontend.ops.operands import expect, scalar, supported_if
from tvm_ep.compiler.frontend.ops.registry import elementwise, lowers, moves
from tvm_ep.compiler.frontend.signature import ANY, FLOATS, INTEGERS, NUMBERS, dtype_of
from tvm_ep.compiler.ir.expr import Expr, apply, clamp, const, fma, larger, smaller, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.tensors import arithmetic, as_float16, cast, check, pointwise

_LARGEST_UNROLLED_POWER = 16


def _named(op: str) -> Callable[..., Expr]:
    return lambda *values: apply(op, *values)


def _arithmetic(operation: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: arithmetic(operation, a, b)


def _folded(op: str) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(functools.partial(pointwise, _named(op)), inputs)


_ROUNDINGS = ("Floor", "Ceil", "Round")
_CURVES = ("Exp", "Log", "Sigmoid", "Erf", "Sqrt")
_CIRCULAR = ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")


for _name in (*_ROUNDINGS, *_CURVES, *_CIRCULAR, *(f"{name}h" for name in _CIRCULAR)):
    elementwise(_name)(_named(_name.lower()))
for _name in ["And", "Or", "Xor", "Not"]:
    elementwise(_name, ("bool",))(_named(_name.lower()))
    elementwise(f"Bitwise{_name}", INTEGERS)(_named(_name.lower()))
for _name in ("Add", "Sub", "Mul"):
    lowers(_name, dtypes=NUMBERS)(_arithmetic(_name.lower()))

elementwise("Abs", NUMBERS)(_named("abs"))
elementwise("Neg", NUMBERS)(_named("neg"))
lowers("Max", dtypes=NUMBERS)(_folded("max"))
lowers("Min", dtypes=NUMBERS)(_folded("min"))
lowers("Sum")(_folded("add"))
lowers("Mean")(lambda *inputs: pointwise(lambda x: x / len(inputs), _folded("add")(*inputs)))
elementwise("Equal", ANY)(_named("equal"))
elementwise("Less", NUMBERS)(lambda a, b: a < b)
elementwise("LessOrEqual", NUMBERS)(lambda a, b: a <= b)
elementwise("Greater", NUMBERS)(lambda a, b: a > b)
elementwise("GreaterOrEqual", NUMBERS)(lambda a, b: a >= b)
elementwise("IsNaN")(_named("is_nan"))
elementwise("Reciprocal")(lambda x: 1.0 / x)


def _check_divisor(divisor: Tensor) -> None:
    if divisor.dtype in INTEGERS:
        check(divisor, lambda value: value.equals(0), "integer division by zero")


@lowers("Div", dtypes=NUMBERS)
def div(a: Tensor, b: Tensor) -> Tensor:
    _check_divisor(b)
    return arithmetic("div", a, b)


@lowers("Mod", dtypes=NUMBERS)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0, opset: int) -> Tensor:
    def remainder(x: Expr, y: Expr) -> Expr:
        rest = apply("rem", x, y)
        if x.is_float and not fmod:  # a zero takes the divisor's sign too
            rest = where(rest.equals(0), where(y < 0, -abs(rest), abs(rest)), rest)
        return rest if fmod else where(~rest.equals(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)

    supported_if(fmod or a.dtype in INTEGERS or opset >= 28, "a float's remainder needs fmod=1")
    _check_divisor(b)
    return pointwise(remainder, a, b)


@lowers("Pow", dtypes=(*FLOATS, "int32", "int64"))
def power(base: Tensor, exponent: Tensor) -> Tensor:
    known = exponent.content.item() if exponent.content is not None and exponent.size == 1 else None

    def element(x: Expr, y: Expr) -> Expr:
        if known is not None and known in range(1, _LARGEST_UNROLLED_POWER + 1):
            return functools.reduce(Expr.__mul__, [x] * int(known))
        if known == 0.5 and x.is_float:
            return where(x.equals(-math.inf), math.inf, abs(apply("sqrt", x)))
        dtype = x.dtype if x.dtype == y.dtype and x.is_float else "float64"
        return apply("pow", x.astype(dtype), y.astype(dtype)).astype(x.dtype)

    return pointwise(element, base, exponent)


@elementwise("BitShift", INTEGERS)
def bit_shift(x: Expr, amount: Expr, *, direction: str) -> Expr:
    """An amount out of range shifts all bits out, which leaves the sign or zeros."""
    bits = 8 * np.dtype(x.dtype).itemsize
    safe, is_in_range = amount & (bits - 1), (amount >= 0) & (amount < bits)
    if direction == "LEFT":
        return where(is_in_range, x << safe, 0)
    return where(is_in_range, x >> safe, 0 if x.dtype.startswith("u") else x >> bits - 1)


@elementwise("Sign", NUMBERS)
def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, x))


@elementwise("IsInf")
def is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    negative, positive = x.equals(-math.inf), x.equals(math.inf)
    return (negative & bool(detect_negative)) | (positive & bool(detect_positive))


@lowers("Where", dtypes=("bool",), widens=False)
def where_(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x.unrounded or y.unrounded:
        return as_float16(pointwise(where, condition, cast(x, "float32"), cast(y, "float32")))
    return pointwise(where, condition, x, y)


@moves("Cast")
def cast_(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = dtype_of(to)
    if dtype == "uint64" and x.dtype in FLOATS:  # a negative number wraps around, as in ORT
        wrapped = cast(cast(x, "int64"), dtype)
        return pointwise(
            lambda value, other: where(value < 0, other, value.astype(dtype)), x, wrapped
        )
    return cast(x, dtype)


@moves("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype)


@moves("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    supported_if("bool" not in (x.dtype, dtype), "the bits of a truth value are not supported")
    expect(np.dtype(dtype).itemsize == x.itemsize, "the two types differ in width")
    return x if dtype == x.dtype else pointwise(lambda value: value.reinterpret(dtype), x)


@moves("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@moves("Dropout")
def dropout(
    x: Tensor,
    ratio: object = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
    opset: int,
) -> list[Tensor]:
    if training_mode:
        known = training_mode.content
        supported_if(known is not None and known.item() == 0, "it may be in training mode")
    return [x, pointwise(lambda _: const(1, "bool"), x)] if opset >= 12 else [x]


@lowers("Clip", dtypes=NUMBERS, widens=False)
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    dtype = "float32" if x.dtype == "float16" else x.dtype
    limits: Any = np.finfo(x.dtype) if x.dtype in FLOATS else np.iinfo(x.dtype)

    def bound(given: Tensor | float | None, default: float) -> Expr:
        if isinstance(given, Tensor):
            return scalar(given).astype(dtype)
        return const(default if given is None else given, dtype)  # so infinity is clipped too

    low, high = bound(min, limits.min), bound(max, limits.max)
    return pointwise(lambda value: clamp(value.astype(dtype), low, high).astype(x.dtype), x)


@elementwise("Relu", NUMBERS)
def relu(x: Expr) -> Expr:
    return where(x < 0, 0, x)  # not a maximum: NaN must pass through


@elementwise("LeakyRelu")
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return where(x < 0, x * alpha, x)


@elementwise("PRelu", NUMBERS)
def parametric_relu(x: Expr, slope: Expr) -> Expr:
    return where(x < 0, x * slope, x)


@elementwise("ThresholdedRelu")
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x > alpha, x, 0)


@elementwise("Elu")
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x < 0, apply("expm1", x) * alpha, x)


@elementwise("Selu")
def selu(x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return elu(x, alpha=alpha) * gamma


@elementwise("Celu")
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return larger(x, 0) + smaller(apply("expm1", x / alpha) * alpha, 0)


@elementwise("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clamp(fma(x, alpha, beta), 0, 1)


@elementwise("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise("Swish")
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * apply("sigmoid", x * alpha)


@elementwise("SwiGLU")
def swish_gated(gate: Expr, value: Expr, *, alpha: float = 1.0) -> Expr:
    return swish(gate, alpha=alpha) * value


@elementwise("Softsign")
def softsign(x: Expr) -> Expr:
    return x / (abs(x) + 1.0)


@elementwise("Softplus")
def softplus(x: Expr) -> Expr:
    return relu(x) + apply("log1p", apply("exp_nonpositive", -abs(x)))


@elementwise("Mish")
def mish(x: Expr) -> Expr:
    return x * apply("tanh", softplus(x))


@elementwise("Gelu")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        curve = apply("tanh", x * fma(x * x, 0.044715 * slope, slope))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return x * fma(curve, 0.5, 0.5)


@elementwise("Shrink", NUMBERS)
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    wide = x if x.is_float else x.astype("float64")
    return where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)).astype(x.dtype)
