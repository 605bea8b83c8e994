"""`tvm-ep explain`."""

import logging
from typing import Annotated

import typer

from tvm_ep.cli import arguments, terminal
from tvm_ep.cli.feeds import MissingShapeError, make_feeds
from tvm_ep.cli.signature import read_inputs
from tvm_ep.measure import sessions

logger = logging.getLogger(__name__)


def explain(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    shapes: arguments.Shapes = None,
    nodes: Annotated[bool, typer.Option("--nodes", help="List every node.")] = False,
    as_json: arguments.Json = False,
    threads: arguments.Threads = 0,
    executor: arguments.Executor = None,
    target: arguments.Target = None,
    tuning_file: arguments.TuningFile = None,
    option: arguments.Options = None,
) -> None:
    """Show where each node runs, and why.

    It also shows the memory of one run, for which free dimensions need --shape or --input.

    \b
    tvm-ep explain model.onnx
    tvm-ep explain model.onnx --shape input_ids=1x128 --json
    """
    options = arguments.provider_options(
        option, executor=executor, target=target, tuning_file_path=tuning_file
    )
    asked_to_run = bool(shapes or inputs)
    try:
        feeds = make_feeds(read_inputs(model), shapes, inputs)
    except MissingShapeError as error:
        if asked_to_run:
            raise
        feeds = None
        logger.warning("the arena is not measured: %s", error)
    with terminal.working(f"Compiling {model.name}"):
        session = sessions.on_tvm(model, threads, options)
    try:
        if feeds is not None:
            session.run(None, feeds)
    except Exception as error:
        if asked_to_run:
            raise
        logger.warning("the arena is not measured: made-up inputs fail (%s); give --input", error)
    report = session.report()
    if as_json:
        terminal.print_json(report.to_dict())
        return
    if nodes:
        rows = [(n.provider, n.op_type, f"{n.name}  {n.reason or ''}") for n in report.nodes]
        terminal.print_table(("on", "operator", "node"), rows, text_column=2)
        print()
    print(report)
