"""A simulation of a run on more cores than this machine has, from tasks that are timed in turn."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import onnxruntime
import typer

from benchmarks import arguments, zoo
from tvm_ep.measure import sessions
from tvm_ep.runtime.host import c_library

CORES = (2, 4, 8, 16, 32, 64)
ASSUMPTIONS = """\
This is a simulation, and no measurement of a larger machine. One core runs every task in turn, and
each is timed. The critical path is the sum of each kernel's slowest task, all the time outside the
tasks (with ORT's and Python's), and these assumed costs:
  a launch of N workers       1 + N/4 microseconds
  a kernel's round of N tasks 0.25 + N/32 microseconds, within a launch
Memory bandwidth, traffic between caches and the taking of other tasks' pieces are left out."""

_ROW = np.dtype([(name, np.int64) for name in ("workers", "task", "start", "end")])
_MOST_ROWS = 1 << 20
_trace_tasks = c_library.declare("trace_tasks", ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)


@dataclass(frozen=True)
class Trace:
    """The tasks of one run, in order. Times are in microseconds."""

    workers: np.ndarray  # of each launch
    rounds: np.ndarray  # the index of each round's first task
    tasks: np.ndarray  # the time of each
    gaps: np.ndarray  # the time before each round, and after the last

    @property
    def round_sizes(self) -> np.ndarray:
        return np.diff(self.rounds, append=len(self.tasks))

    @property
    def critical_path(self) -> float:
        slowest = np.maximum.reduceat(self.tasks, self.rounds) if len(self.tasks) else self.tasks
        overheads = (1 + self.workers / 4).sum() + (0.25 + self.round_sizes / 32).sum()
        return float(self.gaps.sum() + slowest.sum() + overheads)


def trace(session: onnxruntime.InferenceSession, feeds: zoo.inputs.Feeds) -> Trace:
    """Runs a session once, with its tasks in turn on this thread."""
    rows = np.empty(_MOST_ROWS, _ROW)
    _trace_tasks(rows.ctypes.data, len(rows))
    try:
        start = time.monotonic_ns()
        results = session.run(None, feeds)
        end = time.monotonic_ns()
    finally:
        rows = rows[: _trace_tasks(None, 0)]
    del results  # Freeing them is no part of the run.
    rounds = np.flatnonzero(rows["task"] == 0)
    gaps = np.append(rows["start"], end) - np.append(start, rows["end"])
    return Trace(
        rows["workers"][rows["workers"] > 0],
        rounds,
        (rows["end"] - rows["start"]) / 1000,
        gaps[np.append(rounds, len(rows))] / 1000,
    )


def _undisturbed(traces: Sequence[Trace]) -> Trace:
    """Each task and gap at its quickest, since one interruption would lengthen the whole path."""
    tasks = np.min([each.tasks for each in traces], axis=0)
    gaps = np.min([each.gaps for each in traces], axis=0)
    return Trace(traces[0].workers, traces[0].rounds, tasks, gaps)


def main(
    names: arguments.Models = None,
    cores: Annotated[list[int] | None, typer.Option("--cores", "-c", min=2, max=256)] = None,
    runs: Annotated[int, typer.Option(min=1, help="Of which each task's quickest counts.")] = 9,
    verbose: arguments.Verbose = False,
) -> None:
    """Simulate each model's critical path on 2 to 64 cores, as a multiple of one core's speed."""
    print(ASSUMPTIONS, end="\n\n")
    counts = cores or CORES
    print(f"{'cores':16}{'1, in ms':>10}" + "".join(f"{count:7}" for count in counts))
    for name in arguments.models(names):
        feeds, traces = zoo.feeds(name), {}
        for count in (1, *counts):
            session = sessions.on_tvm(zoo.path(name), count, config=_NO_SPINNING)
            session.run(None, feeds)
            traces[count] = _undisturbed([trace(session, feeds) for _ in range(runs)])
        alone = _work_of(traces)
        ratios = "".join(f"{alone / traces[count].critical_path:7.1f}" for count in counts)
        print(f"{name:16}{alone / 1000:10.3f}{ratios}", flush=True)
        for count in counts if verbose else ():
            print(f"  {count:3}: {_describe(traces[count])}")


_NO_SPINNING = {"session.intra_op.allow_spinning": "0"}  # The pool's threads stay idle.


def _work_of(traces: dict[int, Trace]) -> float:
    """One core's time. A split run's parts are taken at their quickest, so they may sum to less."""
    return min(float(each.tasks.sum() + each.gaps.sum()) for each in traces.values())


def _describe(run: Trace) -> str:
    edges = run.gaps[0] + run.gaps[-1] * bool(len(run.rounds))
    return (
        f"path {run.critical_path:.0f} us, work {run.tasks.sum() + run.gaps.sum():.0f}, "
        f"serial {run.gaps.sum():.0f} ({edges:.0f} at the ends), {len(run.workers)} launches of up "
        f"to {run.workers.max(initial=0)}, {len(run.rounds)} rounds of {len(run.tasks)} tasks"
    )
