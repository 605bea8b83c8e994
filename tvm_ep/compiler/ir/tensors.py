"""Builds tensors in the current graph. Each is a step of its own until the passes fuse them."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_ep.compiler.ir.expr import (
    Constant,
    Expr,
    Operation,
    Value,
    accumulator,
    below,
    const,
    guarded,
    inside,
    lift,
    reduce,
    where,
)
from tvm_ep.compiler.ir.folding import fold
from tvm_ep.compiler.ir.graph import Derivation, Tensor, current, sizes, weight
from tvm_ep.compiler.ir.loops import Check, Loops
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, Sym, product, ravel, unravel
from tvm_ep.runtime.program.program import Fault, Slot
from tvm_ep.runtime.program.recipe import Array, Recipe


def new_index(shape: Sequence[Size]) -> Shape:
    return tuple(0 if size == 1 else Axis(size) for size in shape)


def axes_in(index: Sequence[Size]) -> tuple[Axis, ...]:
    return tuple(axis for axis in index if isinstance(axis, Axis))


def compute(shape: Sequence[Size], element: Callable[..., Expr]) -> Tensor:
    """The tensor whose element at each index is `element(*index)`."""
    index = new_index(shape)
    value = element(*index)
    tensor = Tensor(shape, value.dtype)
    tensor.content = fold(shape, index, value)
    current().add(Loops(tensor[index], value, axes_in(index)))
    return tensor


def constant(array: Array) -> Tensor:
    """A tensor whose values are compiled in."""
    values = array.ravel().tolist()
    recipe = Recipe("literal", array.shape, array.dtype.name, argument=tuple(values))
    if array.size > 1:
        tensor = weight(recipe)
    else:
        tensor = compute(array.shape, lambda *_: const(values[0] if values else 0, recipe.dtype))
    numbers = array.astype("int64") if array.dtype == bool else array
    tensor.recipe, tensor.content = recipe, numbers.astype(object)
    return tensor


def filled(value: float, dtype: str) -> Tensor:
    return constant(np.array(value, dtype))


def from_sizes(content: Array | Sequence[Size], dtype: str = "int64") -> Tensor:
    """A small tensor of numbers and sizes."""
    array = np.asarray(content, object)
    values = array.ravel().tolist()
    if not any(isinstance(value, Sym) for value in values):
        return constant(array.astype(dtype))

    def element(*index: Size) -> Expr:
        result = lift(values[-1], dtype)
        for position in reversed(range(len(values) - 1)):
            is_here = below(ravel(index, array.shape), position + 1)
            result = where(is_here, lift(values[position], dtype), result)
        return result

    tensor = compute(array.shape, element)
    tensor.content = array
    return tensor


def broadcast_reader(tensor: Tensor, shape: Sequence[Size]) -> Callable[[Sequence[Size]], Expr]:
    """Reads a tensor as if it had been broadcast to a shape."""
    skipped = len(shape) - tensor.rank
    repeats = list(map(sizes().is_broadcast, tensor.shape, shape[skipped:]))
    return lambda index: tensor[
        [0 if repeat else i for repeat, i in zip(repeats, index[skipped:], strict=True)]
    ]


def pointwise(function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    shape = sizes().broadcast(*(tensor.shape for tensor in tensors))
    readers = [broadcast_reader(tensor, shape) for tensor in tensors]
    return compute(shape, lambda *index: function(*(read(index) for read in readers)))


def derived(
    result: Tensor, operation: str, *operands: Tensor, argument: Sequence[Any] = ()
) -> Tensor:
    """Notes how `result` was made, and that it can be made at load if all its operands can."""
    result.derivation = Derivation(operation, operands, tuple(argument))
    recipes = tuple(tensor.recipe for tensor in operands if tensor.recipe)
    if len(recipes) == len(operands) and result.is_static:
        result.recipe = Recipe(
            operation, result.static_shape, result.dtype, recipes, tuple(argument)
        )
    return result


def made_at_load(
    operation: str,
    shape: Sequence[Size],
    dtype: str,
    *operands: Tensor,
    argument: Sequence[Any] = (),
) -> Tensor:
    """What a recipe's operation makes of weights, where no kernel could make it."""
    recipe = derived(Tensor(shape, dtype), operation, *operands, argument=argument).recipe
    assert recipe is not None
    return weight(recipe)


