"""float32 functions as polynomials, since calls into the C library do not vectorise.

Each keeps NaN and the infinities. `docs/architecture.md` has the error bounds, which are tested.
The coefficients are weighted least-squares fits of the relative error.
"""

import math
from collections.abc import Callable, Sequence

from tvm_ep.compiler.ir.expr import (
    ROUNDER,
    Expr,
    Invocation,
    apply,
    by_reciprocals,
    clamp,
    const,
    fma,
    guarded,
    node,
    spelt_out_level,
    where,
)

_LN2_HIGH = 0.693359375  # few enough bits that a multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LN2_HIGH_OF_FLOAT64, _LN2_LOW_OF_FLOAT64 = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER_OF_FLOAT64 = 1.5 * 2**52

_EXPM1 = (1.0, 0.499999982, 0.166665435, 0.0416672004, 0.00836653816, 0.00138825179)
_EXP = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983901, 0.0082902293)
_LOG1P = (
    1.0,
    -0.499999916,
    0.333339502,
    -0.250017552,
    0.199620721,
    -0.165705086,
    0.149179748,
    -0.143075187,
    0.0873483579,
)
_SIN = (1.0, -0.166666595, 0.00833306603, -0.000198095863, 2.6057419e-06)
_ATAN = (
    1.0,
    -0.333331527,
    0.199937728,
    -0.142110552,
    0.106660043,
    -0.075522136,
    0.0432118528,
    -0.0163679232,
    0.00292069104,
)
_TANH_LIMIT = 9.5
_TANH_ABOVE = (1.0, 0.133512674, 0.00346022389, 2.00279324e-05, 1.25545831e-08)
_TANH_BELOW = (1.0, 0.466845818, 0.0257424794, 0.000322781262, 7.44778956e-07)
_ERF_LIMIT = 4.1  # where the fit is safely past 1
_ERF_ABOVE = (1.12837917, 0.18828677, 0.0525091222, 0.00368493174, 0.000284896377, 2.09132782e-06)
_ERF_BELOW = (1.0, 0.500197807, 0.113269705, 0.0148073683, 0.0011462913, 3.85170724e-05)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).reinterpret("float32")


def _split(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """r, and bits that end in n + bias, with exp(x) = exp(r) * 2**n."""
    shifted = fma(x, 1 / math.log(2), ROUNDER + bias)
    whole = shifted - (ROUNDER + bias)
    return fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x)), shifted.reinterpret("int32")


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """m and n with exp(x) = (1 + m) * 2**n."""
    rest, bits = _split(x)
    return rest * _polynomial(rest, _EXPM1), bits - const(ROUNDER, "float32").reinterpret("int32")


def _factors_of_exp(x: Expr) -> tuple[Expr, Expr]:
    """The quick way, from -87 to 89. Past 88.4 their product is infinite."""
    rest, bits = _split(x, 127)
    return _polynomial(rest, _EXP), (bits << 23).reinterpret("float32")


def exp(x: Expr) -> Expr:
    fraction, exponent = _split_exp(clamp(x, -104.0, 89.0))
    half = exponent >> 1  # in two factors, so that it overflows and underflows gradually
    first = _power_of_two(half)
    return fma(fraction, first, first) * _power_of_two(exponent - half)


def exp_nonpositive(x: Expr) -> Expr:
    """exp(x) for x <= 0, as in a softmax. What would be subnormal, and so slow, is 0."""
    fraction, scale = _factors_of_exp(x)
    return where(x < -87.0, 0.0, fraction * scale)


def exp_of_float64(x: Expr) -> Expr:
    """Taylor's series, since a rest of at most ln(2) / 2 needs only 14 terms of it."""
    x = clamp(x, -746.0, 710.0)
    shifted = fma(x, 1 / math.log(2), _ROUNDER_OF_FLOAT64)
    whole = shifted - _ROUNDER_OF_FLOAT64
    rest = fma(whole, -_LN2_LOW_OF_FLOAT64, fma(whole, -_LN2_HIGH_OF_FLOAT64, x))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(14)])
    exponent = shifted.reinterpret("int64").astype("int32")
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # So it overflows only if it must.
        result *= ((part + 1023).astype("int64") << 52).reinterpret("float64")
    return result


