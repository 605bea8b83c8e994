"""A child process that runs functions, so that a crash or a hang costs one call.

multiprocessing would import the caller's main script again, and its pools cannot stop one call.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tvm_ep.errors import TvmEpError
from tvm_ep.runtime.host import processes

Result = TypeVar("Result")

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    f"from {__name__} import _serve; _serve(int(sys.argv[2]))"
)


class WorkerLostError(TvmEpError):
    """The worker crashed or ran out of time. The next call starts another."""


class Worker:
    def __init__(self) -> None:
        self._child: processes.Child | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def call(
        self, function: Callable[..., Result], *arguments: Any, timeout_s: float | None = None
    ) -> Result:
        """Return or raise what `function` does in the worker. It must be importable."""
        process, connection = self._child = self._child or _start()
        try:
            connection.send((function, arguments))
            if not connection.poll(timeout_s):
                raise WorkerLostError(f"no answer within {timeout_s:.0f} s")
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise WorkerLostError(f"the process {processes.fate(process.returncode)}") from None
        except BaseException:  # a late answer must not be taken for the next call's
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._child is not None:
            (process, connection), self._child = self._child, None
            connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)  # an idle worker ends by itself, and cleans up
            process.kill()
            process.wait()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start() -> processes.Child:
    return processes.start_connected([sys.executable, "-c", _BOOTSTRAP, json.dumps(sys.path)])


def _serve(number: int) -> None:
    connection = processes.connect_to_parent(number)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            try:
                result = function(*arguments)
            except Exception as error:
                connection.send((None, _portable(error)))
            else:
                connection.send((result, None))


def _portable(error: Exception) -> Exception:
    """Exceptions from native libraries do not all survive pickling."""
    ours = isinstance(error, TvmEpError)
    return type(error)(str(error)) if ours else TvmEpError(f"{type(error).__name__}: {error}")
