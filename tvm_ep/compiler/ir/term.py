"""The base of sizes and expressions: immutable trees in which equal terms are one object."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_serials = itertools.count()
_known: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Term:
    """`args` holds subterms and plain values. `axes` are the loop axes that it depends on."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args
        self.serial = next(_serials)
        inner = [arg for arg in args if isinstance(arg, Term)]
        self.axes: frozenset[Any] = frozenset().union(*(arg.axes for arg in inner))
        self.depth: int = 1 + max((arg.depth for arg in inner), default=0)

    def rebuild(self, args: tuple[Any, ...]) -> Any:
        """The same operation on other arguments, simplified anew."""
        raise NotImplementedError


def interned(key: Hashable, make: Callable[[], T]) -> T:
    term = _known.get(key)
    if term is None:
        term = _known.setdefault(key, make())
    return term


def parts(value: Any) -> tuple[Any, ...]:
    """What lies directly inside a term, a tuple or a dataclass such as a kernel."""
    if isinstance(value, Term):
        return value.args
    if isinstance(value, tuple):
        return value
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return ()


def walk(value: Any, enter: Callable[[Any], bool] = lambda term: True) -> Iterator[Any]:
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
            if not enter(item):
                continue
        pending.extend(reversed(parts(item)))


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
            if isinstance(item, tuple):
                return tuple(map(visit, item))
            return type(item)(*map(visit, parts(item))) if parts(item) else item
        if item not in done:
            new = replace(item, visit)
            if new is None:
                args = tuple(map(visit, item.args))
                same = all(a is b for a, b in zip(args, item.args, strict=True))
                new = item if same else item.rebuild(args)
            done[item] = new
        return done[item]

    return visit(value)


def replace_terms(value: T, replacements: Mapping[Any, Any]) -> T:
    return rewrite(value, lambda term, _: replacements.get(term))


def substitute(value: T, axes: Mapping[Any, Any]) -> T:
    """Puts indices in the place of loop axes."""
    return rewrite(value, lambda term, _: term if term.axes.isdisjoint(axes) else axes.get(term))
