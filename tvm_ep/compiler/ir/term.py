"""The base of sizes and expressions: immutable trees in which equal terms are one object."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_NO_AXES: frozenset[Any] = frozenset()
_MOST_REMEMBERED = 1 << 15  # results of each function
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000

_memos: list[Any] = []
_serials = itertools.count()
_known: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Term:
    """`args` holds subterms and plain values. `axes` are the loop axes that it depends on."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args
        self.serial = next(_serials)
        axes, depth = _NO_AXES, 0
        for arg in args:
            if isinstance(arg, Term):
                axes = axes | arg.axes if axes else arg.axes
                depth = arg.depth if arg.depth > depth else depth
        self.axes: frozenset[Any] = axes
        self.depth: int = depth + 1

    def rebuild(self, args: tuple[Any, ...]) -> Any:
        """The same operation on other arguments, simplified anew."""
        raise NotImplementedError


def interned(key: Hashable, make: Callable[[], T]) -> T:
    term = _known.get(key)
    if term is None:
        term = _known.setdefault(key, make())
    return term


def remembered(function: F) -> F:
    """Keeps a pure function's results for a compile, whose equal layers ask the same questions."""
    _memos.append(functools.lru_cache(_MOST_REMEMBERED, typed=True)(function))
    return cast(F, _memos[-1])


@contextlib.contextmanager
def making_many_terms() -> Iterator[None]:
    """Surrounds a compile. Python's collector would keep searching its many small objects."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _ALLOCATIONS_BETWEEN_COLLECTIONS), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
        for memo in _memos:
            memo.cache_clear()


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    is_dataclass = dataclasses.is_dataclass(kind)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_dataclass else ()


def parts(value: Any) -> tuple[Any, ...]:
    """What lies directly inside a term, a tuple or a dataclass such as a kernel."""
    if isinstance(value, Term):
        return value.args
    if isinstance(value, tuple):
        return value
    names = _field_names(cast(Hashable, type(value)))
    return tuple([getattr(value, name) for name in names]) if names else ()


def walk(value: Any, enter: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Each distinct term in a value, parents first, skipping the insides that `enter` refuses."""
    seen: set[Term] = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Term):
            if item in seen:
                continue
            seen.add(item)
            yield item
            if enter is None or enter(item):
                pending += item.args[::-1]
        elif type(item) not in (int, str):
            pending += parts(item)[::-1]


def find(kind: type[T], value: Any) -> list[T]:
    """Each distinct term of one kind in a value, parents first."""
    return [term for term in walk(value) if isinstance(term, kind)]


def rewrite(value: T, replace: Callable[[Any, Callable[[Any], Any]], Any]) -> T:
    """Rebuilds a value from the top down.

    `replace(term, visit)` gives a term's replacement, or None to rewrite its arguments instead.
    """
    done: dict[Term, Any] = {}

    def visit(item: Any) -> Any:
        if not isinstance(item, Term):
            if type(item) in (int, str):
                return item
            if isinstance(item, tuple):
                return tuple(map(visit, item))
            return type(item)(*map(visit, fields)) if (fields := parts(item)) else item
        if item not in done:
            new = replace(item, visit)
            if new is None:
                args = tuple(map(visit, item.args))
                same = all(map(operator.is_, args, item.args))
                new = item if same else item.rebuild(args)
            done[item] = new
        return done[item]

    return visit(value)


def replace_terms(value: T, replacements: Mapping[Any, Any]) -> T:
    return rewrite(value, lambda term, _: replacements.get(term))


def substitute(value: T, axes: Mapping[Any, Any]) -> T:
    """Puts indices in the place of loop axes."""
    return rewrite(value, lambda term, _: term if term.axes.isdisjoint(axes) else axes.get(term))
