"""Writing a file so that it is there whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".draft"


@contextlib.contextmanager
def drafting(folder: Path, mode: int = 0o666) -> Iterator[tuple[Path, BinaryIO]]:
    """A new hidden file, which is deleted unless the block renames it."""
    draft = folder / f".{os.urandom(8).hex()}{DRAFT_SUFFIX}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield draft, file
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the path's place on success. Whoever has the old one open keeps it."""
    with drafting(path.parent, mode) as (draft, file):
        yield file
        file.close()
        draft.replace(path)
