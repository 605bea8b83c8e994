"""Writing a file so that it is there whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tvm_ep.runtime.host import files

DRAFT_SUFFIX = ".draft"


@contextlib.contextmanager
def drafting(folder: Path, mode: int = 0o666) -> Iterator[tuple[Path, BinaryIO]]:
    """A new hidden file, which is deleted unless the block renames it."""
    draft = folder / f".{os.urandom(8).hex()}{DRAFT_SUFFIX}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield draft, file
    finally:
        files.remove(draft)


@contextlib.contextmanager
def drafting_folder(parent: Path) -> Iterator[Path]:
    """A new hidden folder, which is deleted afterwards with the files that are still in it.

    The library's temporary folder would not do: on Windows its files stay private when moved out.
    """
    (folder := parent / f".tvm-ep-{os.urandom(8).hex()}").mkdir()
    try:
        yield folder
    finally:
        for path in list(folder.iterdir()):
            files.remove(path)
        folder.rmdir()


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the path's place on success. Whoever has the old one open keeps it."""
    with drafting(path.parent, mode) as (draft, file):
        yield file
        file.close()
        files.replace(draft, path)
