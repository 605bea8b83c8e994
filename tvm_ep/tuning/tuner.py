"""The tuning loop: spend a budget of time on trials, and keep the log current."""

import collections
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.measure import sessions, timing
from tvm_ep.options import Options
from tvm_ep.runtime import tuning_log
from tvm_ep.runtime.tuning_log import Knobs
from tvm_ep.tuning.output import OutputLog
from tvm_ep.tuning.search import Search, Workload
from tvm_ep.tuning.trials import SLOWER, WHOLE_MODEL, Baseline, Feeds, Job, Measurement, Trials

logger = logging.getLogger(__name__)

_MIN_GAIN = 1.03  # less is within the noise of a paired measurement
_SCREENING_ROUNDS, _CONFIRMING_ROUNDS, _FINAL_ROUNDS = 3, 7, 11
_HANG_FACTOR, _MIN_HANG_S = 4, 30  # a step that takes so much longer than the first compile hangs


@dataclass(frozen=True)
class KernelResult:
    """All the calls of one workload, summed over the sets of inputs."""

    workload: str
    knobs: dict[str, int]
    before_us: float
    after_us: float
    trials: int


@dataclass(frozen=True)
class TuningResult:
    """The times before are with the knobs at the start: the shipped ones, and a resumed log's."""

    kernels: tuple[KernelResult, ...]  # the costliest first
    before_ms: float | None  # None if the search was interrupted
    after_ms: float | None


def tune(
    model: str | os.PathLike[str] | bytes,
    inputs: Feeds | Sequence[Feeds],
    output: str | os.PathLike[str],
    *,
    minutes: float = 5,
    threads: int = 0,
    provider_options: Mapping[str, Any] | None = None,
) -> TuningResult:
    """Search for faster knobs for about `minutes`, and write them to the log `output`.

    `inputs` are the feeds of one run, or a list of them to tune for several shapes. The log is
    written after each trial, and a search resumes from a log that exists.
    """
    source = model if isinstance(model, bytes) else Path(model)
    feed_sets = [inputs] if isinstance(inputs, Mapping) else list(inputs)
    tuner = Tuner(source, feed_sets, Path(output), minutes, threads, provider_options or {})
    tuner.run(logger.info)
    return tuner.result()


