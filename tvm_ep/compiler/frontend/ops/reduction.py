"""Operators that reduce or scan along axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tvm_ep.compiler.frontend.ops.operands import (
    Ints,
    as_axes,
    as_ints,
    as_sizes,
    axis_of,
)
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.signature import ANY, FLOATS, NUMBERS
from tvm_ep.compiler.ir.expr import (
    Expr,
    apply,
    below,
    const,
    guarded,
    identity_of,
    lift,
    reduce,
    where,
)
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.loops import Update
from tvm_ep.compiler.ir.sizes import Axis, Size, Symbol, maximum, product
from tvm_ep.compiler.ir.tensors import (
    axes_in,
    cast,
    compute,
    move_axis,
    new_index,
    pointwise,
    reduced,
    replaced,
    reshape,
)
from tvm_ep.compiler.ir.term import walk
from tvm_ep.compiler.ir.top_k import top_k_of_rows

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def mean(x: Tensor, axes: Sequence[int], term: Callable[[Expr], Expr] = lambda x: x) -> Tensor:
    """The mean of `term` of each element along the axes. That of nothing is 0, as in ORT."""
    count = maximum(product(x.shape[axis] for axis in set(axes)), 1)
    return pointwise(lambda total: total / count, reduced("add", x, axes, term))


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    def finite(peak: Expr) -> Expr:
        return where((peak - peak).equals(0), peak, 0)

    shift = pointwise(finite, reduced("max", x, axes))
    total = reduced("add", pointwise(lambda a, b: apply("exp", a - b), x, shift), axes)
    return pointwise(lambda a, b: apply("log", a) + b, total, shift)


def _then(op: str, first: Reduction) -> Reduction:
    return lambda x, axes: pointwise(lambda value: apply(op, value), first(x, axes))


def _plain(kind: str, term: Callable[[Expr], Expr] = lambda x: x) -> Reduction:
    return lambda x, axes: reduced(kind, x, axes, term)


def _holds_sizes(x: Tensor) -> bool:
    """Whether a tensor holds sizes, as a shape does, whose sum or product must stay symbolic."""
    if x.content is None:
        return False
    numbers = [abs(n) for n in x.content.flat if isinstance(n, int) and n]
    from_data = any(isinstance(n, Symbol) and n.low < 0 for n in walk(tuple(x.content.flat)))
    largest = max(math.prod(numbers), sum(n * n for n in numbers))
    return not from_data and largest <= np.iinfo(x.dtype).max


def _saturating(reduction: Reduction, is_mean: bool = False) -> Reduction:
    """Makes a reduction of integers stop at the type's limit, as ORT's does, which uses float64."""

    def lower(x: Tensor, axes: Sequence[int]) -> Tensor:
        if x.dtype in FLOATS or _holds_sizes(x):
            return reduction(x, axes)
        limits, rough = np.iinfo(x.dtype), reduction(cast(x, "float64"), axes)
        count = product(x.shape[axis] for axis in set(axes)) if is_mean else 1

        def limited(value: Expr) -> Expr:
            number = where(value.equals(value), value, 0)  # an infinite product, times 0
            whole = where(number <= limits.min, limits.min, number.astype(x.dtype))
            return where(number >= float(limits.max), limits.max, whole)

        def exact_if_it_fits(value: Expr, wrapped: Expr) -> Expr:
            fits = abs(value * lift(count, "float64")) < float(limits.max) * (1 - 1e-9)
            return where(fits, wrapped, limited(value))

        if x.itemsize < 8:
            return pointwise(limited, rough)
        return pointwise(exact_if_it_fits, rough, reduction(x, axes))

    return lower


def _without(x: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
    return x if keepdims else reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _register(name: str, reduction: Reduction, dtypes: tuple[str, ...]) -> None:
    @lowers(name, dtypes=dtypes)
    def lower(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = () if axes is None else as_axes(axes, x.rank)
        chosen = chosen if chosen or noop_with_empty_axes else tuple(range(x.rank))
        return _without(reduction(x, chosen), chosen, keepdims)


_register("ReduceSum", _saturating(_plain("add")), NUMBERS)
_register("ReduceProd", _saturating(_plain("mul")), NUMBERS)
_register("ReduceMax", _plain("max"), ANY)
_register("ReduceMin", _plain("min"), ANY)
_register("ReduceL1", _saturating(_plain("add", abs)), NUMBERS)
_register("ReduceSumSquare", _saturating(_plain("add", lambda x: x * x)), NUMBERS)
_register("ReduceL2", _then("sqrt", _plain("add", lambda x: x * x)), FLOATS)
_register("ReduceLogSum", _then("log", _plain("add")), FLOATS)
_register("ReduceLogSumExp", log_sum_exp, FLOATS)
_register("ReduceMean", _saturating(mean, is_mean=True), NUMBERS)


def position_of(kind: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """The index of the "max" or "min" along an axis, which stays. Only a first NaN wins."""
    size = x.shape[axis]
    sizes().require(size, 1, "the axis is empty")
    worst = identity_of(kind, x.dtype)
    best = reduced(kind, x, [axis], lambda value: where(value.equals(value), value, worst))

    def element(*index: Size) -> Expr:
        def candidate(i: Size) -> Expr:
            is_best = x[replaced(index, axis, i)].equals(best[index])
            return where(is_best, lift(i), 0 if last else size - 1)

        first = x[replaced(index, axis, 0)]
        return where(first.equals(first), reduce("max" if last else "min", [size], candidate), 0)

    return compute(best.shape, element)


def _register_position(name: str, kind: str) -> None:
    @lowers(name, dtypes=NUMBERS)
    def lower(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, x.rank)
        return _without(position_of(kind, x, axis, bool(select_last_index)), [axis], keepdims)


_register_position("ArgMax", "max")
_register_position("ArgMin", "min")


def _register_scan(name: str, kind: str) -> None:
    @lowers(name, dtypes=NUMBERS)
    def lower(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = axis_of(as_ints(axis, "axis")[0], x.rank)
        result, index = Tensor(x.shape, x.dtype), new_index(x.shape)
        position = index[along]

        def at(i: Size) -> tuple[Size, ...]:
            return replaced(index, along, x.shape[along] - 1 - i if reverse else i)

        before, start = at(position - 1), const(kind == "mul", x.dtype)
        if exclusive:
            value = guarded(below(0, position), apply(kind, result[before], x[before]), start)
        else:
            value = apply(kind, guarded(below(0, position), result[before], start), x[at(position)])
        carried = position if isinstance(position, Axis) else None
        current().add(Update(result[at(position)], value, axes_in(index), carried))
        return result


_register_scan("CumSum", "add")
_register_scan("CumProd", "mul")


@lowers("TopK", dtypes=NUMBERS)
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    (count,) = as_sizes(k, "count") if isinstance(k, Tensor) else (k,)
    sizes().require(count, 0, "k is negative")
    sizes().require(x.shape[axis], count, "k is larger than the axis")
    results = top_k_of_rows(move_axis(x, axis, -1), count, bool(largest))
    return [move_axis(result, -1, axis) for result in results]
