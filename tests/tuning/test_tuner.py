"""The tuner's decisions, on a simulated machine whose true speeds are known."""

import math
import types

import pytest

from tvm_ep.errors import TvmEpError
from tvm_ep.runtime import tuning_log
from tvm_ep.tuning import search, tune, tuner
from tvm_ep.tuning.trials import WHOLE_MODEL, Baseline, Measurement

SPACE = {"a": (1, 2, 3, 4), "b": (1, 2, 3, 4)}
COSTS = {"gemm large": 900.0, "gemm small": 100.0, "gemm negligible": 0.1}
FASTEST = {"a": 3, "b": 2}
TRIAL_S = 10


def true_speed(knobs):
    """Each knob is 20% better at its best value, and 10% worse at 1."""
    factors = [
        1.2 if FASTEST[k] == value else 0.9 if value == 1 else 1 for k, value in knobs.items()
    ]
    return math.prod(factors)


class Machine:
    """Stands in for `Trials`, and for the clock."""

    def __init__(self):
        self.now, self.built = 0.0, []
        self.on_build = lambda candidates: None
        self.luck = lambda rounds: 1.0
        self.speed, self.steadiness = true_speed, 1

    def __call__(self, job):
        self.baseline = job.baseline
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def start(self):
        self.now += TRIAL_S
        return Baseline(COSTS | {WHOLE_MODEL: sum(COSTS.values())}, "simulated", 0)

    def build(self, candidates, timeout_s):
        self.now += TRIAL_S
        self.built.append(candidates)
        self.on_build(candidates)

    def time(self, rounds, timeout_s):
        speedups = {
            name: self.luck(rounds) * self.speed(knobs) / self.speed(self.baseline.get(name, {}))
            for name, knobs in self.built[-1].items()
        }
        after = sum(cost / speedups.get(name, 1) for name, cost in COSTS.items())
        speedups[WHOLE_MODEL] = sum(COSTS.values()) / after
        return {name: Measurement(x, x * self.steadiness, True) for name, x in speedups.items()}


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setitem(search.SPACES, "gemm", SPACE)
    monkeypatch.setattr(tuning_log, "_shipped_records", lambda target: [])
    monkeypatch.setattr(tuner, "Trials", machine)
    monkeypatch.setattr(tuner, "time", types.SimpleNamespace(monotonic=lambda: machine.now))
    return machine


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def best_in(log):
    return tuning_log.knobs_for(log, "")


def test_it_finds_the_fastest_knobs_and_passes_over_cheap_kernels(machine, log):
    result = tune(b"", {}, log, minutes=60)
    assert best_in(log) == {"gemm large": FASTEST, "gemm small": FASTEST}
    assert result.before_ms / result.after_ms == pytest.approx(1.44, abs=0.01)
    assert [kernel.workload for kernel in result.kernels] == list(COSTS)
    assert result.kernels[-1].trials == 0


def test_it_ends_on_time(machine, log):
    tune(b"", {}, log, minutes=1.5)
    assert 90 - 3 * TRIAL_S < machine.now <= 90


def test_a_win_that_is_not_repeated_does_not_count(machine, log):
    machine.speed = lambda knobs: 1
    machine.luck = lambda rounds: 2 if rounds == tuner._SCREENING_ROUNDS else 1
    result = tune(b"", {}, log, minutes=3)
    assert best_in(log) == {"gemm large": {}, "gemm small": {}}
    assert result.after_ms == result.before_ms


def test_winners_that_lose_the_last_measurement_are_dropped(machine, log):
    machine.luck = lambda rounds: 0.5 if rounds == tuner._FINAL_ROUNDS else 1
    tune(b"", {}, log, minutes=60)
    assert best_in(log) == {"gemm large": {}, "gemm small": {}}


def test_a_win_that_is_within_the_noise_is_dropped(machine, log):
    machine.steadiness = 0.6
    tune(b"", {}, log, minutes=60)
    assert best_in(log) == {"gemm large": {}, "gemm small": {}}


def test_a_candidate_that_fails_is_left_out_and_the_others_are_not(machine, log, caplog):
    def crash(candidates):
        if candidates.get("gemm small", {}).get("a") == FASTEST["a"]:
            raise TvmEpError("the process was killed by SIGSEGV")

    machine.on_build = crash
    tune(b"", {}, log, minutes=60)
    assert best_in(log)["gemm large"] == FASTEST
    assert best_in(log)["gemm small"]["b"] == FASTEST["b"]
    assert best_in(log)["gemm small"].get("a") != FASTEST["a"]
    assert "gemm small" in caplog.text
    assert "gemm large" not in caplog.text


def test_ctrl_c_keeps_what_was_found_and_the_next_run_resumes(machine, log):
    def interrupt(candidates):
        if len(machine.built) == 7:
            raise KeyboardInterrupt

    machine.on_build = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(b"", {}, log, minutes=60)
    assert true_speed(best_in(log)["gemm large"]) > 1
    done = [candidates["gemm large"] for candidates in machine.built[:6]]

    tune(b"", {}, log, minutes=60)
    resumed = [candidates.get("gemm large") for candidates in machine.built[7:-1]]
    assert resumed
    assert not any(knobs in done for knobs in resumed)
    assert best_in(log)["gemm large"] == FASTEST


def test_the_lines_that_a_log_had_are_kept(machine, log):
    log.write_text(foreign := tuning_log.Record("gemm large", {"a": 1}, "other").to_line())
    tune(b"", {}, log, minutes=2)
    assert log.read_text().startswith(foreign)
    assert len(tuning_log.read(log)) == 3
