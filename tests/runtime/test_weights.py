import numpy as np

from tests.support import random
from tvm_ep.runtime.program import ALIGNMENT
from tvm_ep.runtime.recipe import Recipe
from tvm_ep.runtime.weights import Weight, pack, settle


def source(name, shape):
    return Recipe("source", shape, "float32", argument=(name,))


def transposed(recipe):
    return Recipe("transpose", recipe.shape[::-1], "float32", (recipe,), (1, 0))


def doubled(recipe):
    return Recipe("add", recipe.shape, "float32", (recipe, recipe))


def test_a_reversible_form_stands_for_the_original():
    original = random(3, 5)
    padded = Recipe("pad", (8, 4), "float32", (transposed(source("w", (3, 5))),))
    borrowed = original.copy()
    settled = settle({"w": Weight.of("w", borrowed)}, [padded])
    borrowed[...] = np.nan  # as when ORT frees it

    packed, later = pack([padded, doubled(source("w", (3, 5)))], settled, {})
    assert packed is settled["w"].array
    assert packed.ctypes.data % ALIGNMENT == later.ctypes.data % ALIGNMENT == 0
    np.testing.assert_array_equal(later, 2 * original)


def test_a_weight_with_no_reversible_form_is_kept_as_it_is():
    original = random(3, 5)
    settled = settle({"w": Weight.of("w", original)}, [doubled(source("w", (3, 5)))])
    assert not np.shares_memory(settled["w"].array, original)
    np.testing.assert_array_equal(settled["w"].array, original)


def test_a_tied_weight_that_was_saved_transposed_is_held_once():
    table = random(3, 5)
    weights = {"table": Weight.of("table", table), "head": Weight.of("head", table.T.copy())}
    recipes = [source("table", (3, 5)), transposed(source("head", (5, 3)))]
    first, second = pack(recipes, settle(weights, recipes), {})
    assert first is second


def test_equal_bytes_of_another_shape_or_type_are_not_confused():
    arrays = {"a": np.zeros((2, 3), "f"), "b": np.zeros((3, 2), "f"), "c": np.zeros((2, 3), "i")}
    settled = settle({name: Weight.of(name, array) for name, array in arrays.items()}, [])
    for name, array in arrays.items():
        assert (settled[name].array.shape, settled[name].array.dtype) == (array.shape, array.dtype)


def test_a_freed_weight_leaves_its_neighbours_intact():
    arrays = {name: random(3001) for name in "abc"}
    settled = settle({name: Weight.of(name, array) for name, array in arrays.items()}, [])
    del settled["b"]
    for name, weight in settled.items():
        np.testing.assert_array_equal(weight.array, arrays[name])
