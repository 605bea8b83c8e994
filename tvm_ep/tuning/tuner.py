"""The tuning loop: spend a budget of time on trials, and keep the log current.

It decides the layers' precisions, then the kernels' knobs, then the partitions to leave to ORT.
"""

import collections
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm_ep.compiler.settings import PRECISIONS
from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.measure import sessions
from tvm_ep.options import Options
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.tuning_log import LAYER, Knobs
from tvm_ep.tuning.bench import WHOLE_MODEL, Feeds, Job, Measurement, Space
from tvm_ep.tuning.errors import shifted_copies
from tvm_ep.tuning.output import OutputLog
from tvm_ep.tuning.precisions import Mix, MixSearch, as_knobs
from tvm_ep.tuning.results import KernelResult, PrecisionResult, TuningResult
from tvm_ep.tuning.search import Search, Workload
from tvm_ep.tuning.trials import Trials

logger = logging.getLogger(__name__)

_MIN_GAIN = 1.03  # less is within the noise of a paired measurement
_SCREENING_ROUNDS, _CONFIRMING_ROUNDS, _FINAL_ROUNDS = 3, 7, 11
_HANG_FACTOR, _MIN_HANG_S = 4, 30  # a step that takes so much longer than the first compile hangs
_SHARE_FOR_PRECISIONS, _SHARE_FOR_PARTITIONS = 0.8, 0.15  # of the time, at most
_LARGE_PARTITION = 0.05  # of a run
_ERROR_SEEN = 0.8  # of `max_error`: no input at hand may give more, as others will
_ERROR_SEEN_IN_A_SURPRISE = 0.5  # the inputs differ more than the search could tell
_SETS_FOR_AN_ERROR = 8  # of inputs, if running them takes at most
_SHARE_FOR_AN_ERROR = 0.01  # of the time


