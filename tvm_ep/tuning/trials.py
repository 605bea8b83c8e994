"""Build a model with other knobs and time its kernels against a baseline, in a worker process.

Kernels are timed inside the whole model, so with the caches, the fusions and the threads that they
really have. One compile tries a candidate for every workload.
"""

import collections
import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_ep.errors import InvalidInputError, TvmEpError
from tvm_ep.measure import sessions
from tvm_ep.measure.accuracy import relative_error, tolerance_for
from tvm_ep.measure.worker import Worker
from tvm_ep.options import Options
from tvm_ep.report import Call, Report
from tvm_ep.runtime import cpu
from tvm_ep.runtime.tuning_log import Knobs, Record
from tvm_ep.session import InferenceSession

WHOLE_MODEL = "*"
"""Stands for the whole run, among the workloads."""

_TURN_S = 0.02
_BASELINE_TURNS = 3
SLOWER = 0.97  # a speed-up below this is a loss, not noise
# Two sessions take turns, and the idle one's threads must not keep a core.
_CONFIG = {"session.force_spinning_stop": "1"}

Feeds = Mapping[str, Any]
Assignment = Mapping[str, Knobs]
Rounds = Sequence[Sequence[float]]  # in each round, the time of each call


@dataclass(frozen=True)
class Job:
    model: sessions.Model
    feed_sets: Sequence[Feeds]
    threads: int
    provider_options: Mapping[str, Any]
    baseline: Assignment
    scratch: Path  # a folder for the candidates' logs and cache entries


@dataclass(frozen=True)
class Baseline:
    microseconds: dict[str, float]  # by workload, summed over the feed sets
    cpu: str  # LLVM's name for the target
    round_s: float  # what one paired round takes


@dataclass(frozen=True)
class Measurement:
    speedup: float  # over the baseline, in the median round
    floor: float  # what three rounds in four reached
    code_changed: bool


