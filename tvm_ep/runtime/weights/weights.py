"""A partition's weights: packed for its kernels, and recoverable for a later variant.

No weight is in memory twice. If some kernel takes it in a form that can be undone, that form stands
for the original. Otherwise the original is in a file, as is a table that kernels take unpacked.
"""

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_ep.runtime.host.lock import computed_once
from tvm_ep.runtime.program.recipe import Array, Recipe
from tvm_ep.runtime.storage.digest import digest
from tvm_ep.runtime.weights import store
from tvm_ep.runtime.weights.weight_files import MappedArray, write_to_file

_WORTH_A_FILE = 16 << 10  # bytes
_TABLE = 4 << 20  # bytes, from which an unpacked weight is likely to be only looked up

_written: weakref.WeakValueDictionary[str, MappedArray] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight, held as what the reversible recipe `form` makes of it."""

    form: Recipe
    array: Array
    known_identity: str = ""
    file: MappedArray | None = None  # that the array is mapped from

    @classmethod
    def of(cls, name: str, array: Array, file: MappedArray | None = None) -> "Weight":
        """As the model has it. This copies nothing, so the array may be a view of ORT's memory."""
        form = Recipe("source", array.shape, array.dtype.name, argument=(name,))
        return cls(form, file.array if file else array, file=file)

    @computed_once
    def identity(self) -> str:
        """Equal only for equal weights. It reads them whole, so is not asked of a mapped table."""
        if self.known_identity:
            return self.known_identity
        identity = digest(self.array.dtype.name, self.original())
        self.drop_pages()
        return identity

    def original(self) -> Array:
        if self.file:
            self.file.require_unchanged()
        return self.form.undo(self.array)

    def drop_pages(self) -> None:
        if self.file:
            self.file.drop_pages()


def settle(
    weights: Mapping[str, Weight], recipes: Sequence[Recipe], folders: Sequence[Path] = ()
) -> dict[str, Weight]:
    """The same weights, no longer borrowed, and where possible in a form that the recipes ask for.

    Those that are better off in a file, and have none, get one in the first folder with room.
    """
    settled, forms = {}, {}
    for name, (form, is_for_a_file) in _forms(weights, recipes).items():
        if is_for_a_file and (filed := _filed(weights[name], form, folders)):
            settled[name] = filed
        else:
            forms[name] = form
    arrays = store.fetch(_request(form, weights) for form in forms.values())
    for (name, form), array in zip(forms.items(), arrays, strict=True):
        settled[name] = Weight(form, array, weights[name].identity)
    return {name: settled[name] for name in weights}


def set_aside(
    weights: Mapping[str, Weight], recipes: Sequence[Recipe], folders: Sequence[Path]
) -> dict[str, Weight]:
    """The same weights, no longer borrowed, in as little memory as may be. Settle them later."""
    aside, others = {}, {}
    for name, (form, is_for_a_file) in _forms(weights, recipes).items():
        weight = weights[name]
        is_shared = not is_for_a_file and store.has(_request(form, weights).key)
        if not is_shared and (filed := _filed(weight, weight.form, folders)):
            aside[name] = filed
        else:
            others[name] = weight
    aside |= settle(others, recipes)
    return {name: aside[name] for name in weights}


def pack(
    recipes: Sequence[Recipe], settled: Mapping[str, Weight], borrowed: Mapping[str, Weight]
) -> list[Array]:
    """What each recipe makes. A borrowed table is not copied, so must outlive the results."""
    arrays = {w.form: w.array for w in settled.values() if not w.file or _suits_a_file(w.form)}
    arrays |= {w.form: w.array for w in borrowed.values() if _suits_a_file(w.form)}
    for recipe in recipes:
        if (whole := _stored_form(recipe)) in arrays:
            arrays.setdefault(recipe, arrays[whole].reshape(recipe.shape))
    missing = [recipe for recipe in dict.fromkeys(recipes) if recipe not in arrays]
    weights = {**settled, **borrowed}
    made = store.fetch(_request(recipe, weights) for recipe in missing)
    arrays.update(zip(missing, made, strict=True))
    return [arrays[recipe] for recipe in recipes]


def _forms(
    weights: Mapping[str, Weight], recipes: Sequence[Recipe]
) -> dict[str, tuple[Recipe, bool]]:
    """The form in which to keep each weight, and whether a file is the place for it."""
    asked = defaultdict(list)
    for recipe in recipes:
        if recipe.is_reversible:
            asked[next(recipe.sources())].append(_stored_form(recipe))
    forms = {}
    for name, weight in weights.items():
        form = max(asked[name], key=_suits_a_file, default=weight.form)
        forms[name] = form, not asked[name] or _suits_a_file(form)
    return forms


def _stored_form(recipe: Recipe) -> Recipe:
    """A mapped array serves all its reshapes. Other recipes are left as they are."""
    whole = recipe
    while whole.step == "reshape":
        whole = whole.operands[0]
    return whole if _suits_a_file(whole) else recipe


def _suits_a_file(form: Recipe) -> bool:
    is_table = form.step == "source" and store.nbytes(form.shape, form.dtype) >= _TABLE
    return is_table or form.step == "rarely_read"


def _filed(weight: Weight, form: Recipe, folders: Sequence[Path]) -> Weight | None:
    """The weight in that form and in a file, unless it is too small or no folder will do."""
    if weight.file and weight.form == form:
        return weight
    if weight.array.nbytes < _WORTH_A_FILE or not folders:
        return None
    weights = {next(form.sources()): weight}
    key = _request(form, weights).key
    file = _written.get(key) or write_to_file(form.make(_Originals(weights)), folders)
    if file is None:
        return None
    _written[key] = file
    weight.drop_pages()
    return Weight(form, file.array, weight.identity, file)


def _request(recipe: Recipe, weights: Mapping[str, Weight]) -> store.Request:
    def drop_pages() -> None:
        for name in set(recipe.sources()):
            weights[name].drop_pages()

    key = digest(repr(_by_content(recipe, weights)))
    make = functools.partial(recipe.make, _Originals(weights))
    return store.Request(key, recipe.shape, recipe.dtype, make, drop_pages)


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
        return self._weights[name].original()

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
