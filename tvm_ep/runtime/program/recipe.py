"""How a kernel's constant operand is made from the model's weights, once, at load.

A recipe is plain data, so code does not depend on the weights, and loading needs no compiler.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_ep.runtime.program import narrow, tap_bounds

Array = np.ndarray[Any, Any]

ANY_LENGTH = (-1,)
"""The shape of a source that holds its own sizes, so that code does not depend on its length."""


@dataclass(frozen=True)
class Recipe:
    """One operation on arrays, and the shape and type of its result.

    `step` names the operation. It is called so in stored files, and is no step of a partition.

    `argument` holds a source's name, a permutation, a literal's values or a matrix's, row by row.
    """

    step: str
    shape: tuple[int, ...]
    dtype: str
    operands: tuple["Recipe", ...] = ()
    argument: tuple[str | int | float, ...] = ()

    def sources(self) -> Iterator[str]:
        """The names of the weights that it reads, in order, with repeats."""
        if self.step == "source":
            yield str(self.argument[0])
        for operand in self.operands:
            yield from operand.sources()

    def make(self, weights: Mapping[str, Array]) -> Array:
        """The recipe's result. It may be a strided view of a weight, for the caller to copy."""
        if self.step == "source":
            return weights[str(self.argument[0])].reshape(self.shape)
        with np.errstate(all="ignore"):
            made = _MAKE[self.step](self, *(operand.make(weights) for operand in self.operands))
            return np.asarray(made, self.dtype)

    def fill(self, weights: Mapping[str, Array], place: Array) -> None:
        """Writes the result into a dense array. Most weights then need no temporary copy."""
        if self.step == "reshape":
            self.operands[0].fill(weights, place.reshape(self.operands[0].shape))
        elif self.step == "join":
            _join_into(place, (operand.make(weights) for operand in self.operands))
        else:
            place[...] = self.make(weights)


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(size) for size in shape)


def _pad(recipe: Recipe, array: Array) -> Array:
    padded = np.zeros(recipe.shape, recipe.dtype)
    padded[_corner(array.shape)] = array
    return padded


def _transform(recipe: Recipe, array: Array) -> Array:
    matrix = np.array(recipe.argument, array.dtype).reshape(recipe.shape[0], array.shape[0])
    return np.tensordot(matrix, array, 1)


def _magnitude(recipe: Recipe, array: Array) -> Array:
    return np.array(max(-int(array.min(initial=0)), int(array.max(initial=0))))


def _join_into(joined: Array, arrays: Iterable[Array]) -> Array:
    start = 0
    for array in arrays:
        length = math.prod(array.shape[joined.ndim - 1 :])
        joined[..., start : start + length].reshape(array.shape)[...] = array  # It is a view.
        start += length
    return joined


def _bits(recipe: Recipe, array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(recipe.dtype).reshape(recipe.shape)


_MAKE: dict[str, Callable[..., Array]] = {
    "literal": lambda recipe: np.array(recipe.argument, recipe.dtype).reshape(recipe.shape),
    "reshape": lambda recipe, array: array.reshape(recipe.shape),
    "rarely_read": lambda recipe, array: array,  # stored forms of formats 1 and 2 have it
    "transpose": lambda recipe, array: array.transpose(recipe.argument),
    "pad": _pad,  # with zeros, at the end of each axis
    "transform": _transform,  # by a matrix, along the first axis
    "slice": lambda recipe, array: array[tuple(map(slice, recipe.argument, [None] * array.ndim))][
        _corner(recipe.shape)
    ],
    "sum": lambda recipe, array: array.sum(recipe.argument, recipe.dtype).reshape(recipe.shape),
    "magnitude": _magnitude,
    "cast": lambda recipe, array: array,
    "exact cast": lambda recipe, array: array,  # of values that the new type is known to hold
    "add": lambda recipe, left, right: left + right,
    "sub": lambda recipe, left, right: left - right,
    "mul": lambda recipe, left, right: left * right,
    "div": lambda recipe, left, right: left / right,
    "sqrt": lambda recipe, array: np.sqrt(array),
    "neg": lambda recipe, array: -array,
    "equal": lambda recipe, left, right: left == right,
    "select": lambda recipe, flag, left, right: np.asarray(np.where(flag, left, right)),
    "take": lambda recipe, table, places: table[places],
    "repeat": lambda recipe, array: array.repeat(*recipe.argument)[_corner(recipe.shape)],
    "broadcast": lambda recipe, array: np.broadcast_to(array, recipe.shape),
    # Along the last axis, into which an operand's further axes are flattened.
    "join": lambda recipe, *arrays: _join_into(np.empty(recipe.shape, recipe.dtype), arrays),
    "bits": _bits,  # the same bytes, in another type and shape
    "pack": lambda recipe, levels: _bits(recipe, narrow.pack(levels, *recipe.argument)),
    "unpack": lambda recipe, packed: narrow.unpack(packed, *recipe.argument),
    "tap bounds": lambda recipe, array: tap_bounds.bounds(array, *recipe.argument),
    "ceiling of whole terms": lambda recipe, array: tap_bounds.ceiling(array),
    "bfloat16 pairs": lambda recipe, array: narrow.bfloat16_pairs(array),
    "balance": lambda recipe, array: narrow.balance(array, recipe.argument).reshape(recipe.shape),
    "int16 blocks": lambda recipe, array: narrow.int16_blocks(array, *recipe.argument),
}