class Tuner:
    def __init__(
        self,
        model: sessions.Model,
        feed_sets: Sequence[Feeds],
        output: Path,
        minutes: float,
        threads: int,
        provider_options: Mapping[str, Any],
    ) -> None:
        if not 0 < minutes < math.inf:
            raise OptionError(f"minutes must be more than 0, not {minutes}")
        if not feed_sets:
            raise OptionError("tuning needs at least one set of inputs")
        options = Options.parse(provider_options)
        self._model, self._feed_sets, self._seconds = model, feed_sets, minutes * 60
        self._threads = threads or timing.physical_cores()
        self._options = provider_options
        self._log = OutputLog(output, options.target, self._threads)
        self._start = tuning_log.knobs_for(options.tuning_file_path, options.target)
        self._start |= self._log.knobs()
        self._search = Search([])
        self._whole_ms: tuple[float, float] | tuple[None, None] = None, None

    def run(self, on_step: Callable[[str], object]) -> None:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="tvm-ep-tune-") as scratch:
            job = Job(
                self._model,
                self._feed_sets,
                self._threads,
                self._options,
                self._start,
                Path(scratch),
            )
            with Trials(job) as self._trials:
                on_step("Compiling the model as it is")
                baseline = self._trials.start()
                setup_s = time.monotonic() - started
                self._timeout_s = max(_MIN_HANG_S, _HANG_FACTOR * setup_s)
                self._timeout_s += _HANG_FACTOR * _FINAL_ROUNDS * baseline.round_s
                self._search = Search(self._workloads(baseline))
                if not self._search.workloads:
                    raise TvmEpError("no kernel of this model has knobs; see `tvm-ep explain`")
                self._explore(baseline, setup_s, started + self._seconds, on_step)
                on_step("Measuring the winners together")
                self._conclude(baseline)

    def result(self) -> TuningResult:
        kernels = [
            KernelResult(w.name, w.best, w.before_us, w.after_us, len(w.tried))
            for w in self._search.workloads.values()
        ]
        return TuningResult(tuple(sorted(kernels, key=lambda k: -k.before_us)), *self._whole_ms)

    def _workloads(self, baseline: Baseline) -> list[Workload]:
        workloads = []
        for name, microseconds in baseline.microseconds.items():
            if name != WHOLE_MODEL:
                knobs, tried = self._start.get(name, {}), self._log.tried(name)
                workloads.append(Workload(name, microseconds, knobs, knobs, tried_earlier=tried))
        return workloads

    def _explore(
        self, baseline: Baseline, setup_s: float, deadline: float, on_step: Callable[[str], object]
    ) -> None:
        recent_s = collections.deque([setup_s / 2], maxlen=3)
        suspects: list[dict[str, Knobs]] = []
        while candidates := suspects.pop() if suspects else self._search.propose():
            # Leave time for this trial and for the conclusion, which is a trial with more rounds.
            needed_s = 2 * max(recent_s) + _FINAL_ROUNDS * baseline.round_s
            if time.monotonic() + needed_s > deadline:
                break
            on_step(self._status(len(candidates)))
            started = time.monotonic()
            try:
                self._try(candidates)
            except TvmEpError as error:
                suspects += self._blame(candidates, error)
            recent_s.append(time.monotonic() - started)
            self._log.save(self._search, baseline.cpu)
        if candidates and not any(each.tried for each in self._search.workloads.values()):
            logger.warning("no time for a trial: the first compile alone took %.0f s", setup_s)

    def _try(self, candidates: dict[str, Knobs]) -> None:
        self._trials.build(candidates, self._timeout_s)
        first = second = self._trials.time(_SCREENING_ROUNDS, self._timeout_s)
        if any(self._beats_best(name, first) for name in candidates):
            # The best of many noisy measurements is too good, so a win must be repeated.
            second = self._trials.time(_CONFIRMING_ROUNDS, self._timeout_s)
        for name, knobs in candidates.items():
            won = self._beats_best(name, first) and self._beats_best(name, second)
            self._search.tell(name, knobs, second[name].speedup if name in second else 0, won)

    def _beats_best(self, name: str, measurements: Mapping[str, Measurement]) -> bool:
        return _gains(measurements.get(name), self._search.workloads[name].speedup)

    def _blame(self, candidates: dict[str, Knobs], error: TvmEpError) -> list[dict[str, Knobs]]:
        """Halve a failed trial, until the candidate at fault stands alone."""
        items = list(candidates.items())
        if len(items) > 1:
            return [dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])]
        ((name, knobs),) = items
        logger.warning("%s with %s is left out: %s", name, knobs, error)
        self._search.tell(name, knobs, speedup=0)
        return []

    def _conclude(self, baseline: Baseline) -> None:
        """Keep the winners that win clearly in a new session, if the whole model is no slower."""
        before_ms = baseline.microseconds[WHOLE_MODEL] / 1e3
        winners = [each for each in self._search.workloads.values() if each.best != each.start]
        measurements: dict[str, Measurement] = {}
        try:
            if winners:
                self._trials.build({each.name: each.best for each in winners}, self._timeout_s)
                measurements = self._trials.time(_FINAL_ROUNDS, self._timeout_s)
        except TvmEpError as error:
            logger.warning("the winners are left out, as they fail together: %s", error)
        whole = measurements[WHOLE_MODEL].speedup if measurements else 1.0
        for each in winners:
            own = measurements.get(each.name)
            if own and _gains(own, over=1) and own.floor > 1 and whole >= SLOWER:
                each.speedup = own.speedup
            else:
                each.best, each.speedup = each.start, 1.0
        kept = any(each.best != each.start for each in winners)
        self._whole_ms = before_ms, before_ms / whole if kept else before_ms
        self._log.save(self._search, baseline.cpu)

    def _status(self, count: int) -> str:
        workloads = self._search.workloads.values()
        speedup = sum(w.before_us for w in workloads) / sum(w.after_us for w in workloads)
        tried = sum(len(each.tried) for each in workloads)
        return f"Trying {count} candidates; after {tried}, the kernels are {speedup:.2f}x as fast"


def _gains(measurement: Measurement | None, over: float) -> bool:
    if measurement is None or not measurement.code_changed:
        return False
    return measurement.speedup >= over * _MIN_GAIN
