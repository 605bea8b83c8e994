"""What systems do differently with files: who may write to them, locking, and replacing them."""

import contextlib
import os
import stat
import sys
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import ctypes
    import errno
    import msvcrt

    from tvm_ep.runtime.host.c_library import declare

    _is_private = declare("is_private", ctypes.c_bool, ctypes.c_wchar_p)
    _REPLACED = ".tvm-ep-replaced"

    def user_name() -> str:
        return os.environ.get("USERNAME", "")

    def is_private(path: Path, opened: BinaryIO | None = None) -> bool:
        return _is_private(str(path))  # while it is open, no other file can take its name

    def open_locked(path: Path) -> BinaryIO:
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT), "r+b")
        while True:
            try:
                msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                return file
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # it gives up after ten seconds
                    raise

    def remove(path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            path.chmod(stat.S_IWRITE)
            path.unlink()

    def replace(new: Path, path: Path) -> None:
        """Windows replaces no file that is read-only or mapped, but it lets one be renamed.

        The old file stays under a name of its own until a later call finds it no longer mapped.
        """
        try:
            new.replace(path)
        except PermissionError:
            if not path.is_file():
                raise
            aside = path.rename(path.with_name(f".{os.urandom(8).hex()}{_REPLACED}"))
            try:
                new.replace(path)
            except OSError:
                aside.rename(path)
                raise
            for old in path.parent.glob(f".*{_REPLACED}"):
                with contextlib.suppress(OSError):
                    remove(old)

else:
    import fcntl

    def user_name() -> str:
        """A text that tells this process's user from the others, and that may be part of a path."""
        return str(os.geteuid())

    def is_private(path: Path, opened: BinaryIO | None = None) -> bool:
        """Whether only this user could have written to a folder, or to a file that has been opened.

        Root's files count too: an image is often built as root and run as someone else.
        """
        status = os.stat(opened.fileno() if opened else path)
        return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022

    def open_locked(path: Path) -> BinaryIO:
        """Waits until no other process has that file locked. Closing the result frees the lock.

        So does the end of the process, however it ends, and a forked child does not inherit it.
        """
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")
        fcntl.lockf(file, fcntl.LOCK_EX)
        return file

    def remove(path: Path) -> None:
        """Deletes a file if it is there, even a read-only one."""
        path.unlink(missing_ok=True)

    def replace(new: Path, path: Path) -> None:
        """Renames a file over another, even one that is read-only or that some process maps."""
        new.replace(path)
