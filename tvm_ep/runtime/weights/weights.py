"""A partition's weights: packed for its kernels, and recoverable for a later variant.

If some kernel takes a weight in a form that can be undone, that form stands for the original.
Otherwise the original stays in the model's external data or, failing that, in memory. No weight is
ever written to a disk.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm_ep.runtime.host.lock import computed_once
from tvm_ep.runtime.program.recipe import ANY_LENGTH, Array, Recipe
from tvm_ep.runtime.storage.digest import digest
from tvm_ep.runtime.weights import store, unpacking
from tvm_ep.runtime.weights.external_data import MappedArray

_TABLE = 4 << 20  # bytes, from which an unpacked weight is likely to be only looked up


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight, held as the array that the recipe `form` makes. It can be recovered from that."""

    name: str
    form: Recipe
    array: Array
    known_identity: str = ""
    file: MappedArray | None = None  # the external data that the array is mapped from

    @classmethod
    def of(cls, name: str, array: Array, file: MappedArray | None = None) -> "Weight":
        """A weight as the model has it. Nothing is copied, so it may be a view of ORT's memory."""
        form = Recipe("source", array.shape, array.dtype.name, argument=(name,))
        return cls(name, form, file.array if file else array, file=file)

    @computed_once
    def identity(self) -> str:
        """A digest that only equal weights share. It reads all, so is not asked of a table."""
        if self.known_identity:
            return self.known_identity
        identity = digest(self.array.dtype.name, self.original())
        self.drop_pages()
        return identity

    def original(self) -> Array:
        if self.file:
            self.file.require_unchanged()
        return unpacking.recover(self.name, self.form, self.array)

    def drop_pages(self) -> None:
        if self.file:
            self.file.drop_pages()


def settle(
    weights: Mapping[str, Weight], recipes: Sequence[Recipe], *, exactly: bool = False
) -> dict[str, Weight]:
    """The same weights, no longer borrowed, and where possible in a form that the recipes ask for.

    A weight that the recipes only round to 16 bits is kept rounded, unless `exactly` is set.
    """
    readers = defaultdict(list)
    for recipe in recipes:
        for name in set(recipe.sources()):
            readers[name].append(_whole_table(recipe))
    forms = {name: _form_to_keep(each, readers[name], exactly) for name, each in weights.items()}
    packed = {name: form for name, form in forms.items() if form}
    arrays = store.fetch(_request(form, weights) for form in packed.values())

    settled = dict(weights)
    for (name, form), array in zip(packed.items(), arrays, strict=True):
        identity = weights[name].identity
        if name not in unpacking.recoverable(form):  # no other session may take it for exact
            identity = _request(form, weights).key + name
        settled[name] = Weight(name, form, array, identity)
    return settled


def pack(
    recipes: Sequence[Recipe], settled: Mapping[str, Weight], borrowed: Mapping[str, Weight]
) -> list[Array]:
    """What each recipe makes. A borrowed table is not copied, so must outlive the results."""
    arrays = {w.form: w.array for w in settled.values() if not w.file or _is_table(w.form)}
    arrays |= {w.form: w.array for w in borrowed.values() if _is_table(w.form)}
    for recipe in recipes:
        if (whole := _whole_table(recipe)) in arrays:
            arrays.setdefault(recipe, arrays[whole].reshape(recipe.shape))
    missing = [recipe for recipe in dict.fromkeys(recipes) if recipe not in arrays]
    weights = {**settled, **borrowed}
    made = store.fetch(_request(recipe, weights) for recipe in missing)
    arrays.update(zip(missing, made, strict=True))
    return [arrays[recipe] for recipe in recipes]


def _form_to_keep(weight: Weight, readers: Sequence[Recipe], exactly: bool) -> Recipe | None:
    """The form in which memory should hold a weight, or None if its file serves better."""
    exact = [recipe for recipe in readers if weight.name in unpacking.recoverable(recipe)]
    if weight.file and (not exact or any(map(_is_table, exact))):
        return None
    if exact:
        return exact[0]
    all_round = all(weight.name in unpacking.recoverable(each, rounded=True) for each in readers)
    return readers[0] if readers and all_round and not exactly else weight.form


def _whole_table(recipe: Recipe) -> Recipe:
    """The table of which a recipe is only a reshape, or else the recipe itself."""
    whole = recipe
    while whole.step == "reshape":
        whole = whole.operands[0]
    return whole if _is_table(whole) else recipe


def _is_table(form: Recipe) -> bool:
    return form.step == "source" and store.nbytes(form.shape, form.dtype) >= _TABLE


def _request(recipe: Recipe, weights: Mapping[str, Weight]) -> store.Request:
    def drop_pages() -> None:
        for name in set(recipe.sources()):
            weights[name].drop_pages()

    key = digest(repr(_by_content(recipe, weights)))
    fill = functools.partial(recipe.fill, _Originals(weights))
    is_open = recipe.shape == ANY_LENGTH
    shape = weights[next(recipe.sources())].array.shape if is_open else recipe.shape
    return store.Request(key, shape, recipe.dtype, fill, drop_pages)


def _by_content(recipe: Recipe, weights: Mapping[str, Weight]) -> tuple[object, ...]:
    """The recipe's fields, with each weight's identity in place of its name."""
    is_source = recipe.step == "source"
    argument = weights[str(recipe.argument[0])].identity if is_source else recipe.argument
    operands = [_by_content(operand, weights) for operand in recipe.operands]
    return recipe.step, recipe.shape, recipe.dtype, operands, argument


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
