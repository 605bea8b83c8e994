"""Weights of fewer than 8 bits, which reach us as the model stores them: several to a byte."""

import math

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.runtime.program.recipe import Recipe


def from_packed(name: str, shape: tuple[int, ...], dtype: str) -> Recipe:
    bits, count = DTYPES[dtype].bits, math.prod(shape)
    size = -(-count * bits // 8)
    packed = Recipe("source", (size,), "uint8", argument=(name,))
    levels = Recipe("unpack", (size * 8 // bits,), "uint8", (packed,), (bits,))
    return Recipe("reshape", shape, dtype, (Recipe("slice", (count,), "uint8", (levels,), (0,)),))


def packed_source(recipe: Recipe) -> Recipe | None:
    """The bytes behind a recipe that `from_packed` made, or else None."""
    name = next(recipe.sources(), "")
    if recipe != from_packed(name, recipe.shape, recipe.dtype):
        return None
    return recipe.operands[0].operands[0].operands[0]
