"""Make the logs that ship in tuning_logs/, and test the tuner from a bad start."""

import dataclasses
import random
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import arguments, zoo
from tvm_ep.cli.tune import print_result
from tvm_ep.errors import TvmEpError
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.storage import atomic
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.knobs import FOR_ONE_THREAD_COUNT
from tvm_ep.runtime.tuning.tuning_log import Knobs, Record
from tvm_ep.tuning import tune
from tvm_ep.tuning.bench import SLOWER, WHOLE_MODEL, Job, Space
from tvm_ep.tuning.trials import Trials

_REVIEW_SHARE = 0.25  # of the time
_REVIEW_ROUNDS = 7

Minutes = Annotated[float, typer.Option(min=0.1, help="The time to spend in all.")]


def tune_zoo(
    models: arguments.Models = None, minutes: Minutes = 30, threads: arguments.Threads = 2
) -> None:
    """Replace this CPU's log in tuning_logs/, starting from the built-in defaults."""
    names, folder = arguments.models(models), tuning_log.shipped_folder()
    paths = {name: zoo.path(name) for name in names}
    for old in folder.glob(f"*-{cpu.host().model}.jsonl"):
        old.unlink()  # it would be the baseline
    deadline = time.monotonic() + 60 * minutes * (1 - _REVIEW_SHARE)
    winners: dict[str, Record] = {}
    workloads: dict[str, set[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate(names):
            share = max(0.01, (deadline - time.monotonic()) / 60 / (len(names) - index))
            log = Path(scratch) / f"{name}.jsonl"
            print(f"\n{name}, for {share:.1f} minutes", flush=True)
            try:
                result = tune(paths[name], zoo.feeds(name), log, minutes=share, threads=threads)
            except TvmEpError as error:
                print(f"skipped: {error}")
                continue
            print_result(result)
            workloads[name] = {kernel.workload for kernel in result.kernels}
            records = tuning_log.read(log) if log.exists() else []
            won = (r for r in records if _is_worth_shipping(r) and r.workload in workloads[name])
            winners = {record.workload: record for record in won} | winners
        for name, own in workloads.items():
            knobs = {key: record.knobs for key, record in winners.items() if key in own}
            for workload in _losers(name, knobs, Path(scratch)) if knobs else []:
                print(f"dropped, as it slows {name}: {workload}", flush=True)
                del winners[workload]
    records = [dataclasses.replace(winners[key], tried=[]) for key in sorted(winners)]
    if records:
        with atomic.replacing(folder / f"{records[0].cpu}-{records[0].host}.jsonl") as file:
            file.write("".join(record.to_line() for record in records).encode())
    print(f"\n{len(records)} records written to {folder}")


def _is_worth_shipping(record: Record) -> bool:
    """A split over threads would make every model compile anew for that number of threads."""
    return bool(record.knobs) and record.knobs.keys().isdisjoint(FOR_ONE_THREAD_COUNT)


def _losers(name: str, knobs: dict[str, Knobs], scratch: Path) -> list[str]:
    """A shipped record also meets other models, shapes and thread counts than it was tuned for."""
    feed_sets = [zoo.feeds(name), zoo.feeds(name, alt=True)]
    with Trials(Job(zoo.path(name), feed_sets, 1, {}, {}, scratch)) as trials:
        trials.build(knobs)
        measurements = trials.time(_REVIEW_ROUNDS)
    return [key for key in knobs if key in measurements and measurements[key].speedup < SLOWER]


def poor_knobs(
    model: Annotated[str, typer.Argument()] = "minilm",
    minutes: Minutes = 3,
    threads: arguments.Threads = 1,
    option: arguments.ProviderOptions = None,
) -> None:
    """Tune from the slowest of a few random knobs, and compare the result with the defaults."""
    (name,) = arguments.models([model])
    path, feeds, rng = zoo.path(name), zoo.feeds(name), random.Random(0)
    options = arguments.provider_options(option)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Trials(Job(path, [feeds], threads, options, {}, Path(scratch))) as trials,
    ):

        def speedups(knobs: dict[str, Knobs], rounds: int) -> dict[str, float]:
            trials.build(knobs)
            return {key: each.speedup for key, each in trials.time(rounds).items()}

        baseline = trials.start()
        workloads = sorted(set(baseline.microseconds) - {WHOLE_MODEL})
        draws = [
            {key: _random_knobs(baseline.spaces[key], rng) for key in workloads} for _ in range(4)
        ]
        timed = [(draw, speedups(draw, rounds=3)) for draw in draws]
        poor = {key: min(timed, key=lambda pair: pair[1][key])[0][key] for key in workloads}
        poor_speed = speedups(poor, rounds=11)[WHOLE_MODEL]

        log = Path(scratch) / "poor.jsonl"
        records = (Record(*item, baseline.cpu, cpu.host().model) for item in poor.items())
        log.write_text("".join(record.to_line() for record in records))
        print_result(
            tune(path, feeds, log, minutes=minutes, threads=threads, provider_options=options)
        )
        tuned = tuning_log.knobs_for(log, options.get("target", ""), threads)
        tuned_speed = speedups(tuned, rounds=21)[WHOLE_MODEL]
    print(
        f"Speed over the defaults: {poor_speed:.2f} with poor knobs, {tuned_speed:.2f} once tuned."
    )


def _random_knobs(space: Space, rng: random.Random) -> Knobs:
    return {knob: rng.choice(values) for knob, values in space.items()}
