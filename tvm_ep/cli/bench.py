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
from tvm_ep.measure.noise import measure_noise
from tvm_ep.measure.peak import Peak, measure_peak
from tvm_ep.measure.profile import KernelProfile, profile
from tvm_ep.runtime.host.cores import physical_cores

logger = logging.getLogger(__name__)

_OPERATORS_SHOWN = 6
_MOST = 0.5  # of the time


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
            "a quantised model, or as much as ORT's own answer moves when its floats are nudged.",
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

    The two take turns, and the speed is the ratio of their median times. The command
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
    threads = threads or physical_cores()
    reference = sessions.on_cpu(source, threads)
    want = reference.run(None, feeds)
    with terminal.working(f"Compiling {name}"):
        started = time.perf_counter()
        session = sessions.on_tvm(source, threads, options)
        load_s = time.perf_counter() - started
    got, report = session.run(None, feeds), session.report()
    error: float | None = relative_error(got, want)
    allowed = tolerance_for(n.op_type for n in report.nodes) if tolerance is None else tolerance
    agrees: bool | None = relative_error(got, want) <= allowed
    noise = None
    if relative_error(reference.run(None, feeds), want) > allowed:
        logger.warning("the answers are not checked: they change from run to run")
        error = agrees = None
    elif not agrees and tolerance is None:
        with terminal.working("Measuring the model's own noise"):
            by_output = measure_noise(source, feeds, want, threads, options)
        noise = max(each.largest for each in by_output)
        agrees = all(
            relative_error(ours, theirs) <= allowed or each.explains(ours, theirs)
            for each, ours, theirs in zip(by_output, got, want, strict=True)
        )
        if agrees and any(each.drowns_the_answer for each in by_output):
            logger.warning("the answers are not checked: on these inputs they are mostly noise")
            agrees = None
    with terminal.working("Timing"):
        runs = {
            "cpu": partial(reference.run, None, feeds),
            "tvm": partial(session.run, None, feeds),
        }
        comparison = timing.compare(runs, rounds=rounds)
    if comparison.is_disturbed(threads):
        logger.warning("other processes kept %.1f cores busy meanwhile", comparison.busy_cores)
    cpu_ms, tvm_ms = (comparison.timings[name].median_ms for name in ("cpu", "tvm"))
    result = {
        "model": name,
        "shapes": {key: list(value.shape) for key, value in feeds.items()},
        "threads": threads,
        "cpu_ms": cpu_ms,
        "tvm_ms": tvm_ms,
        "speedup": cpu_ms / tvm_ms,
        "error": error if error != math.inf else None,  # JSON has no infinity
        "noise": noise,
        "agrees": agrees,
        "load_s": load_s,
        "compiles": report.compiles,
        "nodes": len(report.nodes),
        "nodes_on_tvm": len(report.nodes) - len(report.fallbacks),
        "tuned_kernels": report.tuned_kernels,
    }
    if not as_json:
        _print_result(result)
        print(terminal.placement(report))
    could_narrow = not as_json and "matmul_precision" not in options
    could_narrow &= any(_is_float32_product(call.workload) for call in report.calls)
    del reference, session, runs  # a large model's weights would be held a third time
    kernels = _profile(source, feeds, threads, options) if with_profile or could_narrow else []
    if could_narrow:
        _suggest_precision(kernels, tvm_ms)
    if with_profile:
        peak = _peak(threads)
        result["peak"] = dataclasses.asdict(peak)
        result["kernels"] = [dataclasses.asdict(kernel) for kernel in kernels]
        if not as_json:
            print_kernels(kernels, peak)
    if as_json:
        terminal.print_json(result)
    if agrees is False:
        raise TvmEpError(f"the answers differ by {error:.1e}, and --tolerance is {allowed:g}")


def measure_kernels(
    model: sessions.Model, feeds: Feeds, threads: int, options: dict[str, str]
) -> tuple[list[KernelProfile], Peak]:
    return _profile(model, feeds, threads, options), _peak(threads)


def _profile(
    model: sessions.Model, feeds: Feeds, threads: int, options: dict[str, str]
) -> list[KernelProfile]:
    with terminal.working("Profiling"):
        return profile(sessions.on_tvm(model, threads, options | {"profile": "true"}), feeds)


def _peak(threads: int) -> Peak:
    with terminal.working("Measuring this machine's peak"):
        timing.wait_for_idle_threads()
        return measure_peak(threads)


def _is_float32_product(workload: str) -> bool:
    return "float32" in workload.split() and not workload.startswith(("loops", "top_k"))


def _suggest_precision(kernels: Sequence[KernelProfile], run_ms: float) -> None:
    """Only if products take most of the whole run, which includes all that ORT does in it."""
    products = (kernel for kernel in kernels if _is_float32_product(kernel.workload))
    whole_ms = max(run_ms, sum(kernel.milliseconds for kernel in kernels))
    share = sum(kernel.milliseconds for kernel in products) / whole_ms
    if share > _MOST:
        print(
            f"Float32 products take {share:.0%} of the time. They may run up to twice as fast "
            "with `-O matmul_precision=high`, at an error of at most 1e-3 each."
        )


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
    print(f"  CPU provider {result['cpu_ms']:10.4g} ms")
    print(f"  TVM provider {result['tvm_ms']:10.4g} ms  ({how} in {result['load_s']:.1f} s)")
    print(f"TVM is {result['speedup']:.2f} times as fast. The answers {verdict}{error}.")
    if result["noise"] is not None:
        print(f"ORT differs from itself by {result['noise']:.0e} after a change of rounding.")
