"""Getting a model's weight back from the array that a recipe made of it.

Where that can be done, the packed array is the only copy that a session or a context model holds.
"""

import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from tvm_ep.runtime.program import narrow
from tvm_ep.runtime.program.recipe import Array, Recipe

_Route = tuple[int, ...]
"""The way from a recipe down to one of its sources, as the position of an operand at each level."""


def recoverable(recipe: Recipe, *, rounded: bool = False) -> set[str]:
    """The names of the weights that `recover` can get back from the recipe's result.

    With `rounded`, those count too that come back as the 16-bit floats that kernels multiply by.
    """
    return {name for name, _ in _routes(recipe, rounded)}


def recover(name: str, recipe: Recipe, made: Array) -> Array:
    """The weight of that name, from the result of a recipe from which it is `recoverable`."""
    for position in _best_route(recipe, name):
        operand = recipe.operands[position]
        made = np.asarray(_UNDO[recipe.step](recipe, made, position), operand.dtype)
        made, recipe = made.reshape(operand.shape), operand
    return made


def source_in(recipe: Recipe, name: str) -> Recipe:
    """The part of a recipe that reads a `recoverable` weight, and so has its shape and type."""
    for position in _best_route(recipe, name):
        recipe = recipe.operands[position]
    return recipe


def _best_route(recipe: Recipe, name: str) -> _Route:
    return (dict(_routes(recipe, rounded=True)) | dict(_routes(recipe, rounded=False)))[name]


def _routes(recipe: Recipe, rounded: bool) -> Iterator[tuple[str, _Route]]:
    if recipe.step == "source":
        yield str(recipe.argument[0]), ()
    for position, operand in enumerate(recipe.operands):
        if _keeps_operand(recipe, position) or (rounded and _only_rounds(recipe)):
            for name, route in _routes(operand, rounded):
                yield name, (position, *route)


def _keeps_operand(recipe: Recipe, position: int) -> bool:
    """Whether every element of that operand can be told from the recipe's result."""
    operand = recipe.operands[position]
    match recipe.step:
        case "cast":
            return _is_lossless(np.dtype(operand.dtype), np.dtype(recipe.dtype))
        case "add" | "sub":  # of integers, which wrap around and so lose nothing
            is_by_constant = position == 0 and not any(recipe.operands[1].sources())
            is_alike = (operand.shape, operand.dtype) == (recipe.shape, recipe.dtype)
            return is_by_constant and is_alike and "int" in recipe.dtype
        case "slice" | "broadcast":
            return math.prod(recipe.shape) >= math.prod(operand.shape)
    return recipe.step in _UNDO and not _only_rounds(recipe)


def _only_rounds(recipe: Recipe) -> bool:
    return recipe.step == "bfloat16 pairs" or (recipe.step, recipe.dtype) == ("cast", "float16")


def _is_lossless(source: np.dtype, target: np.dtype) -> bool:
    if "int" in source.name and "int" in target.name:
        return ml_dtypes.iinfo(target).bits >= ml_dtypes.iinfo(source).bits
    return source == target or (target.itemsize > source.itemsize and np.can_cast(source, target))


def _unchanged(recipe: Recipe, made: Array, position: int) -> Array:
    """For the operations that only change a shape or a type, which `recover` itself restores."""
    return made


def _corner(recipe: Recipe, made: Array, position: int) -> Array:
    shape = recipe.operands[0].shape
    padded_shape = (1,) * (made.ndim - len(shape)) + shape
    return made[tuple(map(slice, padded_shape))]


def _part(recipe: Recipe, made: Array, position: int) -> Array:
    lengths = [math.prod(operand.shape[made.ndim - 1 :]) for operand in recipe.operands]
    return made[..., sum(lengths[:position]) : sum(lengths[: position + 1])]


def _viewed(made: Array, dtype: str) -> Array:
    return np.ascontiguousarray(made).reshape(-1).view(dtype)


def _unpacked(recipe: Recipe, made: Array, position: int) -> Array:
    return narrow.unpack(_viewed(made, "uint8"), int(recipe.argument[0]))


def _packed(recipe: Recipe, made: Array, position: int) -> Array:
    bits = int(recipe.argument[0])
    return narrow.pack(made & ((1 << bits) - 1), bits)


def _unpaired(recipe: Recipe, made: Array, position: int) -> Array:
    return np.stack([made << 16, made >> 16 << 16], -2).view(np.float32)


_UNDO: dict[str, Callable[[Recipe, Array, int], Array]] = {
    **dict.fromkeys(("reshape", "rarely_read", "cast", "exact cast", "slice"), _unchanged),
    "transpose": lambda recipe, made, _: made.transpose(np.argsort(recipe.argument)),
    "pad": _corner,
    "broadcast": _corner,
    "join": _part,
    "add": lambda recipe, made, _: made - recipe.operands[1].make({}),
    "sub": lambda recipe, made, _: made + recipe.operands[1].make({}),
    "bits": lambda recipe, made, _: _viewed(made, recipe.operands[0].dtype),
    "pack": _unpacked,
    "unpack": _packed,
    "bfloat16 pairs": _unpaired,
}
