"""`tvm-ep tune`."""

import collections
import logging
import time
from pathlib import Path
from typing import Annotated

import typer

from tvm_ep.cli import arguments, terminal
from tvm_ep.cli.feeds import make_feed_sets
from tvm_ep.cli.signature import read_inputs
from tvm_ep.tuning.results import PrecisionResult, TuningResult
from tvm_ep.tuning.tuner import Tuner

logger = logging.getLogger(__name__)

_INTERRUPTED = 130
_RANDOM_DRAWS = 3


def tune(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    shapes: arguments.Shapes = None,
    minutes: Annotated[float, typer.Option(metavar="X", help="The time to spend in all.")] = 5,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="With -O matmul_precision=high or medium: keep layers wide until the outputs are "
            "this close to float32's, as a share of the largest value.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="LOG", help="The log to write, or resume.")
    ] = Path("tuning_log.jsonl"),
    threads: arguments.Threads = 0,
    executor: arguments.Executor = None,
    target: arguments.Target = None,
    option: arguments.Options = None,
) -> None:
    """Search for faster kernels, and write them to a log.

    Use the log with --tuning-file, or with the option tuning_file_path. Ctrl-C keeps what was
    found, and the same command resumes. Give a name several times to tune for several shapes.

    \b
    tvm-ep tune model.onnx --shape image=1x3x224x224 --minutes 5 --output log.jsonl
    tvm-ep tune bert.onnx --shape input_ids=1x128 --shape input_ids=8x32
    tvm-ep tune model.onnx -i a.npz -i b.npz -i c.npz -O matmul_precision=medium --max-error 1e-3
    """
    options = arguments.provider_options(option, executor=executor, target=target)
    signature = read_inputs(model)
    feed_sets = make_feed_sets(signature, shapes, inputs)
    if max_error is not None and not inputs:
        logger.warning(
            "the error is checked only on random inputs, and real ones may give a much larger one; "
            "give a few with --input"
        )
        for seed in range(1, _RANDOM_DRAWS):
            feed_sets += make_feed_sets(signature, shapes, inputs, seed)
    tuner = Tuner(model, feed_sets, output, minutes, threads, options, max_error)
    started, status = time.monotonic(), 0
    try:
        with terminal.progress_bar() as bar:
            task = bar.add_task("", total=minutes * 60)
            tuner.run(
                lambda step: bar.update(
                    task, description=step, completed=time.monotonic() - started
                )
            )
    except KeyboardInterrupt:
        status = _INTERRUPTED
    print_result(tuner.result())
    if output.exists() and (status == 0 or tuner.result().kernels):
        same = ", and the same options" * bool(option)
        print(f"Use it with --tuning-file {output}{same}. The same command resumes the search.")
    raise typer.Exit(status)


def print_result(result: TuningResult) -> None:
    rows = [
        (
            f"{kernel.before_us:.1f}",
            f"{kernel.after_us:.1f}",
            f"{kernel.before_us / kernel.after_us:.2f}",
            str(kernel.trials),
            f"{kernel.workload}  " + " ".join(f"{k}={v}" for k, v in kernel.knobs.items()),
        )
        for kernel in result.kernels
    ]
    if rows:
        header = ("before us", "after us", "speed", "trials", "kernel")
        terminal.print_table(header, rows, text_column=-1)
    if result.partitions_left_to_ort:
        print(f"Left to ORT, which is faster there: {result.partitions_left_to_ort} partition(s).")
    if result.before_ms and result.after_ms:
        print(
            f"The whole model: {result.before_ms:.4g} ms before and {result.after_ms:.4g} ms "
            f"after, {result.before_ms / result.after_ms:.2f} times as fast."
        )
    if result.precision:
        _print_precision(result.precision)


def _print_precision(result: PrecisionResult) -> None:
    counts = collections.Counter(result.layers.values())
    print("\nLayers:", ", ".join(f"{count} {name}" for name, count in counts.items()) or "none")
    if rows := [(result.layers[layer], layer) for layer in result.kept_wide]:
        terminal.print_table(("precision", "layer kept wide for its error"), rows, text_column=-1)
    aside = (
        "" if result.error_aside is None else f", and {result.error_aside:.1e} on those kept aside"
    )
    print(f"The error is {result.error:.1e} on the inputs searched{aside}.")
    print(f"It is {result.speedup:.2f} times as fast as in float32.")
