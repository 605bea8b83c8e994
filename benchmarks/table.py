"""The speed table: every model of the zoo against ORT's CPU provider and OpenVINO."""

import dataclasses
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import arguments, chart, peers, placement, zoo
from tvm_ep.errors import TvmEpError
from tvm_ep.measure import sessions, timing
from tvm_ep.measure.accuracy import relative_error
from tvm_ep.measure.worker import Worker
from tvm_ep.runtime import cpu

FORMAT_VERSION = 1
_SHAPES = {"main": False, "second": True}
_PACKAGES = ("tvm-ep", "apache-tvm", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Row:
    model: str
    shape: str
    threads: int
    ort_ms: float
    tvm_ms: float
    over_ort: float  # speed ratios, so more is better
    over_openvino: float | None
    error: float
    compile_s: float  # to create the first session; all rows of a model share it
    share_on_tvm: float
    disturbed: bool  # other processes took some of the cores

    @property
    def is_right(self) -> bool:
        return self.error <= zoo.MODELS[self.model].tolerance


@dataclass(frozen=True)
class Plan:
    threads: Sequence[int]
    shapes: Sequence[str]
    provider_options: Mapping[str, str]
    openvino: bool
    rounds: int


def main(
    models: arguments.Models = None,
    threads: Annotated[list[int] | None, typer.Option("--threads", "-t", help="[1, 2]")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="main (the default) or second.")] = None,
    option: arguments.ProviderOptions = None,
    openvino: Annotated[bool, typer.Option(help="Time it too, if it is installed.")] = True,
    cold: Annotated[bool, typer.Option("--cold/--cached", help="Start with no cache.")] = True,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the rows here.")] = None,
    svg_path: Annotated[Path | None, typer.Option("--svg", help="Draw a chart here.")] = None,
) -> None:
    """Time the zoo against ORT and OpenVINO, and print a Markdown table."""
    if unknown := set(shape or []) - set(_SHAPES):
        raise typer.BadParameter(f"a shape is 'main' or 'second', not {unknown.pop()!r}")
    names, rows, failed = arguments.models(models), [], False
    print(_HEADER, flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as empty, Worker() as worker:
            options = ({"cache_dir": empty} if cold else {}) | arguments.provider_options(option)
            with_openvino = openvino and peers.has_openvino()
            plan = Plan(threads or [1, 2], shape or ["main"], options, with_openvino, rounds)
            try:
                own = worker.call(measure, name, plan)
            except TvmEpError as error:
                own, failed = [], True
                print(f"| {name} | FAILED: {' '.join(str(error).split())} |", flush=True)
        rows += own
        for row in own:
            print(_markdown(row), flush=True)
    print("", *_footer(rows), sep="\n")
    if json_path:
        document = {"version": FORMAT_VERSION, "machine": _machine()}
        document["rows"] = [dataclasses.asdict(row) for row in rows]
        json_path.write_text(json.dumps(document, indent=1) + "\n")
    if svg_path and rows:
        svg_path.write_text(_chart(rows))
    sys.exit(int(failed or not all(row.is_right for row in rows)))


def measure(name: str, plan: Plan) -> list[Row]:
    """Run it in a new process: a warm one has TVM imported, and kernels in memory."""
    path, rows, compile_s, shares = zoo.path(name), [], None, {}
    for threads in plan.threads:
        runners = {"ort": peers.ort(path, threads, zoo.MODELS[name].has_denormals)}
        started = time.perf_counter()
        session = sessions.on_tvm(path, threads, plan.provider_options)
        compile_s = compile_s or time.perf_counter() - started
        runners["tvm"] = lambda feeds, session=session: session.run(None, feeds)
        if plan.openvino:
            runners["openvino"] = peers.openvino(path, threads)
        for shape in plan.shapes:
            feeds = zoo.feeds(name, alt=_SHAPES[shape])
            error = relative_error(runners["tvm"](feeds), runners["ort"](feeds))
            runs = {peer: lambda run=run, feeds=feeds: run(feeds) for peer, run in runners.items()}
            comparison = timing.compare(runs, rounds=plan.rounds)
            if shape not in shares and session.report().fallbacks:
                shares[shape] = placement.share_on_tvm(path, feeds, plan.provider_options)
            ort, ours, other = (comparison.timings.get(peer) for peer in ("ort", "tvm", "openvino"))
            row = Row(
                model=name,
                shape=shape,
                threads=threads,
                ort_ms=ort.median_ms,
                tvm_ms=ours.median_ms,
                over_ort=ours.speedup,
                over_openvino=other and ours.speedup / other.speedup,
                error=error,
                compile_s=compile_s,
                share_on_tvm=shares.get(shape, 1.0),
                disturbed=comparison.is_disturbed(threads),
            )
            rows.append(row)
    return rows


_HEADER = (
    "| model | shape | threads | ORT ms | tvm_ep ms | speed over ORT | over OpenVINO "
    "| error | compile s | time on TVM |\n|---|---|" + "--:|" * 8
)


def _markdown(row: Row) -> str:
    cells = [
        row.model,
        row.shape,
        str(row.threads),
        f"{row.ort_ms:.4g}",
        f"{row.tvm_ms:.4g}",
        f"{row.over_ort:.2f}" + "*" * row.disturbed,
        f"{row.over_openvino:.2f}" if row.over_openvino else "",
        f"{row.error:.0e}" + ("" if row.is_right else " WRONG"),
        f"{row.compile_s:.1f}",
        f"{row.share_on_tvm:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def _footer(rows: Sequence[Row]) -> list[str]:
    lines = []
    for shape, threads in sorted({(row.shape, row.threads) for row in rows}):
        own = [row for row in rows if (row.shape, row.threads) == (shape, threads)]
        means = [f"{statistics.geometric_mean(row.over_ort for row in own):.2f} over ORT"]
        if over_openvino := [row.over_openvino for row in own if row.over_openvino]:
            means.append(f"{statistics.geometric_mean(over_openvino):.2f} over OpenVINO")
        lines.append(f"- Geometric mean, {shape} shape, {_threads(threads)}: {', '.join(means)}.")
    if any(row.disturbed for row in rows):
        lines.append("- `*`: other processes took some of the cores, so measure it again.")
    return [*lines, f"- {_machine()}."]


def _chart(rows: Sequence[Row]) -> str:
    series: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.shape == rows[0].shape:
            series.setdefault(f"tvm_ep, {_threads(row.threads)}", {})[row.model] = row.over_ort
            if row.over_openvino:
                theirs = series.setdefault(f"OpenVINO, {_threads(row.threads)}", {})
                theirs[row.model] = row.over_ort / row.over_openvino
    return chart.bars("Speed over ONNX Runtime's CPU provider (more is better)", series)


def _threads(count: int) -> str:
    return f"{count} thread" + "s" * (count > 1)


def _machine() -> str:
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    versions = [f"{name} {installed[name].version}" for name in _PACKAGES if name in installed]
    return ", ".join([f"{cpu.host().model} ({timing.available_cores()} cores)", *versions])