def expm1(x: Expr) -> Expr:
    fraction, exponent = _split_exp(clamp(x, -87.0, 88.0))
    scale = _power_of_two(exponent)
    return fma(fraction, scale, scale - 1.0)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / fma(*_factors_of_exp(clamp(-x, -87.0, 89.0)), 1.0)


def tanh(x: Expr) -> Expr:
    x = clamp(x, -_TANH_LIMIT, _TANH_LIMIT)
    square = x * x
    ratio = x * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return clamp(ratio, -1.0, 1.0)


def erf(x: Expr) -> Expr:
    x = clamp(x, -_ERF_LIMIT, _ERF_LIMIT)
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    # Exactly 1 in the tails, where GELU multiplies 1 + erf(x) by an x of any size.
    return clamp(ratio, -1.0, 1.0)


def log(x: Expr) -> Expr:
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**23, x).reinterpret("int32")
    exponent = (bits - const(math.sqrt(0.5), "float32").reinterpret("int32")) >> 23
    rest = (bits - (exponent << 23)).reinterpret("float32") - 1.0
    whole = exponent.astype("float32") - where(is_subnormal, const(23, "float32"), 0.0)
    result = fma(whole, math.log(2), rest * _polynomial(rest, _LOG1P))
    special = where(x.equals(0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    total = x + 1.0
    return log(total) + where(total < 2.0**24, (x - (total - 1.0)) / total, 0.0)


def _angle(rise: Expr, run: Expr) -> Expr:
    """Of two lengths that are not negative."""
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    angle = slope * _polynomial(slope * slope, _ATAN)
    return where(is_steep, math.pi / 2 - angle, angle)


def _other_side(x: Expr) -> Expr:
    return apply("sqrt", (1.0 - x) * (1.0 + x))


def atan(x: Expr) -> Expr:
    return apply("copysign", _angle(abs(x), const(1, x.dtype)), x)


def asin(x: Expr) -> Expr:
    return apply("copysign", _angle(abs(x), _other_side(x)), x)


def acos(x: Expr) -> Expr:
    angle = _angle(_other_side(x), abs(x))
    return where(x < 0.0, math.pi - angle, angle)


def _wave(name: str, phase: float) -> Callable[[Expr], Expr]:
    def wave(x: Expr) -> Expr:
        wide = x.astype("float64")
        turns = apply("round", fma(wide, 1 / math.pi, phase))
        rest = fma(turns - phase, -math.pi, wide).astype("float32")
        value = rest * _polynomial(rest * rest, _SIN)
        value = where((turns.astype("int32") & 1).equals(1), -value, value)
        return guarded(abs(x) > 1e6, node(Invocation, x.dtype, name, "", (x,)), value)

    return wave


POLYNOMIALS: dict[str, Callable[[Expr], Expr]] = {
    **{
        f.__name__: f
        for f in (exp, exp_nonpositive, expm1, sigmoid, tanh, erf, log, log1p, atan, asin, acos)
    },
    "sin": _wave("sin", 0.0),
    "cos": _wave("cos", 0.5),
}


def expand(name: str, args: Sequence[Expr]) -> Expr:
    """A function that no instruction computes, in terms of those that one does."""
    x = args[0]
    if name == "level":
        return spelt_out_level(*args)
    if x.dtype == "float32" and name in POLYNOMIALS:
        return POLYNOMIALS[name](by_reciprocals(x) if name in ("erf", "tanh") else x)
    if x.dtype == "float64" and name == "exp":
        return exp_of_float64(x)
    if x.dtype == "float64" and name == "exp_nonpositive":  # A subnormal result would be slow.
        is_tiny = x < -708.0
        return where(is_tiny, 0.0, exp_of_float64(where(is_tiny, 0.0, x)))
    if name == "sigmoid":
        return 1.0 / (apply("exp", -x) + 1.0)
    return node(Invocation, x.dtype, name, "", tuple(args))
