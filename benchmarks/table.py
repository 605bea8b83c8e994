"""Timing the zoo against ORT's CPU provider and OpenVINO."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import arguments, peers, placement, report, zoo
from benchmarks.results import Results, Row, Score
from tvm_ep.errors import TvmEpError
from tvm_ep.measure import sessions, timing
from tvm_ep.measure.accuracy import relative_error, rms_error
from tvm_ep.measure.worker import Worker

EXTRAS = ("high", "medium", "openvino", "openvino_default")
_SHAPES = {"main": False, "second": True}
_TURN_S = 0.06


@dataclass(frozen=True)
class Plan:
    threads: Sequence[int]
    shapes: Sequence[str]
    provider_options: Mapping[str, str]
    cache: Mapping[str, str]  # the option that names an empty cache, or nothing
    extras: Sequence[str]
    rounds: int


def main(
    models: arguments.Models = None,
    threads: Annotated[list[int] | None, typer.Option("--threads", "-t", help="[1, 2]")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="main (the default) or second.")] = None,
    option: arguments.ProviderOptions = None,
    also: Annotated[
        list[str] | None, typer.Option(help=f"Time this too: {', '.join(EXTRAS)}. Repeatable.")
    ] = None,
    published: Annotated[
        bool, typer.Option("--published", help="Time all that the docs show for each model.")
    ] = False,
    cold: Annotated[bool, typer.Option("--cold/--cached", help="Start with no cache.")] = True,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Add the rows to this file, model by model.")
    ] = None,
) -> None:
    """Time the zoo against ORT and OpenVINO, and print Markdown tables."""
    if unknown := set(shape or []) - set(_SHAPES):
        raise typer.BadParameter(f"a shape is 'main' or 'second', not {unknown.pop()!r}")
    if unknown := set(also or []) - set(EXTRAS):
        raise typer.BadParameter(f"--also takes {', '.join(EXTRAS)}, not {unknown.pop()!r}")
    stored = Results.read(json_path) if json_path and json_path.exists() else Results()
    fresh, options, failed = Results(), arguments.provider_options(option), False
    for name in arguments.models(models):
        extras = sorted({*(also or []), *(_published_extras(name) if published else [])})
        with tempfile.TemporaryDirectory() as empty, Worker() as worker:
            cache = {"cache_dir": empty} if cold else {}
            plan = Plan(threads or [1, 2], shape or ["main"], options, cache, extras, rounds)
            try:
                rows = worker.call(measure, name, plan)
            except TvmEpError as error:
                rows, failed = [], True
                print(f"{name} FAILED: {' '.join(str(error).split())}", file=sys.stderr)
        for row in rows:
            print(_progress(row), file=sys.stderr, flush=True)
        fresh.add(rows)
        stored.add(rows)
        if json_path:
            stored.write(json_path)
    print(report.markdown(fresh))
    sys.exit(int(failed or not all(row.is_right for row in fresh.rows)))


def _published_extras(name: str) -> Sequence[str]:
    if name in zoo.LARGE:
        return EXTRAS
    if name in zoo.GROUPS["float32"]:
        return "high", "openvino"
    is_readable = not name.endswith("_qop")  # OpenVINO refuses QLinearConv's scales by channel
    return ("openvino",) if name in zoo.GROUPS["int8"] and is_readable else ()


def measure(name: str, plan: Plan) -> list[Row]:
    """Run it in a new process: a warm one has TVM imported, and kernels in memory."""
    path, model, rows, compile_s = zoo.path(name), zoo.MODELS[name], [], None
    options = {**plan.cache, **plan.provider_options}
    shares: dict[str, float] = {}
    from_twin: dict[str, float] = {}
    for threads in plan.threads:
        runners = {"ort": peers.ort(path, threads, model.has_denormals)}
        started = time.perf_counter()
        session = sessions.on_tvm(path, threads, options)
        if session.report().compiles:
            compile_s = time.perf_counter() - started
        runners["tvm"] = partial(session.run, None)
        runners |= {extra: _open(extra, path, threads, options) for extra in plan.extras}
        for shape in plan.shapes:
            feeds = zoo.feeds(name, alt=_SHAPES[shape])
            answers = {contender: run(feeds) for contender, run in runners.items()}
            if model.twin and shape not in from_twin:
                exact = sessions.on_cpu(zoo.path(model.twin), threads).run(None, feeds)
                ours, theirs = (rms_error(answers[side], exact) for side in ("tvm", "ort"))
                from_twin[shape] = ours / theirs
            if shape not in shares and session.report().fallbacks:
                shares[shape] = placement.share_on_tvm(path, feeds, options)
            runs = {contender: partial(run, feeds) for contender, run in runners.items()}
            comparison = timing.compare(runs, rounds=plan.rounds, turn_s=_TURN_S, warmup=1)
            scores = {
                side: Score(t.median_ms, t.speedup, relative_error(answers[side], answers["ort"]))
                for side, t in comparison.timings.items()
            }
            row = Row(
                model=name,
                shape=shape,
                threads=threads,
                options=" ".join(f"{key}={value}" for key, value in plan.provider_options.items()),
                scores=scores,
                from_twin=from_twin.get(shape),
                compile_s=compile_s,
                share_on_tvm=shares.get(shape, 1.0),
                disturbed=comparison.is_disturbed(threads),
            )
            rows.append(row)
        del runners, runs, session  # before the next ones are opened
    return rows


def _open(extra: str, path: Path, threads: int, options: Mapping[str, str]) -> peers.Runner:
    if extra.startswith("openvino"):
        return peers.openvino(path, threads, float32=extra == "openvino")
    session = sessions.on_tvm(path, threads, {**options, "matmul_precision": extra})
    return partial(session.run, None)


def _progress(row: Row) -> str:
    speeds = (f"{name} {score.over_ort:.2f}" for name, score in row.scores.items() if name != "ort")
    ort = f"ORT {row.scores['ort'].ms:.4g} ms"
    return f"{row.model}, {row.shape} shape, threads={row.threads}: {ort}; {', '.join(speeds)}"
