"""The worker's side of a trial: building a model with other knobs, checking it and timing it.

Kernels are timed inside the whole model, so with the caches, the fusions and the threads that they
really have. One compile tries a candidate for every workload.
"""

import collections
import re
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tvm_ep.build.claims import partition_key
from tvm_ep.errors import InvalidInputError, TvmEpError
from tvm_ep.measure import sessions
from tvm_ep.measure.accuracy import relative_error, tolerance_for
from tvm_ep.options import Options
from tvm_ep.report import Call, Report
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.tuning.tuning_log import LAYER, PARTITION, Knobs, Record
from tvm_ep.session import InferenceSession
from tvm_ep.tuning.errors import Errors

WHOLE_MODEL = "*"
"""Stands for the whole run, among the workloads."""

SLOWER = 0.97  # a speed-up below this is a loss, not noise

_TURN_S = 0.02
_BASELINE_TURNS = 3
_NOISE_MARGIN = 3  # two runs that round differently are this much of their error apart, at most
_PRODUCTS = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|DFT|STFT")
_FLOAT32 = {"matmul_precision": "highest", "weight_dtype": "float32"}
# Two sessions take turns, and the idle one's threads must not keep a core.
_CONFIG = {"session.force_spinning_stop": "1"}

Feeds = Mapping[str, Any]
Assignment = Mapping[str, Knobs]
Space = Mapping[str, tuple[int, ...]]
Rounds = Sequence[Sequence[float]]  # in each round, the time of each call


@dataclass(frozen=True)
class Job:
    model: sessions.Model
    feed_sets: Sequence[Feeds]
    threads: int
    provider_options: Mapping[str, Any]
    baseline: Assignment
    scratch: Path  # a folder for the candidates' logs and cache entries
    max_error: float | None = None  # of a candidate, from float32
    kept_aside: Sequence[Feeds] = ()


@dataclass(frozen=True)
class Baseline:
    microseconds: dict[str, float]  # by workload, summed over the shapes
    cpu: str  # LLVM's name for the target
    round_s: float  # what one paired round takes
    spaces: Mapping[str, Space] = field(default_factory=dict)
    partition_shares: Mapping[str, float] = field(default_factory=dict)  # of the whole time
    layers: tuple[str, ...] = ()  # the nodes that multiply


@dataclass(frozen=True)
class Measurement:
    speedup: float  # over the baseline, in the median round
    floor: float  # what three rounds in four reached
    code_changed: bool


