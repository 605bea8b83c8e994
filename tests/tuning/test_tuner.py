"""The tuner's decisions, on a simulated machine whose true speeds are known."""

import math
import types

import pytest

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.knobs import SPACES
from tvm_ep.tuning import tune, tuner
from tvm_ep.tuning.bench import WHOLE_MODEL, Baseline, Measurement
from tvm_ep.tuning.errors import Errors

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
        self.partitions = {}  # each one's share of the time, and the whole model's speed without it
        self.bad_luck = 1  # of the error on the inputs that are kept aside
        self.layers = {}  # in each precision, each one's saving and error

    def __call__(self, job):
        self.baseline = job.baseline
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def start(self, baseline=None, **changes):
        self.now += TRIAL_S
        self.baseline = baseline or self.baseline
        times = COSTS | {WHOLE_MODEL: sum(COSTS.values())}
        shares = {name: share for name, (share, _) in self.partitions.items()}
        return Baseline(times, "simulated", 0, self.spaces(), shares, tuple(self.layers))

    def spaces(self):
        return dict.fromkeys(COSTS, SPACE)

    def levels(self, candidates):
        chosen = {**self.baseline, **candidates}
        return {name: chosen[f"layer {name}"]["precision"] for name in self.layers}

    def savings(self, candidates, rounds):
        levels = self.levels(candidates).items()
        return {f"layer {name}": self.layers[name][level][0] for name, level in levels}

    def errors(self, candidates, with_aside=False):
        self.now += 1
        self.built.append({name: candidates[name] for name in candidates if name in COSTS})
        levels = self.levels(candidates).items()
        error = math.hypot(*(self.layers[name][level][1] for name, level in levels))
        return Errors([error], [error * self.bad_luck] * with_aside)

    def build(self, candidates):
        self.now += TRIAL_S
        self.built.append(candidates)
        self.on_build(candidates)

    def time(self, rounds, over_float32=False):
        speedups = {
            name: self.luck(rounds) * self.speed(knobs) / self.speed(self.baseline.get(name, {}))
            for name, knobs in self.built[-1].items()
            if name in COSTS
        }
        after = sum(cost / speedups.get(name, 1) for name, cost in COSTS.items())
        speedups[WHOLE_MODEL] = sum(COSTS.values()) / after * (1.5 if over_float32 else 1)
        for name in self.partitions.keys() & self.built[-1].keys():
            speedups[WHOLE_MODEL] *= self.partitions[name][1]
        return {name: Measurement(x, x * self.steadiness, True) for name, x in speedups.items()}


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setitem(SPACES, "gemm", SPACE)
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


def test_only_the_partitions_that_ort_runs_faster_are_left_to_it(machine, log):
    machine.partitions = {"partition a": (0.6, 0.7), "partition b": (0.3, 1.2)}
    machine.partitions |= {"partition c": (0.02, 1.02), "partition d": (0.02, 1.02)}
    result = tune(b"", {}, log, minutes=60)
    left = [name for name, knobs in best_in(log).items() if knobs.get("on_ort")]
    assert sorted(left) == ["partition b", "partition c", "partition d"]
    assert result.before_ms / result.after_ms == pytest.approx(1.44 * 1.2 * 1.02**2, abs=0.01)


MEDIUM = {"matmul_precision": "medium"}
STEADY = ((0, 0), (10, 1e-6), (15, 1e-4))


def precisions(machine, log, **layers):
    machine.layers = {f"steady{number}": STEADY for number in range(20)} | layers
    result = tune(b"", [{}, {}], log, minutes=10, provider_options=MEDIUM, max_error=1e-3).precision
    levels = {name[6:]: k["precision"] for name, k in best_in(log).items() if name[:6] == "layer "}
    assert [tuner.PRECISIONS[level] for level in levels.values()] == list(result.layers.values())
    assert max(result.error, result.error_aside) <= 1e-3
    return levels


def test_only_the_layers_that_magnify_rounding_are_kept_wide(machine, log):
    levels = precisions(
        machine,
        log,
        touchy=((0, 0), (10, 1e-4), (15, 1e-2)),
        wild=((0, 0), (10, 5e-3), (15, math.inf)),
        no_faster=((0, 0), (-1, 1e-6), (0, 1e-5)),
    )
    narrow = dict.fromkeys(machine.layers, 2)
    assert levels == narrow | {"touchy": 1, "wild": 0, "no_faster": 0}


def test_the_error_goes_to_the_layers_that_save_the_most(machine, log):
    costly = {name: ((0, 0), (1, 1e-6), (us, 3.5e-4)) for name, us in (("a", 2), ("b", 900))}
    levels = precisions(machine, log, **costly)
    assert (levels["a"], levels["b"]) == (1, 2)


def test_a_mix_that_fails_on_the_inputs_kept_aside_is_widened(machine, log):
    machine.bad_luck = 4
    assert 0 < list(precisions(machine, log).values()).count(2) < 20


def test_a_largest_error_needs_a_narrower_precision_to_choose_from(log):
    with pytest.raises(OptionError, match="matmul_precision=high or medium"):
        tune(b"", {}, log, max_error=1e-3)
