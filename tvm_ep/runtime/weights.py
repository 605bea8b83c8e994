"""A partition's weights: packed for its kernels, and recoverable for a later variant.

No weight is kept twice. If some kernel takes it in a form that can be undone, that form stands for
the original.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm_ep.runtime import store
from tvm_ep.runtime.digest import digest
from tvm_ep.runtime.recipe import Array, Recipe


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight, held as what the reversible recipe `form` makes of it."""

    form: Recipe
    array: Array
    identity: str  # equal only for equal weights

    @classmethod
    def of(cls, name: str, array: Array) -> "Weight":
        """As the model has it. This copies nothing, so the array may be a view of ORT's memory."""
        form = Recipe("source", array.shape, array.dtype.name, argument=(name,))
        return cls(form, array, digest(array.dtype.name, array))


def settle(weights: Mapping[str, Weight], recipes: Sequence[Recipe]) -> dict[str, Weight]:
    """The same weights in the store's memory, where possible in a form that the recipes ask for."""
    forms = {name: weight.form for name, weight in weights.items()}
    for recipe in reversed(recipes):
        if recipe.is_reversible and (name := next(recipe.sources())) in forms:
            forms[name] = recipe
    arrays = store.fetch(_request(form, weights) for form in forms.values())
    return {
        name: Weight(form, array, weights[name].identity)
        for (name, form), array in zip(forms.items(), arrays, strict=True)
    }


def pack(
    recipes: Sequence[Recipe], settled: Mapping[str, Weight], borrowed: Mapping[str, Weight]
) -> list[Array]:
    """What each recipe makes. No result is a view of a borrowed weight."""
    arrays = {weight.form: weight.array for weight in settled.values()}
    missing = [recipe for recipe in dict.fromkeys(recipes) if recipe not in arrays]
    weights = {**settled, **borrowed}
    made = store.fetch(_request(recipe, weights) for recipe in missing)
    arrays.update(zip(missing, made, strict=True))
    return [arrays[recipe] for recipe in recipes]


def _request(recipe: Recipe, weights: Mapping[str, Weight]) -> store.Request:
    key = digest(repr(_by_content(recipe, weights)))
    make = functools.partial(recipe.make, _Originals(weights))
    return store.Request(key, recipe.shape, recipe.dtype, make)


def _by_content(recipe: Recipe, weights: Mapping[str, Weight]) -> Recipe:
    """The recipe with each weight's identity in place of its name."""
    if recipe.step == "source":
        return dataclasses.replace(recipe, argument=(weights[str(recipe.argument[0])].identity,))
    operands = tuple(_by_content(operand, weights) for operand in recipe.operands)
    return dataclasses.replace(recipe, operands=operands)


class _Originals(Mapping[str, Array]):
    """Undoes a weight's form only when it is asked for, as that may copy."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Array:
        return self._weights[name].form.undo(self._weights[name].array)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
