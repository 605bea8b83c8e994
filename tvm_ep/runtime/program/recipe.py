"""How a kernel's constant operand is made from the model's weights, once, at load.

A recipe is plain data, so code does not depend on the weights, and loading needs no compiler.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_ep.runtime.program import narrow, tap_bounds

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Recipe:
    """One step, and the shape and type of its result.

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

    @property
    def is_reversible(self) -> bool:
        """Whether it only rearranges one weight, so that `undo` gives that weight back."""
        return self.step == "source" or (self.step in _UNDO and self.operands[0].is_reversible)

    def make(self, weights: Mapping[str, Array]) -> Array:
        """The result. It may be a strided view of a weight: the caller copies it into place."""
        if self.step == "source":
            return weights[str(self.argument[0])].reshape(self.shape)
        with np.errstate(all="ignore"):
            made = _MAKE[self.step](self, *(operand.make(weights) for operand in self.operands))
            return np.asarray(made, self.dtype)

    def undo(self, made: Array) -> Array:
        """The weight from which a reversible recipe made this array."""
        if self.step == "source":
            return made
        return self.operands[0].undo(_UNDO[self.step](self, made))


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


def _bits(recipe: Recipe, array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(recipe.dtype).reshape(recipe.shape)


_MAKE: dict[str, Callable[..., Array]] = {
    "literal": lambda recipe: np.array(recipe.argument, recipe.dtype).reshape(recipe.shape),
    "reshape": lambda recipe, array: array.reshape(recipe.shape),
    "rarely_read": lambda recipe, array: array,  # so it may stay in a file
    "transpose": lambda recipe, array: array.transpose(recipe.argument),
    "pad": _pad,  # with zeros, at the end of each axis
    "transform": _transform,  # by a matrix, along the first axis
    "slice": lambda recipe, array: array[tuple(map(slice, recipe.argument, [None] * array.ndim))][
        _corner(recipe.shape)
    ],
    "sum": lambda recipe, array: array.sum(recipe.argument, recipe.dtype).reshape(recipe.shape),
    "magnitude": _magnitude,
    "cast": lambda recipe, array: array,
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
    "join": lambda recipe, *arrays: np.concatenate(arrays, -1),
    "bits": _bits,  # the same bytes, in another type and shape
    "pack": lambda recipe, codes: _bits(recipe, narrow.pack(codes, *recipe.argument)),
    "unpack": lambda recipe, packed: narrow.unpack(packed, *recipe.argument),
    "tap bounds": lambda recipe, array: tap_bounds.bounds(array, *recipe.argument),
    "ceiling of whole terms": lambda recipe, array: tap_bounds.ceiling(array),
    "bfloat16 pairs": lambda recipe, array: narrow.bfloat16_pairs(array),
    "balance": lambda recipe, array: narrow.balance(array, recipe.argument).reshape(recipe.shape),
    "int16 blocks": lambda recipe, array: narrow.int16_blocks(array, *recipe.argument),
}

_UNDO: dict[str, Callable[[Recipe, Any], Array]] = {
    "reshape": lambda recipe, made: made.reshape(recipe.operands[0].shape),
    "rarely_read": lambda recipe, made: made,
    "transpose": lambda recipe, made: made.transpose(np.argsort(recipe.argument)),
    "pad": lambda recipe, made: made[_corner(recipe.operands[0].shape)],
}