def tune(
    model: str | os.PathLike[str] | bytes,
    inputs: Feeds | Sequence[Feeds],
    output: str | os.PathLike[str],
    *,
    minutes: float = 5,
    threads: int = 0,
    provider_options: Mapping[str, Any] | None = None,
    max_error: float | None = None,
) -> TuningResult:
    """Search for faster choices for about `minutes`, and write them to the log `output`.

    `inputs` are the feeds of one run, or a list of them. The log is written after each trial, and
    a search resumes from a log that exists. With `max_error`, layers are kept wider than the option
    `matmul_precision` allows, as far as is needed to keep the outputs that close to float32's.
    """
    source = model if isinstance(model, bytes) else Path(model)
    feed_sets = [inputs] if isinstance(inputs, Mapping) else list(inputs)
    options = provider_options or {}
    tuner = Tuner(source, feed_sets, Path(output), minutes, threads, options, max_error)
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
        max_error: float | None = None,
    ) -> None:
        options = Options.parse(provider_options)
        if not 0 < minutes < math.inf:
            raise OptionError(f"minutes must be more than 0, not {minutes}")
        if not feed_sets:
            raise OptionError("tuning needs at least one set of inputs")
        if max_error is not None and not 0 < max_error < math.inf:
            raise OptionError(f"the largest error must be more than 0, not {max_error}")
        if max_error is not None and options.matmul_precision == PRECISIONS[0]:
            raise OptionError(
                "a largest error needs the option matmul_precision=high or medium, since a log "
                "never makes arithmetic narrower than the session's option allows"
            )
        self._model, self._feed_sets, self._seconds = model, feed_sets, minutes * 60
        self._threads, self._options, self._max_error = threads, provider_options, max_error
        self._ceiling = PRECISIONS.index(options.matmul_precision)
        self._log = OutputLog(output, options.target, threads)
        self._start = tuning_log.knobs_for(options.tuning_file_path, options.target, threads)
        self._start |= self._log.knobs()
        self._search = Search([])
        self._mix: Mix = {}
        self._error_allowed: float | None = None
        self._on_ort: dict[str, Knobs] = {}
        self._precision: PrecisionResult | None = None
        self._whole_ms: tuple[float, float] | tuple[None, None] = None, None

    def run(self, on_step: Callable[[str], object]) -> None:
        self._on_step, started = on_step, time.monotonic()
        feed_sets, aside = self._split_inputs()
        with tempfile.TemporaryDirectory(prefix="tvm-ep-tune-") as scratch:
            given = self._model, feed_sets, self._threads, self._options, self._start
            with Trials(Job(*given, Path(scratch), kept_aside=aside)) as self._trials:
                on_step("Compiling the model as it is")
                self._baseline = self._trials.start()
                self._setup_s = time.monotonic() - started
                self._trials.timeout_s = max(_MIN_HANG_S, _HANG_FACTOR * self._setup_s)
                self._trials.timeout_s += _HANG_FACTOR * _FINAL_ROUNDS * self._baseline.round_s
                if self._max_error is not None:
                    self._mix_precisions(feed_sets, started + self._seconds * _SHARE_FOR_PRECISIONS)
                self._search = Search(self._workloads())
                if not (self._search.workloads or self._baseline.partition_shares):
                    raise TvmEpError("no node of this model runs on TVM; see `tvm-ep explain`")
                trial_s = self._setup_s / 4 + _SCREENING_ROUNDS * self._baseline.round_s
                moves = list(self._partition_moves())
                kept_s = min(len(moves) * trial_s, self._seconds * _SHARE_FOR_PARTITIONS)
                self._explore(started + self._seconds - kept_s)
                on_step("Measuring the winners together")
                speedup = self._conclude()
                speedup = self._leave_partitions(moves, speedup, started + self._seconds)
                before_ms = self._baseline.microseconds[WHOLE_MODEL] / 1e3
                self._whole_ms = before_ms, before_ms / speedup
                if self._precision:
                    self._describe_precision()

    def result(self) -> TuningResult:
        kernels = [
            KernelResult(w.name, w.best, w.before_us, w.after_us, len(w.tried))
            for w in self._search.workloads.values()
        ]
        costliest_first = tuple(sorted(kernels, key=lambda kernel: -kernel.before_us))
        before, after = self._whole_ms
        return TuningResult(costliest_first, before, after, len(self._on_ort), self._precision)

    def _split_inputs(self) -> tuple[list[Feeds], list[Feeds]]:
        """Those to search on, and those that only check its error: every third, or the second."""
        sets = list(self._feed_sets)
        if self._max_error is None:
            return sets, []
        if len(sets) == 1:
            logger.warning("there is one set of inputs, so none is kept aside to check the error")
        return [each for n, each in enumerate(sets) if n % 3 != 1], sets[1::3]

    def _save(self) -> None:
        self._log.save(self._search, as_knobs(self._mix) | self._on_ort, self._baseline.cpu)

    def _mix_precisions(self, feed_sets: list[Feeds], deadline: float) -> None:
        assert self._max_error is not None
        steps: collections.deque[float] = collections.deque(maxlen=2)  # when the latest began

        def on_step(text: str) -> None:
            steps.append(time.monotonic())
            self._on_step(text)

        def has_time_for(trials: int) -> bool:
            now = time.monotonic()
            return now + trials * (now - steps[0]) / len(steps) < deadline

        affordable = int(
            self._seconds * _SHARE_FOR_AN_ERROR / max(self._baseline.round_s / 2, 1e-3)
        )
        missing = min(_SETS_FOR_AN_ERROR, affordable) - len(feed_sets)
        if copies := list(shifted_copies(feed_sets, missing)):
            self._trials.start(feed_sets=[*feed_sets, *copies])
        layers, limit = self._baseline.layers, self._max_error
        search = MixSearch(self._trials, layers, self._ceiling, has_time_for, on_step)
        self._unbounded = search.unbounded
        while True:
            self._mix = search.fastest(limit)
            errors = self._trials.errors(as_knobs(self._mix), with_aside=True)
            is_surprise = errors.largest > errors.likely_worst  # on an input that was kept aside
            share = _ERROR_SEEN_IN_A_SURPRISE if is_surprise else _ERROR_SEEN
            excess = errors.largest / (self._max_error * share)
            if excess <= 1 or not any(self._mix.values()):
                break
            limit = errors.likely_worst / max(excess, 1.1)
        if self._describe_precision().speedup < 1 and any(self._mix.values()):
            self._mix = dict.fromkeys(layers, 0)
        self._save()
        if errors.largest > self._max_error:
            logger.warning(
                "with every layer wide, weight_dtype leaves an error of %.1e", errors.largest
            )
        self._start |= as_knobs(self._mix)
        allowed = max(self._max_error * _ERROR_SEEN, errors.largest * 1.1 * (excess > 1))
        self._baseline = self._trials.start(
            feed_sets=feed_sets, baseline=self._start, max_error=allowed
        )
        self._error_allowed = allowed

    def _keeps_the_error(self, candidates: Mapping[str, Knobs]) -> bool:
        """On the inputs that were kept aside too."""
        if self._error_allowed is None:
            return True
        return self._trials.errors(candidates, with_aside=True).largest <= self._error_allowed

    def _describe_precision(self) -> PrecisionResult:
        self._on_step("Comparing the mix with float32")
        chosen = as_knobs(self._mix) | self._winners() | self._on_ort
        errors = self._trials.errors(chosen, with_aside=True)
        speedup = self._trials.time(_CONFIRMING_ROUNDS, over_float32=True)[WHOLE_MODEL].speedup
        layers = {layer: PRECISIONS[level] for layer, level in self._mix.items()}
        wide = tuple(layer for layer, level in self._mix.items() if level < self._unbounded[layer])
        worst = max(errors.searched), max(errors.aside, default=None)
        self._precision = PrecisionResult(layers, wide, *worst, speedup)
        return self._precision

    def _workloads(self) -> Iterator[Workload]:
        for name, microseconds in self._baseline.microseconds.items():
            if name != WHOLE_MODEL:
                knobs, space = self._start.get(name, {}), self._useful(self._baseline.spaces[name])
                tried = self._log.tried(name)
                yield Workload(name, microseconds, knobs, knobs, space, tried_earlier=tried)

    def _useful(self, space: Space) -> Space:
        needless = ["task_size"] * (tuning_log.thread_count(self._threads) == 1)
        needless += ["operands"] * any(name.startswith(LAYER) for name in self._start)
        return {knob: values for knob, values in space.items() if knob not in needless}

    def _explore(self, deadline: float) -> None:
        recent_s: collections.deque[float] = collections.deque(maxlen=3)
        # The conclusion is a trial with more rounds. An error is measured twice more.
        last_rounds = _FINAL_ROUNDS + (2 * _CONFIRMING_ROUNDS if self._mix else 0)
        suspects: list[dict[str, Knobs]] = []
        while candidates := suspects.pop() if suspects else self._search.propose():
            needed_s = (
                2 * max(recent_s, default=self._setup_s / 3) + last_rounds * self._baseline.round_s
            )
            if time.monotonic() + needed_s > deadline:
                break
            self._on_step(self._status(len(candidates)))
            started = time.monotonic()
            try:
                self._try(candidates)
            except TvmEpError as error:
                suspects += self._blame(candidates, error)
            recent_s.append(time.monotonic() - started)
            self._save()
        if candidates and not any(each.tried for each in self._search.workloads.values()):
            logger.warning("no time to try kernels: the first compile took %.0f s", self._setup_s)

    def _try(self, candidates: dict[str, Knobs]) -> None:
        self._trials.build(candidates)
        first = second = self._trials.time(_SCREENING_ROUNDS)
        spaces = {}
        if any(self._beats_best(name, knobs, first) for name, knobs in candidates.items()):
            # The best of many noisy measurements is too good, so a win must be repeated.
            second, spaces = self._trials.time(_CONFIRMING_ROUNDS), self._trials.spaces()
        for name, knobs in candidates.items():
            won = self._beats_best(name, knobs, first) and self._beats_best(name, knobs, second)
            self._search.tell(name, knobs, second[name].speedup if name in second else 0, won)
            if won and name in spaces:  # another algorithm has other knobs
                self._search.workloads[name].space = self._useful(spaces[name])

    def _beats_best(self, name: str, knobs: Knobs, measured: Mapping[str, Measurement]) -> bool:
        workload = self._search.workloads[name]
        return _gains(measured.get(name), workload.start, knobs, over=workload.speedup)

    def _blame(self, candidates: dict[str, Knobs], error: TvmEpError) -> list[dict[str, Knobs]]:
        """Halve a failed trial, until the candidate at fault stands alone."""
        items = list(candidates.items())
        if len(items) > 1:
            return [dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])]
        ((name, knobs),) = items
        logger.warning("%s with %s is left out: %s", name, knobs, error)
        self._search.tell(name, knobs, speedup=0)
        return []

    def _winners(self) -> dict[str, Knobs]:
        return {w.name: w.best for w in self._search.workloads.values() if w.best != w.start}

    def _conclude(self) -> float:
        """Keeps the winners that win clearly again. Returns the whole model's speed-up."""
        whole = 1.0
        for rounds in (_FINAL_ROUNDS, _CONFIRMING_ROUNDS, 0):  # again, if some were dropped
            winners = self._winners()
            measured = self._measure_together(winners, rounds) if winners and rounds else {}
            whole = measured[WHOLE_MODEL].speedup if measured else 1.0
            for each in map(self._search.workloads.__getitem__, winners):
                own = measured.get(each.name)
                if own and _gains(own, each.start, each.best) and own.floor > 1 and whole > 1:
                    each.speedup = own.speedup
                else:
                    each.best, each.speedup = each.start, 1.0
            if self._winners() == winners or (self._max_error is None and self._winners()):
                break
        self._save()
        # The kernels' own times are the steadier, so the whole gains no more than they explain.
        saved = sum(each.before_us - each.after_us for each in self._search.workloads.values())
        total = self._baseline.microseconds[WHOLE_MODEL]
        return min(whole, total / max(total - saved, 1e-3)) if self._winners() else 1.0

    def _measure_together(self, chosen: dict[str, Knobs], rounds: int) -> dict[str, Measurement]:
        """Empty if they fail."""
        try:
            if self._keeps_the_error(chosen):
                self._trials.build(chosen)
                return self._trials.time(rounds)
        except TvmEpError as error:
            logger.warning("some winners are left out, as they fail together: %s", error)
        return {}

    def _partition_moves(self) -> Iterator[list[str]]:
        """Sets of partitions to try on ORT. A small one gains too little to be measured alone."""
        shares = self._baseline.partition_shares
        large = sorted(
            (key for key in shares if shares[key] >= _LARGE_PARTITION), key=shares.__getitem__
        )
        if small := [key for key in shares if key not in large]:
            yield small
        yield from ([key] for key in large)
        if len(large) + bool(small) > 1:
            yield list(shares)

    def _leave_partitions(
        self, moves: Sequence[list[str]], speedup: float, deadline: float
    ) -> float:
        """Returns the whole model's speed-up."""
        for move in moves:
            if time.monotonic() > deadline:
                break
            self._on_step(f"Trying {len(move)} partition(s) on ORT")
            on_ort = self._on_ort | {key: {"on_ort": 1} for key in move}
            first = self._measure_together(self._winners() | on_ort, _SCREENING_ROUNDS)
            if first and first[WHOLE_MODEL].speedup >= speedup * _MIN_GAIN:
                again = self._trials.time(_FINAL_ROUNDS)[WHOLE_MODEL]
                if again.speedup >= speedup * _MIN_GAIN and again.floor > speedup:
                    self._on_ort, speedup = on_ort, again.speedup
                    self._save()
        return speedup

    def _status(self, count: int) -> str:
        workloads = self._search.workloads.values()
        speedup = sum(w.before_us for w in workloads) / sum(w.after_us for w in workloads)
        tried = sum(len(each.tried) for each in workloads)
        return f"Trying {count} candidates; after {tried}, the kernels are {speedup:.2f}x as fast"


def _gains(measurement: Measurement | None, start: Knobs, knobs: Knobs, over: float = 1) -> bool:
    """The same code cannot be faster, unless its work is split otherwise."""
    is_split_anew = knobs.get("task_size") != start.get("task_size")
    if measurement is None or not (measurement.code_changed or is_split_anew):
        return False
    return measurement.speedup >= over * _MIN_GAIN
