"""Showing a long compile on a terminal. Anywhere else we stay quiet."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tvm_ep.runtime.host.lock import forks_held_off

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[int, int], None] | None]:
    """Gives the compiler's callback, which takes the kernels done and their total."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return

    with forks_held_off():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    display = Progress(
        "tvm_ep: compiling",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,  # a refresh thread would make the compiler's forks unsafe
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = display.add_task("compile")
    start = time.monotonic()

    def update(done: int, total: int) -> None:
        display.update(task, completed=done, total=total)
        if time.monotonic() - start >= _QUIET_SECONDS:
            with forks_held_off():  # drawing imports, and takes the lock of standard error
                display.start()
                display.refresh()

    try:
        yield update
    finally:
        if display.live.is_started:
            display.stop()
