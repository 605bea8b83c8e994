"""Frozen dataclasses as JSON records in an archive. A `bytes` field becomes a blob."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from tvm_ep.runtime.storage.archive import Archive, ArchiveWriter

T = TypeVar("T")
_Decoder = Callable[[Any, Archive], Any]


def save(value: Any, archive: ArchiveWriter) -> str:
    """Adds a dataclass to an archive, and returns the name of its record."""
    return archive.add_record(_encode(value, archive))


def load(kind: type[T], archive: Archive, name: str) -> T:
    return decode(kind, archive, archive.record(name))


def decode(kind: type[T], archive: Archive, fields: Any) -> T:
    return _decoder(kind)(fields, archive)  # type: ignore[arg-type]


def _encode(value: Any, archive: ArchiveWriter) -> Any:
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: _encode(getattr(value, name), archive) for name in names}
    if isinstance(value, tuple):
        return [_encode(item, archive) for item in value]
    if isinstance(value, bytes):
        return archive.add(value)
    return value.item() if hasattr(value, "item") else value  # NumPy's scalars are not JSON


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    """What reads a type from JSON: a dataclass, `tuple[X, ...]`, `bytes`, or scalars and unions."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return lambda fields, archive: kind(
            **{name: _decoder(hints[name])(value, archive) for name, value in fields.items()}
        )
    if typing.get_origin(kind) is tuple:
        item_kind = typing.get_args(kind)[0]
        return lambda items, archive: tuple(_decoder(item_kind)(item, archive) for item in items)
    if kind is bytes:
        return lambda name, archive: bytes(archive.blob(name))
    assert kind in (str, int, float, bool) or isinstance(kind, types.UnionType), kind
    return lambda value, archive: value
