"""`tvm-ep bench`."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tvm_ep.cli import arguments, terminal
from tvm_ep.cli.feeds import Feeds, make_feeds
from tvm_ep.cli.signature import read_inputs
from tvm_ep.errors import TvmEpError
from tvm_ep.measure import demo, sessions, timing
from tvm_ep.measure.accuracy import relative_error, tolerance_for
from tvm_ep.measure.peak import Peak, measure_peak
from tvm_ep.measure.profile import KernelProfile, profile

logger = logging.getLogger(__name__)

_OPERATORS_SHOWN = 6


def bench(
    model: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="An .onnx file. By default, a built-in network."),
    ] = None,
    inputs: arguments.Inputs = None,
    shapes: arguments.Shapes = None,
    threads: arguments.Threads = 0,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Turns for each provider.")] = 7,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="X",
            help="The error allowed, over an output's largest value. By default 1e-3, or 5e-2 for "
            "a quantised model.",
        ),
    ] = None,
    with_profile: Annotated[
        bool, typer.Option("--profile", help="List each kernel, beside this machine's peak.")
    ] = False,
    as_json: arguments.Json = False,
    executor: arguments.Executor = None,
    target: arguments.Target = None,
    tuning_file: arguments.TuningFile = None,
    option: arguments.Options = None,
) -> None:
    """Time a model against ONNX Runtime's CPU provider.

    The two take turns, and the speed is the median of the ratios within each round. The command
    fails if their answers differ.

    \b
    tvm-ep bench
    tvm-ep bench model.onnx --shape image=1x3x224x224 --threads 2 --profile
    """
    options = arguments.provider_options(
        option, executor=executor, target=target, tuning_file_path=tuning_file
    )
    source, name = (model, model.name) if model else (demo.encoder(), demo.DESCRIPTION)
    if not (model or shapes or inputs):
        shapes = [f"{dimension}={size}" for dimension, size in demo.DIMENSIONS.items()]
    feeds = make_feeds(read_inputs(source), shapes, inputs)
    threads = threads or timing.physical_cores()
    reference = sessions.on_cpu(source, threads)
    want = reference.run(None, feeds)
    with terminal.working(f"Compiling {name}"):
        started = time.perf_counter()
        session = sessions.on_tvm(source, threads, options)
        load_s = time.perf_counter() - started
    error: float | None = relative_error(session.run(None, feeds), want)
    report = session.report()
    if tolerance is None:
        tolerance = tolerance_for(node.op_type for node in report.nodes)
    if relative_error(reference.run(None, feeds), want) > tolerance:
        logger.warning("the answers are not checked: they change from run to run")
        error = None
    with terminal.working("Timing"):
        runs = {
            "cpu": partial(reference.run, None, feeds),
            "tvm": partial(session.run, None, feeds),
        }
        comparison = timing.compare(runs, rounds=rounds)
    if comparison.is_disturbed(threads):
        logger.warning("other processes kept %.1f cores busy meanwhile", comparison.busy_cores)
    result = {
        "model": name,
        "shapes": {key: list(value.shape) for key, value in feeds.items()},
        "threads": threads,
        "cpu_ms": comparison.timings["cpu"].median_ms,
        "tvm_ms": comparison.timings["tvm"].median_ms,
        "speedup": comparison.timings["tvm"].speedup,
        "error": error if error != math.inf else None,  # JSON has no infinity
        "agrees": None if error is None else error <= tolerance,
        "load_s": load_s,
        "compiles": report.compiles,
        "nodes": len(report.nodes),
        "nodes_on_tvm": len(report.nodes) - len(report.fallbacks),
        "tuned_kernels": report.tuned_kernels,
    }
    if not as_json:
        _print_result(result)
        print(terminal.placement(report))
    if with_profile:
        kernels, peak = measure_kernels(source, feeds, threads, options)
        result["peak"] = dataclasses.asdict(peak)
        result["kernels"] = [dataclasses.asdict(kernel) for kernel in kernels]
        if not as_json:
            print_kernels(kernels, peak)
    if as_json:
        terminal.print_json(result)
    if error is not None and error > tolerance:
        raise TvmEpError(f"the answers differ by {error:.1e}, and --tolerance is {tolerance:g}")


def measure_kernels(
    model: sessions.Model, feeds: Feeds, threads: int, options: dict[str, str]
) -> tuple[list[KernelProfile], Peak]:
    with terminal.working("Profiling"):
        kernels = profile(sessions.on_tvm(model, threads, options | {"profile": "true"}), feeds)
        timing.wait_for_idle_threads()
        return kernels, measure_peak(threads)


def print_kernels(kernels: Sequence[KernelProfile], peak: Peak) -> None:
    total_ms = sum(kernel.milliseconds for kernel in kernels)
    print(
        f"\n{len(kernels)} kernels take {total_ms:.4g} ms. This machine's peak is "
        f"{peak.gflops:.0f} GFLOP/s, and {peak.gigabytes_per_s:.0f} GB/s from main memory.\n"
    )
    header = ("ms", "share", "calls", "GFLOP/s", "of peak", "GB/s", "of peak", "kernel")
    rows = [
        (
            f"{kernel.milliseconds:.3f}",
            f"{kernel.share:.1%}",
            str(kernel.calls),
            f"{kernel.gflops:.1f}" if kernel.gflops else "",
            f"{kernel.gflops / peak.gflops:.0%}" if kernel.gflops else "",
            f"{kernel.gigabytes_per_s:.1f}",
            f"{kernel.gigabytes_per_s / peak.gigabytes_per_s:.0%}",
            _label(kernel),
        )
        for kernel in kernels
    ]
    terminal.print_table(header, rows, text_column=-1)


def _label(kernel: KernelProfile) -> str:
    distinct = list(dict.fromkeys(kernel.operators))
    operators = "+".join(distinct[:_OPERATORS_SHOWN] + ["..."] * (len(distinct) > _OPERATORS_SHOWN))
    return f"{kernel.workload or (kernel.nodes or [kernel.symbol])[-1]} ({operators})"


def _print_result(result: dict[str, Any]) -> None:
    shapes = (f"{name}={'x'.join(map(str, shape))}" for name, shape in result["shapes"].items())
    error = "" if result["error"] is None else f", with an error of {result['error']:.0e}"
    verdict = {True: "agree", False: "DIFFER", None: "were not checked"}[result["agrees"]]
    how = "compiled" if result["compiles"] else "loaded"
    print(f"{result['model']}: {' '.join(shapes)}, threads={result['threads']}")
    print(f"  CPU provider {result['cpu_ms']:10.3f} ms")
    print(f"  TVM provider {result['tvm_ms']:10.3f} ms  ({how} in {result['load_s']:.1f} s)")
    print(f"TVM is {result['speedup']:.2f} times as fast. The answers {verdict}{error}.")