class Trials:
    """The parent's handle. After a crash, the next call builds the baseline again."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._worker = Worker()

    def start(self) -> Baseline:
        return self._worker.call(_start, self._job)

    def build(self, candidates: Assignment, timeout_s: float | None = None) -> None:
        """Raises `TvmEpError` if they do not compile, crash, hang, or give other answers."""
        if not self._worker.is_running:
            self.start()
        self._worker.call(_build, candidates, timeout_s=timeout_s)

    def time(self, rounds: int, timeout_s: float | None = None) -> dict[str, Measurement]:
        """A new measurement of what was last built, for each workload and the whole model."""
        return self._worker.call(_measure, rounds, timeout_s=timeout_s)

    def __enter__(self) -> "Trials":
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()


class _Bench:
    """The worker's side."""

    def __init__(self, job: Job) -> None:
        from tvm_ep.compiler.cpu.target import resolve_target

        self.job = job
        self.cpu = resolve_target(Options.parse(job.provider_options).target).name
        self.baseline = self.candidate = self.open(job.baseline)
        self.expected = [self.baseline.run(None, feeds) for feeds in job.feed_sets]
        report = self.baseline.report()
        self.tolerance = tolerance_for(node.op_type for node in report.nodes)
        self.owners = {node: c.workload for c in report.calls if c.workload for node in c.nodes}
        self.workloads = {call.workload for call in report.calls if call.workload}
        if self.error_of(self.baseline) > self.tolerance:
            raise InvalidInputError(
                "the model's outputs change from run to run, so candidates cannot be checked; "
                "give inputs that turn its randomness off"
            )

    def describe(self) -> Baseline:
        totals: dict[str, float] = collections.defaultdict(float)
        started = time.perf_counter()
        for feeds in self.job.feed_sets:
            turns = [self.turn(self.baseline, feeds) for _ in range(_BASELINE_TURNS)]
            for name in turns[0]:
                totals[name] += float(np.median([turn[name] for turn in turns], axis=0).sum())
        turn_s = (time.perf_counter() - started) / _BASELINE_TURNS
        return Baseline(dict(totals), self.cpu, round_s=2 * turn_s)

    def build(self, candidates: Assignment) -> None:
        self.candidate = self.baseline  # frees the last one's weights first
        self.candidate = self.open({**self.job.baseline, **candidates})
        if (error := self.error_of(self.candidate)) > self.tolerance:
            raise TvmEpError(f"the outputs differ from the default's by {error:.1e}")

    def measure(self, rounds: int) -> dict[str, Measurement]:
        by_shape = [self.take_turns(feeds, rounds) for feeds in self.job.feed_sets]
        before, after = self.symbols(self.baseline), self.symbols(self.candidate)
        measurements = {}
        for name in set().union(*by_shape):
            rounds_of = [each[name] for each in by_shape if name in each]
            speedups = [paired_speedup(*times) for times in rounds_of]
            floor = statistics.geometric_mean(paired_speedup(*times, 0.75) for times in rounds_of)
            # A gain at one shape does not pay for a loss at another.
            worst = min(speedups)
            speedup = worst if worst < SLOWER else statistics.geometric_mean(speedups)
            measurements[name] = Measurement(speedup, floor, before.get(name) != after.get(name))
        return measurements

    def open(self, assignment: Assignment) -> InferenceSession:
        options = {"cache_dir": str(self.job.scratch / "cache"), **self.job.provider_options}
        options["profile"] = "true"
        if assignment:
            path = self.job.scratch / "candidates.jsonl"
            records = (Record(*item, self.cpu, cpu.host().model) for item in assignment.items())
            path.write_text("".join(record.to_line() for record in records))
            options["tuning_file_path"] = str(path)
        return sessions.on_tvm(self.job.model, self.job.threads, options, _CONFIG)

    def error_of(self, session: InferenceSession) -> float:
        results = [session.run(None, feeds) for feeds in self.job.feed_sets]
        return relative_error(results, self.expected)

    def calls_by_workload(self, report: Report) -> dict[str, list[Call]]:
        """A knob can add kernels, such as a transform, so those go to their nodes' workload."""
        calls = collections.defaultdict(list)
        for call in report.calls:
            owners = [call.workload] if call.workload in self.workloads else []
            owners += [self.owners[node] for node in call.nodes if node in self.owners]
            if owners:
                calls[owners[0]].append(call)
        return calls

    def symbols(self, session: InferenceSession) -> dict[str, list[str]]:
        grouped = self.calls_by_workload(session.report())
        return {name: [call.symbol for call in calls] for name, calls in grouped.items()}

    def turn(self, session: InferenceSession, feeds: Feeds) -> dict[str, list[float]]:
        """The best microseconds of each workload's calls, over as many runs as fit in a turn."""
        best: dict[str, list[float]] = {}
        end = time.perf_counter() + _TURN_S
        while not best or time.perf_counter() < end:
            started = time.perf_counter()
            session.run(None, feeds)
            times = {WHOLE_MODEL: [(time.perf_counter() - started) * 1e6]}
            for name, calls in self.calls_by_workload(session.report()).items():
                times[name] = [call.nanoseconds / 1e3 for call in calls if call.nanoseconds]
            best = {key: list(map(min, us, best.get(key, us))) for key, us in times.items() if us}
        return best

    def take_turns(self, feeds: Feeds, rounds: int) -> dict[str, tuple[Rounds, Rounds]]:
        before: list[dict[str, list[float]]] = []
        after: list[dict[str, list[float]]] = []
        for index in range(rounds):
            turns = [(self.baseline, before), (self.candidate, after)]
            for session, times in reversed(turns) if index % 2 else turns:
                times.append(self.turn(session, feeds))
        return {
            name: ([turn[name] for turn in before], [turn[name] for turn in after])
            for name in before[0].keys() & after[0].keys()
        }


def paired_speedup(before: Rounds, after: Rounds, quantile: float = 0.5) -> float:
    """The speed-up that this share of the rounds reached.

    Pairing the rounds cancels changes in the machine's speed. Pairing the calls too means that
    an interruption spoils one call of a round, not the round.
    """
    old, new = np.array(before), np.array(after)
    if old.shape != new.shape:  # another algorithm, with other calls
        old, new = old.sum(axis=1, keepdims=True), new.sum(axis=1, keepdims=True)
    costs = np.median(old, axis=0)
    return float(costs.sum() / (costs * np.quantile(new / old, quantile, axis=0)).sum())


_bench: _Bench  # exists only in the worker


def _start(job: Job) -> Baseline:
    global _bench
    logging.getLogger("tvm_ep").setLevel(logging.ERROR)  # or each trial repeats each warning
    _bench = _Bench(job)
    return _bench.describe()


def _build(candidates: Assignment) -> None:
    _bench.build(candidates)


def _measure(rounds: int) -> dict[str, Measurement]:
    return _bench.measure(rounds)
