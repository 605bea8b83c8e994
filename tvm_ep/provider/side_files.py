"""Naming and writing the .bin files of context models, so that none that exists is ever lost."""

import filecmp
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tvm_ep.errors import TvmEpError
from tvm_ep.runtime.host.lock import ProcessLock
from tvm_ep.runtime.storage import atomic
from tvm_ep.runtime.storage.archive import ArchiveWriter

_READ_ONLY = 0o444  # sessions map the file, so nothing should write into it


def names_for(stem: str) -> Iterator[str]:
    """The names that a model's .bin may take, the usual one first."""
    yield f"{stem}_tvm.bin"
    yield from (f"{stem}_tvm_{number}.bin" for number in itertools.count(2))


class SideFile:
    """A .bin that is being put together."""

    def __init__(self, folder: Path, stem: str, name: str = "") -> None:
        """If it is given a name, models may point to it before it is written."""
        self.folder, self.name = folder, name
        self.archive = ArchiveWriter()
        self._stem = stem

    def write(self) -> None:
        """Writes it under its name, or else under the first that is free or has equal content."""
        names = [self.name] if self.name else names_for(self._stem)
        try:
            with atomic.drafting(self.folder, _READ_ONLY) as (draft, file):
                self.archive.write(file)
                file.close()
                taken = next((name for name in names if _publish(draft, self.folder / name)), None)
        except OSError as error:
            path = self.folder / (self.name or _free_name(self.folder, self._stem))
            raise TvmEpError(f"cannot write {path}: {error.strerror}") from error
        if taken is None:
            raise TvmEpError(
                f"cannot write {self.folder / self.name}: another program has taken that name "
                "since the group began; make the group again"
            )
        self.name = taken


def _publish(draft: Path, path: Path) -> bool:
    try:
        path.touch(exist_ok=False)  # only one writer can win the name
    except FileExistsError:
        return path.is_file() and filecmp.cmp(draft, path, shallow=False)
    draft.replace(path)
    return True


def _free_name(
    folder: Path, stem: str, is_promised: Callable[[str], bool] = lambda _: False
) -> str:
    names = names_for(stem)
    return next(n for n in names if not os.path.lexists(folder / n) and not is_promised(n))


_groups: dict[str, dict[Path, SideFile]] = {}
"""The groups of `ep.share_ep_contexts` that wait for their last model. Each has a file in each of
its folders. ORT's options know one group at a time, whose key is empty."""

_lock = ProcessLock()


def join_group(key: str, folder: Path, stem: str, name: str = "") -> SideFile:
    def is_promised(name: str) -> bool:
        return any(folder in group and group[folder].name == name for group in _groups.values())

    with _lock:
        group = _groups.setdefault(key, {})
        if folder not in group:
            group[folder] = SideFile(folder, stem, name or _free_name(folder, stem, is_promised))
        return group[folder]


def write_group(key: str) -> None:
    with _lock:
        group = _groups.get(key, {})
        for folder in list(group):
            if folder.is_dir():  # or else its models are gone too
                group[folder].write()
            del group[folder]
        abandon_group(key)


def abandon_group(key: str) -> None:
    with _lock:
        _groups.pop(key, None)