class Bench:
    def __init__(self, job: Job) -> None:
        from tvm_ep.compiler.cpu.target import resolve_target

        self.job, options = job, Options.parse(job.provider_options)
        self.cpu = resolve_target(options.target).name
        # Values hardly change a time, so one set of each shape is enough for timing.
        shapes = {
            repr([np.shape(value) for value in each.values()]): each for each in job.feed_sets
        }
        self.timed_sets = list(shapes.values())
        self.baseline = self.candidate = self.open(job.baseline)
        self.expected = self.exact = self.outputs(self.baseline, job.feed_sets)
        report = self.baseline.report()
        self.tolerance = tolerance_for(node.op_type for node in report.nodes)
        self.owners = {node: c.workload for c in report.calls if c.workload for node in c.nodes}
        self.workloads = {call.workload for call in report.calls if call.workload}
        # A kernel that holds several products, as attention does, goes by the first.
        products = {node.name for node in report.nodes if _PRODUCTS.search(node.op_type)}
        inside = (
            [node for node in c.nodes if node in products] for c in report.calls if c.workload
        )
        self.layers = list(dict.fromkeys(nodes[0] for nodes in inside if nodes))
        if relative_error(self.outputs(self.baseline, job.feed_sets), self.exact) > self.tolerance:
            raise InvalidInputError(
                "the model's outputs change from run to run, so candidates cannot be checked; "
                "give inputs that turn its randomness off"
            )
        self.in_float32 = self.baseline
        if any(getattr(options, name) != value for name, value in _FLOAT32.items()):
            self.in_float32 = self.open(job.baseline, _FLOAT32)
            self.exact = self.outputs(self.in_float32, job.feed_sets)
            noise = relative_error(self.expected, self.exact)
            self.tolerance = max(self.tolerance, _NOISE_MARGIN * noise)
        self.exact_aside = self.outputs(self.in_float32, job.kept_aside)

    def describe(self) -> Baseline:
        totals: dict[str, float] = collections.defaultdict(float)
        started = time.perf_counter()
        for feeds in self.timed_sets:
            turns = [self.turn(self.baseline, feeds) for _ in range(_BASELINE_TURNS)]
            for name in turns[0]:
                totals[name] += float(np.median([turn[name] for turn in turns], axis=0).sum())
        round_s = 2 * (time.perf_counter() - started) / _BASELINE_TURNS
        kernels = {key: us for key, us in totals.items() if not key.startswith((LAYER, PARTITION))}
        shares = {
            key: us / totals[WHOLE_MODEL] for key, us in totals.items() if key.startswith(PARTITION)
        }
        return Baseline(kernels, self.cpu, round_s, self.spaces(), shares, tuple(self.layers))

    def spaces(self) -> dict[str, Space]:
        """What the backend chose among, for each workload of the last candidate."""
        found: dict[str, dict[str, tuple[int, ...]]] = collections.defaultdict(dict)
        for partition in _partitions(self.candidate):
            for call in partition.latest_run()[0].calls:
                found[call.workload] |= {each.knob: each.values for each in call.candidates}
        return dict(found)

    def build(self, candidates: Assignment) -> None:
        """Raises if the outputs are wrong."""
        self.load(candidates)
        outputs, limit = self.outputs(self.candidate, self.job.feed_sets), self.job.max_error
        if limit is not None and (error := relative_error(outputs, self.exact)) > limit:
            raise TvmEpError(f"the outputs differ from float32's by {error:.1e}")
        # What ORT computes is right, however much a quantised model magnifies the difference.
        if limit is not None or any(name.startswith(PARTITION) for name in candidates):
            return
        if (error := relative_error(outputs, self.expected)) > self.tolerance:
            raise TvmEpError(f"the outputs differ from the default's by {error:.1e}")

    def load(self, candidates: Assignment) -> None:
        self.candidate = self.baseline  # frees the last one's weights first
        self.candidate = self.open({**self.job.baseline, **candidates})

    def errors(self, candidates: Assignment, with_aside: bool) -> Errors:
        self.load(candidates)
        searched = map(relative_error, self.outputs(self.candidate, self.job.feed_sets), self.exact)
        aside = self.outputs(self.candidate, self.job.kept_aside) if with_aside else []
        return Errors(list(searched), list(map(relative_error, aside, self.exact_aside)))

    def measure(self, rounds: int, over_float32: bool = False) -> dict[str, Measurement]:
        other = self.in_float32 if over_float32 else self.baseline
        by_shape = [self.take_turns(other, feeds, rounds) for feeds in self.timed_sets]
        before, after = self.symbols(other), self.symbols(self.candidate)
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

    def savings(self, candidates: Assignment, rounds: int) -> dict[str, float]:
        """The microseconds that each layer saves over float32. Zero if its code is the same."""
        self.load(candidates)
        saved: dict[str, float] = collections.defaultdict(float)
        for feeds in self.timed_sets:
            times = self.take_turns(self.in_float32, feeds, rounds)
            for name in times.keys() & {LAYER + layer for layer in self.layers}:
                before = float(np.median(times[name][0], axis=0).sum())
                saved[name] += before - before / paired_speedup(*times[name])
        old, new = self.symbols(self.in_float32), self.symbols(self.candidate)
        return {name: us * (old.get(name) != new.get(name)) for name, us in saved.items()}

    def open(self, assignment: Assignment, more: Feeds | None = None) -> InferenceSession:
        options = {"cache_dir": str(self.job.scratch / "cache"), **self.job.provider_options}
        options |= {"profile": "true", **(more or {})}
        if assignment:
            path = self.job.scratch / "candidates.jsonl"
            records = (Record(*item, self.cpu, cpu.host().model) for item in assignment.items())
            path.write_text("".join(record.to_line() for record in records))
            options["tuning_file_path"] = str(path)
        return sessions.on_tvm(self.job.model, self.job.threads, options, _CONFIG)

    @staticmethod
    def outputs(session: InferenceSession, feed_sets: Sequence[Feeds]) -> list[Any]:
        return [session.run(None, feeds) for feeds in feed_sets]

    def grouped_calls(self, report: Report) -> dict[str, list[Call]]:
        """By workload and by layer. A kernel that only prepares another's input goes with it."""
        calls, layers = collections.defaultdict(list), set(self.layers)
        for call in report.calls:
            owners = [call.workload] if call.workload in self.workloads else []
            owners += [self.owners[node] for node in call.nodes if node in self.owners]
            own_layers = [LAYER + node for node in call.nodes if node in layers]
            for name in (*owners[:1], *own_layers[:1]):
                calls[name].append(call)
        return calls

    def symbols(self, session: InferenceSession) -> dict[str, list[str]]:
        grouped = self.grouped_calls(session.report())
        return {name: [call.symbol for call in calls] for name, calls in grouped.items()}

    def turn(self, session: InferenceSession, feeds: Feeds) -> dict[str, list[float]]:
        """The best microseconds of each group's calls, over as many runs as fit in a turn."""
        best: dict[str, list[float]] = {}
        end = time.perf_counter() + _TURN_S
        while not best or time.perf_counter() < end:
            started = time.perf_counter()
            session.run(None, feeds)
            times = {WHOLE_MODEL: [(time.perf_counter() - started) * 1e6]}
            report = session.report()
            for name, calls in self.grouped_calls(report).items():
                times[name] = [call.nanoseconds / 1e3 for call in calls if call.nanoseconds]
            if not best and session is self.baseline:
                times |= _partition_times(session, report)
            best |= {key: list(map(min, us, best.get(key, us))) for key, us in times.items() if us}
        return best

    def take_turns(
        self, other: InferenceSession, feeds: Feeds, rounds: int
    ) -> dict[str, tuple[Rounds, Rounds]]:
        before: list[dict[str, list[float]]] = []
        after: list[dict[str, list[float]]] = []
        for index in range(rounds):
            turns = [(other, before), (self.candidate, after)]
            for session, times in reversed(turns) if index % 2 else turns:
                times.append(self.turn(session, feeds))
        return {
            name: ([turn[name] for turn in before], [turn[name] for turn in after])
            for name in before[0].keys() & after[0].keys()
        }


def _partitions(session: InferenceSession) -> Sequence[Any]:
    return session._provider.partitions if session._provider else ()


def _partition_times(session: InferenceSession, report: Report) -> dict[str, list[float]]:
    """A report lists the calls of each partition in turn."""
    times, calls = {}, iter(report.calls)
    for partition in _partitions(session):
        own = [next(calls) for _ in partition.latest_run()[0].calls]
        key = partition_key(partition.compiled.model.graph.node)
        times[key] = [sum(call.nanoseconds or 0 for call in own) / 1e3]
    return times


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
