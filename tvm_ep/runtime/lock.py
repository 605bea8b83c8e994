"""A lock that a forked child never finds held."""

import os
import threading


class ProcessLock:
    """A child gets a lock of its own, since the thread that held its parent's is gone."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._by_process[os.getpid()].release()
