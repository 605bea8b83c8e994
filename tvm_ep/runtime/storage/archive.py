"""The one file format, of cache entries and context payloads. docs/formats.md describes it.

An archive is a set of blobs, each named by its digest and aligned for mapping.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import xxhash

from tvm_ep.errors import FormatError
from tvm_ep.runtime.program.program import ALIGNMENT
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.digest import as_bytes, digest

FORMAT_VERSION = 3
"""Covers all that is stored: this layout, the records, and what recipes' operations mean."""

_MAGIC = b"TVMEP\r\n\0"
_HEADER = struct.Struct("<8sQQQ32s")  # magic, version, the file's size, the index's, its seal
_SEAL = struct.Struct("<QQ16x")  # the index's number of rows, and its checksum
_ROW = struct.Struct("<32sQQQ")  # a blob's name, offset, size and checksum

_checksum = xxhash.xxh64_intdigest  # simple enough for the C reader


class ArchiveWriter:
    """Collects blobs, equal ones once. It keeps references to them, not copies."""

    def __init__(self) -> None:
        self._blobs: dict[str, memoryview] = {}

    def add(self, data: bytes | Array) -> str:
        view = as_bytes(data)
        self._blobs.setdefault(name := digest(view), view)
        return name

    def add_record(self, record: Any) -> str:
        return self.add(json.dumps(record, separators=(",", ":")).encode())

    def write(self, file: BinaryIO, root: Any = None) -> None:
        """Writes the archive. `root` goes into its index, for a reader who knows no blob's name."""
        places = dict(self._places())
        rows = (
            _ROW.pack(name.encode(), *places[name], _checksum(self._blobs[name]))
            for name in sorted(places)
        )
        index = b"".join(rows) + json.dumps(root).encode()
        end = max((offset + size for offset, size in places.values()), default=_HEADER.size)
        seal = _seal(index, len(places), FORMAT_VERSION)
        file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, end + len(index), len(index), seal))
        position = _HEADER.size
        for name, (offset, length) in places.items():
            file.write(bytes(offset - position))
            file.write(self._blobs[name])
            position = offset + length
        file.write(index)

    def _places(self) -> Iterator[tuple[str, tuple[int, int]]]:
        offset = _HEADER.size
        for name, blob in self._blobs.items():
            offset += -offset % ALIGNMENT
            yield name, (offset, len(blob))
            offset += len(blob)


class Archive:
    """An archive, read in place. A blob is checked against its name before anyone sees it."""

    def __init__(self, data: memoryview) -> None:
        if not _MAGIC.startswith(bytes(data[: len(_MAGIC)])):
            raise FormatError("it was not written by tvm_ep")
        if len(data) < _HEADER.size:
            raise FormatError(f"it is cut short, at {len(data)} bytes")
        _, version, size, index_size, seal = _HEADER.unpack_from(data)
        if version > FORMAT_VERSION:
            raise FormatError(
                f"it has the newer format {version}, and this tvm_ep reads format "
                f"{FORMAT_VERSION}; upgrade tvm_ep"
            )
        if len(data) < size:
            raise FormatError(f"it is cut short, at {len(data)} of {size} bytes")
        index, count = data[size - index_size : size], _SEAL.unpack(seal)[0]
        expected = _seal(index, count, version) if version > 1 else digest(index).encode()
        if version < 1 or (size, seal) != (len(data), expected):
            raise FormatError("it was altered: its header does not match its index")

        self.version: int = version
        self._data = data
        self._checked: set[str] = set()
        try:
            self._places, self.root = _read_index(bytes(index), version, count)
        except (ValueError, LookupError, TypeError, struct.error, RecursionError):
            raise FormatError("it was altered: its index cannot be read") from None

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def blob(self, name: str) -> memoryview:
        offset, size = self._places[name]
        blob = self._data[offset : offset + size]
        if name not in self._checked and digest(blob) != name:
            raise FormatError(f"it was altered: the {size} bytes at {offset} fail their checksum")
        self._checked.add(name)
        return blob

    def record(self, name: str) -> Any:
        return json.loads(bytes(self.blob(name)))


def _seal(index: bytes | memoryview, count: int, version: int) -> bytes:
    return _SEAL.pack(count, _checksum(index) ^ count ^ ((version - 2) << 32))


def _read_index(index: bytes, version: int, count: int) -> tuple[dict[str, Any], Any]:
    """Each blob's offset and size, and the root."""
    if version == 1:
        fields = json.loads(index)
        return fields["blobs"], fields["root"]
    rows = _ROW.iter_unpack(index[: count * _ROW.size])
    places = {name.decode(): (offset, size) for name, offset, size, _ in rows}
    return places, json.loads(index[count * _ROW.size :])
