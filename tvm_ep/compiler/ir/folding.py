"""Evaluates small tensors at compile time, so that Shape, Gather and Concat can feed a Reshape."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_ep.compiler.ir.expr import (
    Computed,
    Constant,
    Expr,
    Guarded,
    IsNegative,
    Load,
    Operation,
    Reduction,
    SizeValue,
    identity_of,
)
from tvm_ep.compiler.ir.graph import Tensor, loads
from tvm_ep.compiler.ir.sizes import Axis, Size, Sym, maximum, minimum, never_negative
from tvm_ep.compiler.ir.term import rewrite, substitute
from tvm_ep.runtime.program.recipe import Array

MOST_FOLDED = 64
SIZE_TYPES = ("int64", "int32", "bool")
_MOST_TERMS = 32  # in a size; a product of sums would otherwise grow without bound


class _UnknownError(Exception):
    pass


def _truncated(a: Size, b: Size) -> Size:
    if b == 0 or not never_negative(b):
        raise _UnknownError
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _sign(size: Size) -> Size:
    """1 if a size is positive, and otherwise 0."""
    return maximum(0, minimum(size, 1))


# A truth value is 0 or 1.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _truncated,
    "rem": lambda a, b: a - b * _truncated(a, b),
    "neg": lambda a: -a,
    "abs": lambda a: maximum(a, -a),
    "min": minimum,
    "max": maximum,
    "less": lambda a, b: _sign(b - a),
    "less_equal": lambda a, b: _sign(b - a + 1),
    "equal": lambda a, b: 1 - _sign(a - b) - _sign(b - a),
}
_ON_TRUTHS: dict[str, Callable[..., Size]] = {
    "and": minimum,
    "or": maximum,
    "xor": lambda a, b: maximum(a, b) - minimum(a, b),
    "not": lambda a: 1 - a,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
}


def fold(shape: Sequence[Size], axes: Sequence[Size], value: Expr) -> Array | None:
    """The elements of a computed tensor, as numbers or sizes, if it is small and they are known."""
    static = [size for size in shape if isinstance(size, int)]
    if len(static) < len(shape) or np.prod(static, dtype=float) > MOST_FOLDED:
        return None
    if any(load.tensor.content is None for load in loads(value)):
        return None
    content = np.empty(static, object)
    try:
        for index in np.ndindex(*static):
            known = {axis: i for axis, i in zip(axes, index, strict=True) if isinstance(axis, Axis)}
            content[index] = _evaluate(substitute(value, known), {})
    except _UnknownError:
        return None
    return content


def _evaluate(value: Expr, done: dict[Expr, Any]) -> Any:
    if value not in done:
        result = _compute(value, lambda inner: _evaluate(inner, done))
        if isinstance(result, Sym) and not _is_kept(result, value.dtype):
            raise _UnknownError
        done[value] = result if isinstance(result, Sym) else _rounded(result, value.dtype)
    return done[value]


def _is_kept(size: Sym, dtype: str) -> bool:
    return dtype in SIZE_TYPES and len(size.terms) <= _MOST_TERMS


def _rounded(number: Any, dtype: str) -> Any:
    if isinstance(number, int) and not -(1 << 63) <= number < 1 << 64:
        raise _UnknownError
    with np.errstate(all="ignore"):
        result = np.array(number).astype(dtype).item()
    return int(result) if dtype == "bool" else result


def _compute(value: Expr, evaluate: Callable[[Expr], Any]) -> Any:
    def size(index: Any) -> Any:
        return rewrite(index, lambda t, _: evaluate(t.value) if isinstance(t, Computed) else None)

    match value:
        case Constant():
            return value.value
        case SizeValue():
            return size(value.size)
        case IsNegative():
            return _sign(-size(value.size))
        case Load():
            return _element(value.tensor, size(value.index))
        case Reduction():
            return _reduce(value, evaluate)
        case Guarded(condition=condition, then=then, otherwise=otherwise) | Operation(
            "select", (condition, then, otherwise)
        ):
            flag = evaluate(condition)
            if isinstance(flag, int):
                return evaluate(then if flag else otherwise)
            if value.dtype in SIZE_TYPES:
                return flag * evaluate(then) + (1 - flag) * evaluate(otherwise)
        case Operation("cast", (operand,)):
            return _cast(evaluate(operand), operand.dtype, value.dtype)
        case Operation(name, operands) if operands[0].is_float and name in _ON_NUMBERS:
            with np.errstate(all="ignore"):
                return _ON_NUMBERS[name](*(np.array(evaluate(x), value.dtype) for x in operands))
        case Operation(name, operands) if not operands[0].is_float:
            table = _ON_SIZES | _ON_TRUTHS if operands[0].dtype == "bool" else _ON_SIZES
            if name in table:
                return table[name](*map(evaluate, operands))
    raise _UnknownError


def _cast(operand: Any, source: str, dtype: str) -> Any:
    if not isinstance(operand, Sym):
        return operand
    if dtype == "bool":
        return _sign(operand) + _sign(-operand)
    if (source, dtype) == ("int64", "int32") and not never_negative(operand):
        raise _UnknownError  # data, unlike a size, may wrap around
    return operand


def _element(tensor: Tensor, index: Sequence[Size]) -> Any:
    assert tensor.content is not None
    pairs = zip(index, tensor.content.shape, strict=True)
    if not all(isinstance(i, int) and 0 <= i < size for i, size in pairs):
        raise _UnknownError
    return tensor.content[tuple(i for i in index if isinstance(i, int))]


def _reduce(value: Reduction, evaluate: Callable[[Expr], Any]) -> Any:
    extents = [n for axis in value.over if isinstance(n := axis.extent, int) and n <= MOST_FOLDED]
    if value.is_float or len(extents) < len(value.over):
        raise _UnknownError
    result = evaluate(identity_of(value.kind, value.dtype))
    for count, index in enumerate(itertools.product(*map(range, extents))):
        item = evaluate(substitute(value.body, dict(zip(value.over, index, strict=True))))
        result = _ON_SIZES[value.kind](result, item) if count else item
        if isinstance(result, Sym) and not _is_kept(result, value.dtype):
            raise _UnknownError
    return result
