"""Trials run in a worker process, so that a candidate that crashes or hangs costs only itself."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from tvm_ep.measure.worker import Worker
from tvm_ep.tuning.bench import Assignment, Baseline, Bench, Job, Measurement, Space
from tvm_ep.tuning.errors import Errors

Result = TypeVar("Result")


class Trials:
    """The parent's handle. After a crash, the next call builds the baseline again."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._worker = Worker()
        self.timeout_s: float | None = None

    def start(self, **changes: Any) -> Baseline:
        """It may be called again, with changes to the job's fields."""
        self._job = dataclasses.replace(self._job, **changes)
        return self._worker.call(_start, self._job)

    def build(self, candidates: Assignment) -> None:
        """Raises `TvmEpError` if they do not compile, crash, hang, or give other answers."""
        self._call(Bench.build, candidates)

    def time(self, rounds: int, over_float32: bool = False) -> dict[str, Measurement]:
        """A new measurement of what was last built, for each workload and the whole model."""
        return self._call(Bench.measure, rounds, over_float32)

    def spaces(self) -> dict[str, Space]:
        return self._call(Bench.spaces)

    def errors(self, candidates: Assignment, with_aside: bool = False) -> Errors:
        return self._call(Bench.errors, candidates, with_aside)

    def savings(self, candidates: Assignment, rounds: int) -> dict[str, float]:
        return self._call(Bench.savings, candidates, rounds)

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        if not self._worker.is_running:
            self.start()
        return self._worker.call(_on_bench, method, *arguments, timeout_s=self.timeout_s)

    def __enter__(self) -> "Trials":
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()


_bench: Bench  # exists only in the worker


def _start(job: Job) -> Baseline:
    global _bench
    logging.getLogger("tvm_ep").setLevel(logging.ERROR)  # or each trial repeats each warning
    _bench = Bench(job)
    return _bench.describe()


def _on_bench(method: Callable[..., Result], *arguments: Any) -> Result:
    return method(_bench, *arguments)
