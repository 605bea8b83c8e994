"""`tvm-ep tune`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tvm_ep.cli import arguments, terminal
from tvm_ep.cli.feeds import make_feed_sets
from tvm_ep.cli.signature import read_inputs
from tvm_ep.tuning.tuner import Tuner, TuningResult

_INTERRUPTED = 130


def tune(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    shapes: arguments.Shapes = None,
    minutes: Annotated[float, typer.Option(metavar="X", help="The time to spend in all.")] = 5,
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
    """
    options = arguments.provider_options(option, executor=executor, target=target)
    feed_sets = make_feed_sets(read_inputs(model), shapes, inputs)
    tuner = Tuner(model, feed_sets, output, minutes, threads, options)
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
    if tuner.result().kernels and output.exists():
        print(f"Use it with --tuning-file {output}. The same command resumes the search.")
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
    if result.before_ms and result.after_ms:
        print(
            f"The whole model: {result.before_ms:.4g} ms before and {result.after_ms:.4g} ms "
            f"after, {result.before_ms / result.after_ms:.2f} times as fast."
        )
