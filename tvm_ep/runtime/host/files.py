"""What systems do differently with files: who may write to them, and locking them."""

import fcntl
import os
from typing import BinaryIO


def user_name() -> str:
    """A text that tells this process's user from the others, and that may be part of a path."""
    return str(os.geteuid())


def is_private(path: os.PathLike[str], opened: BinaryIO | None = None) -> bool:
    """Whether only this user could have written to a folder, or to a file that has been opened.

    Root's files count too: an image is often built as root and run as someone else.
    """
    status = os.stat(opened.fileno() if opened else path)
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def open_locked(path: os.PathLike[str]) -> BinaryIO:
    """Waits until no other process has that file locked. Closing the result frees the lock.

    So does the end of the process, however it ends, and a forked child does not inherit it.
    """
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")
    fcntl.lockf(file, fcntl.LOCK_EX)
    return file
