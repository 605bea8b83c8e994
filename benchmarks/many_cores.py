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
tasks (with ORT's and Python's), and an assumed 1 + N/4 microseconds for a launch of N workers. The
figure in brackets also assumes 0.25 + N/32 microseconds for each round of N tasks within a launch.
Memory bandwidth, traffic between caches and the taking of other tasks' pieces are left out."""

_ROW = np.dtype([(name, np.int64) for name in ("workers", "task", "start", "end")])
_MOST_ROWS = 1 << 20
_NO_SPINNING = {"session.intra_op.allow_spinning": "0"}  # The pool's threads stay idle.
_trace_tasks = c_library.declare(
    "trace_tasks", ctypes.c_size_t, ctypes.c_void_p, *[ctypes.c_size_t] * 2
)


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

    def is_split_like(self, other: "Trace") -> bool:
        return np.array_equal(self.round_sizes, other.round_sizes)

    @property
    def work(self) -> float:
        return float(self.tasks.sum() + self.gaps.sum())

    @property
    def cost_of_rounds(self) -> float:
        return float((0.25 + self.round_sizes / 32).sum())

    @property
    def critical_path(self) -> float:
        """It counts the cost of the launches, but not that of the rounds within them."""
        slowest = np.maximum.reduceat(self.tasks, self.rounds) if len(self.tasks) else self.tasks
        return float(self.gaps.sum() + slowest.sum() + (1 + self.workers / 4).sum())


def trace(session: onnxruntime.InferenceSession, feeds: zoo.inputs.Feeds, cores: int) -> Trace:
    """Runs a session with its tasks in turn on this thread. It needs at least that many threads."""
    rows = np.empty(_MOST_ROWS, _ROW)
    try:
        for _ in range(2):  # The first run warms it up.
            _trace_tasks(rows.ctypes.data, len(rows), cores)
            start = time.monotonic_ns()
            results = session.run(None, feeds)
            end = time.monotonic_ns()
            del results  # Freeing them is no part of the run.
    finally:
        rows = rows[: _trace_tasks(None, 0, 0)]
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
    runs: Annotated[int, typer.Option(min=1, help="Of which each task's quickest counts.")] = 6,
    verbose: arguments.Verbose = False,
) -> None:
    """Simulate each model's critical path on 2 to 64 cores, as a multiple of one core's speed."""
    print(ASSUMPTIONS, end="\n\n")
    counts = cores or CORES
    print(f"{'cores':16}{'1, in ms':>9}" + "".join(f"{count:13}" for count in counts))
    for name in arguments.models(names):
        session = sessions.on_tvm(zoo.path(name), max(counts), config=_NO_SPINNING)
        feeds = zoo.feeds(name)
        found = [(n, trace(session, feeds, n)) for _ in range(runs) for n in (1, *counts)]
        # Where more cores change nothing, their runs are more samples of the same.
        traces = {
            count: _undisturbed([other for _, other in found if other.is_split_like(each)])
            for count, each in dict(found).items()
        }
        # A split run's parts are each at their quickest, so they may sum to less than a whole.
        alone = min(each.work for each in traces.values())
        ratios = "".join(_ratios(alone, traces[count]).rjust(13) for count in counts)
        print(f"{name:16}{alone / 1000:9.3f}{ratios}", flush=True)
        for count in counts if verbose else ():
            print(f"  {count:3}: {_describe(traces[count])}")


def _ratios(alone: float, run: Trace) -> str:
    return (
        f"{alone / run.critical_path:.1f} ({alone / (run.critical_path + run.cost_of_rounds):.1f})"
    )


def _describe(run: Trace) -> str:
    edges = run.gaps[0] + run.gaps[-1] * bool(len(run.rounds))
    return (
        f"path {run.critical_path:.0f} us, work {run.work:.0f}, "
        f"serial {run.gaps.sum():.0f} ({edges:.0f} at the ends), {len(run.workers)} launches of up "
        f"to {run.workers.max(initial=0)}, {len(run.rounds)} rounds of {len(run.tasks)} tasks"
    )
