"""The disk cache. It holds native code, so it reads only what its owner alone could have written.

It is never the reason for a failure: a damaged entry is made again, and a folder that cannot be
used costs a warning.
"""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import platformdirs

from tvm_ep.errors import OptionError
from tvm_ep.runtime.host import files
from tvm_ep.runtime.host.lock import ProcessLock
from tvm_ep.runtime.storage import atomic, records
from tvm_ep.runtime.storage.archive import Archive, ArchiveWriter, FormatError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DEFAULT_LIMIT_MB = 1024
_ENTRIES = "entries"  # a folder of our own, so that we set its mode and may delete from it
_SUFFIX = ".tvmep"
_ABANDONED_SECONDS = 3600  # after which a draft must be a killed writer's

_turns: dict[str, ProcessLock] = {}


@dataclass(frozen=True)
class CacheInfo:
    folder: Path
    entries: int
    bytes: int
    limit_bytes: int


def info(cache_dir: str | os.PathLike[str] | None = None) -> CacheInfo:
    folder = _resolve(cache_dir)
    sizes = [status.st_size for _, status in _files(folder / _ENTRIES, _SUFFIX)]
    return CacheInfo(folder, len(sizes), sum(sizes), _limit_bytes())


def clear(cache_dir: str | os.PathLike[str] | None = None) -> CacheInfo:
    """Deletes every entry, and says what was there. Live sessions are not affected."""
    before = info(cache_dir)
    for path, _ in _files(before.folder / _ENTRIES, _SUFFIX):
        path.unlink(missing_ok=True)
    _delete_abandoned_drafts(before.folder / _ENTRIES)
    return before


class Cache:
    """Maps keys to frozen dataclasses."""

    def __init__(self, cache_dir: Path | None = None) -> None:
        self._folder = _resolve(cache_dir) / _ENTRIES
        self._limit = _limit_bytes()
        self._warned = False

    def get_or_make(self, key: str, kind: type[T], make: Callable[[], T]) -> T:
        """A key's value. Of several processes that miss at once, one makes it and the rest wait."""
        if not self._limit or not self._prepare_folder():
            return make()
        with contextlib.suppress(FormatError):
            if (value := self._read(key, kind)) is not None:
                return value

        with self._locked(key):
            try:
                value = self._read(key, kind)
            except FormatError as error:
                logger.warning("rebuilding the cache entry %s, as %s", self._path(key), error)
                value = None
            if value is None:
                value = make()
                self._write(key, value)
            return value

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{_SUFFIX}"

    def _prepare_folder(self) -> bool:
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if files.is_private(self._folder):
                return True
            self._warn("other users could write to it")
        except OSError as error:
            self._warn(error.strerror)
        return False

    def _read(self, key: str, kind: type[T]) -> T | None:
        try:
            with self._path(key).open("rb") as file:
                if not files.is_private(self._path(key), file):
                    raise FormatError("other users could write to it")
                archive = Archive(memoryview(file.read()))
        except OSError:
            return None
        if not isinstance(archive.root, dict) or archive.root.get("key") != key:
            raise FormatError("it holds another entry")
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # the least recently used go first
        return records.load(kind, archive, archive.root["record"])

    def _write(self, key: str, value: object) -> None:
        archive = ArchiveWriter()
        root = {"key": key, "record": records.save(value, archive)}
        try:
            with atomic.replacing(self._path(key), mode=0o600) as file:
                archive.write(file, root)
            self._evict()
        except OSError as error:
            self._warn(error.strerror)

    def _evict(self) -> None:
        total = 0
        entries = _files(self._folder, _SUFFIX)
        for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
            total += status.st_size
            if total > self._limit:
                path.unlink(missing_ok=True)
        _delete_abandoned_drafts(self._folder)

    @contextlib.contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        """Keeps others from making the same entry meanwhile. That only saves work, so may fail."""
        path = self._folder / f"{key[:2]}.lock"  # keys share 256, so that none has to be deleted
        # The file's lock is the whole process's, so threads take turns at it.
        with _turns.setdefault(path.name, ProcessLock()), contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(files.open_locked(path))
            yield

    def _warn(self, cause: str | None) -> None:
        if not self._warned:
            logger.warning(
                "cannot use the cache folder %s (%s), so the next start will compile again; "
                "set cache_dir or TVM_EP_CACHE_DIR",
                *(self._folder, cause),
            )
        self._warned = True


def _resolve(cache_dir: str | os.PathLike[str] | None) -> Path:
    folder = cache_dir or os.environ.get("TVM_EP_CACHE_DIR", "").strip()
    try:
        return Path(folder or platformdirs.user_cache_dir("tvm-ep")).expanduser().absolute()
    except RuntimeError:  # a container may have no home folder
        return Path(tempfile.gettempdir(), f"tvm-ep-{files.user_name()}")


def _limit_bytes() -> int:
    text = os.environ.get("TVM_EP_CACHE_LIMIT_MB", "").strip() or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise OptionError(f"TVM_EP_CACHE_LIMIT_MB is {text!r}; set it to a whole number")
    return int(text) * 10**6


def _files(folder: Path, suffix: str) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob(f"*{suffix}"):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            yield path, path.stat()


def _delete_abandoned_drafts(folder: Path) -> None:
    for path, status in _files(folder, atomic.DRAFT_SUFFIX):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