def precomputed(function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """`pointwise` for plain arithmetic, which is done at load if only weights go into it."""
    result = pointwise(function, *tensors)
    if result.content is not None and all(x.size == 1 for x in tensors):
        return from_sizes(result.content, result.dtype)
    if not all(x.recipe for x in tensors):
        return result
    operands = {accumulator(x.dtype, str(number)): x.recipe for number, x in enumerate(tensors)}

    def recipe_of(value: Expr) -> Recipe:
        if isinstance(value, Constant):
            return Recipe("literal", (), value.dtype, argument=(value.value,))
        if known := operands.get(value):
            return known
        assert isinstance(value, Operation)
        inner = tuple(map(recipe_of, value.operands))
        return Recipe(
            value.name, np.broadcast_shapes(*(x.shape for x in inner)), value.dtype, inner
        )

    made = weight(recipe_of(function(*operands)))
    return (
        made
        if made.shape == result.shape
        else made_at_load("broadcast", result.shape, made.dtype, made)
    )


def copy(x: Tensor) -> Tensor:
    return compute(x.shape, lambda *index: x[index])


def at_load(tensor: Tensor) -> Tensor:
    """The same values, made once at load if only weights go into them."""
    return weight(tensor.recipe) if tensor.recipe and not tensor.is_weight else tensor


def in_row_major(tensor: Tensor) -> Tensor:
    """The same values, in memory in the order of their axes."""
    stored = at_load(tensor) if tensor.recipe else copy(tensor)
    stored.order = tuple(range(tensor.rank))
    return stored


def arithmetic(operation: str, a: Tensor, b: Tensor) -> Tensor:
    """The "add", "sub", "mul" or "div" of two tensors, which is done at load for weights."""
    result = pointwise(getattr(operator, "truediv" if operation == "div" else operation), a, b)
    return derived(result, operation, a, b) if operation != "div" or "float" in a.dtype else result


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.unrounded and dtype == "float32":
        return x.unrounded
    return derived(pointwise(lambda element: element.astype(dtype), x), "cast", x)


def as_float16(x: Tensor) -> Tensor:
    """An operator's result as float16. The next operator reads it unrounded, as in ORT."""
    half = cast(x, "float16")
    half.unrounded = x
    return half


def regroup(index: Sequence[Size], old: Sequence[Size], new: Sequence[Size]) -> Shape:
    """Where the element at `index` lands in a reshape. Axes that need not mix are kept apart."""
    for i in range(1, len(old)):
        for j in range(1, len(new)):
            if product(old[:i]) == product(new[:j]) and product(old[i:]) == product(new[j:]):
                head = regroup(index[:i], old[:i], new[:j])
                return head + regroup(index[i:], old[i:], new[j:])
    return unravel(ravel(index, old), new)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    result = compute(shape, lambda *index: x[regroup(index, shape, x.shape)])
    _note_inverse(lambda index: regroup(index, x.shape, shape))
    return derived(result, "reshape", x)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.rank)):
        return x
    back = np.argsort(order).tolist()
    if (source := x.source("transpose")) and x.derivation and list(x.derivation.argument) == back:
        return source
    result = compute([x.shape[axis] for axis in order], lambda *i: x[[i[axis] for axis in back]])
    _note_inverse(lambda index: tuple(index[axis] for axis in order))
    return derived(result, "transpose", x, argument=order)


def _note_inverse(inverse: Callable[[Sequence[Size]], Shape]) -> None:
    steps = current().steps
    steps[-1] = dataclasses.replace(steps[-1], inverse=inverse)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def window(x: Tensor, starts: Sequence[Size], shape: Sequence[Size], outside: Value = 0) -> Tensor:
    """The box of that shape which begins at `starts`. It may reach beyond the tensor."""
    if tuple(shape) == x.shape and all(start == 0 for start in starts):
        return x

    def element(*index: Size) -> Expr:
        source = [i + start for i, start in zip(index, starts, strict=True)]
        return guarded(inside(source, x.shape), x[source], lift(outside, x.dtype))

    return compute(shape, element)


def pad_end(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Pads a tensor to a shape, with zeros after the end of each axis."""
    padded = window(x, [0] * x.rank, shape)
    return x if padded is x else derived(padded, "pad", x)


def crop(x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    if start == 0 and length == x.shape[axis]:
        return x

    def element(*index: Size) -> Expr:
        return x[replaced(index, axis, index[axis] + start)]

    result = compute(replaced(x.shape, axis, length), element)
    starts = replaced([0] * x.rank, axis, start)
    return derived(result, "slice", x, argument=starts) if isinstance(start, int) else result


def reduced(
    kind: str, x: Tensor, axes: Sequence[int], term: Callable[[Expr], Expr] = lambda x: x
) -> Tensor:
    """The reduction of `term` of each element. The axes stay, with size 1."""
    axes = sorted(set(axes))

    def element(*index: Size) -> Expr:
        def body(*inner: Size) -> Expr:
            moving = dict(zip(axes, inner, strict=True))
            return term(x[[moving.get(axis, i) for axis, i in enumerate(index)]])

        return reduce(kind, [x.shape[axis] for axis in axes], body)

    return compute([1 if axis in axes else n for axis, n in enumerate(x.shape)], element)


def summed(x: Tensor, axes: Sequence[int]) -> Tensor:
    return derived(reduced("add", x, axes), "sum", x, argument=axes)


def replaced(values: Sequence[Size], axis: int, *new: Size) -> Shape:
    """A shape or an index, with the value at `axis` replaced by any number of others."""
    return (*values[:axis], *new, *values[axis + 1 :])


def check(x: Tensor, is_bad: Callable[[Expr], Expr], complaint: str) -> None:
    """Makes the run fail if an element of an integer tensor is bad. It may show "{value}"."""
    graph, index = current(), new_index(x.shape)
    bad = is_bad(x[index])
    known = fold(x.shape, index, bad)
    if known is None or any(flag != 0 for flag in known.flat):
        graph.faults.append(Fault(f"{graph.sizes.node}: {complaint}"))
        value = x[index].astype("int64")
        graph.add(
            Check(graph.status[int(Slot.FAULT)], value, bad, axes_in(index), len(graph.faults))
        )
