import numpy as np
import pytest

from tests.support import random
from tvm_ep.runtime.program.recipe import Recipe
from tvm_ep.runtime.weights.unpacking import recover, recoverable

WEIGHTS = {
    "levels": random(4, 8, dtype="uint8", high=16),
    "signed": random(4, 8, dtype="int8", low=-128, high=128),
    "scales": random(4, 1),
    "half": random(4, 8, dtype="float16"),
    "whole": random(4, 8),
}


def source(name):
    return Recipe("source", WEIGHTS[name].shape, WEIGHTS[name].dtype.name, argument=(name,))


def apply(step, shape, dtype, *operands, argument=()):
    return Recipe(step, shape, dtype, operands, argument)


def cast(recipe, dtype):
    return apply("cast", recipe.shape, dtype, recipe)


def plus(recipe, number):
    literal = Recipe("literal", (), recipe.dtype, argument=(number,))
    return apply("add", recipe.shape, recipe.dtype, recipe, literal)


WORDS = apply("pack", (4, 1), "int32", source("levels"), argument=(4,))
HEADERS = apply("bits", (4, 3), "int32", apply("broadcast", (4, 3), "float32", source("scales")))


@pytest.mark.parametrize(
    ("recipe", "names"),
    [
        (apply("join", (4, 4), "int32", HEADERS, WORDS), {"scales", "levels"}),
        (plus(cast(source("signed"), "uint8"), 128), {"signed"}),
        (cast(source("half"), "float32"), {"half"}),
        (apply("unpack", (4, 16), "uint8", source("levels"), argument=(4,)), {"levels"}),
        (plus(source("whole"), 1.0), set()),
        (cast(cast(source("signed"), "int32"), "float32"), set()),
        (cast(source("whole"), "float16"), set()),
        (apply("slice", (2, 8), "float32", source("whole"), argument=(0, 0)), set()),
    ],
)
def test_what_is_said_to_be_recoverable_comes_back_bit_for_bit(recipe, names):
    assert recoverable(recipe) == names
    for name in names:
        back = recover(name, recipe, recipe.make(WEIGHTS))
        np.testing.assert_array_equal(back, WEIGHTS[name], strict=True)


@pytest.mark.parametrize(
    "recipe",
    [cast(source("whole"), "float16"), apply("bfloat16 pairs", (2, 8), "int32", source("whole"))],
)
def test_a_rounded_weight_packs_to_the_same_array_again(recipe):
    assert recoverable(recipe, rounded=True) == {"whole"}
    back = recover("whole", recipe, made := recipe.make(WEIGHTS))
    np.testing.assert_allclose(back, WEIGHTS["whole"], rtol=2**-8)
    np.testing.assert_array_equal(recipe.make({"whole": back}), made)
