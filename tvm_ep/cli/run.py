"""`tvm-ep run`."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tvm_ep.cli import arguments, terminal
from tvm_ep.cli.feeds import make_feeds
from tvm_ep.cli.signature import read_inputs
from tvm_ep.errors import InvalidInputError
from tvm_ep.measure import sessions
from tvm_ep.runtime.storage import atomic

_VALUES_SHOWN = 6


def run(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    shapes: arguments.Shapes = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs, by name."),
    ] = None,
    threads: arguments.Threads = 0,
    executor: arguments.Executor = None,
    target: arguments.Target = None,
    tuning_file: arguments.TuningFile = None,
    option: arguments.Options = None,
) -> None:
    """Run a model once, and print or save its outputs.

    \b
    tvm-ep run model.onnx --input inputs.npz --output outputs.npz
    tvm-ep run model.onnx --shape image=1x3x224x224
    """
    options = arguments.provider_options(
        option, executor=executor, target=target, tuning_file_path=tuning_file
    )
    feeds = make_feeds(read_inputs(model), shapes, inputs)
    if output is not None and (output.suffix != ".npz" or not output.parent.is_dir()):
        raise InvalidInputError(f"--output {output}: give an .npz file, in a folder that exists")
    with terminal.working(f"Compiling {model.name}"):
        session = sessions.on_tvm(model, threads, options)
    names = [each.name for each in session.get_outputs()]
    results = dict(zip(names, session.run(None, feeds), strict=True))
    for name, value in results.items():
        print(f"{name}: {_describe(value)}")
    if output is not None:
        _save(results, output)
    print(terminal.placement(session.report()))


def _describe(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "empty" if value is None else f"a {type(value).__name__} of {len(value)}"
    shown = [f"{x:.6g}" if value.dtype.kind == "f" else str(x) for x in value.flat[:_VALUES_SHOWN]]
    shown += ["..."] * (value.size > _VALUES_SHOWN)
    return f"{value.dtype} {'x'.join(map(str, value.shape)) or 'scalar'} [{', '.join(shown)}]"


def _save(results: dict[str, Any], path: Path) -> None:
    """np.savez takes names as keywords, so it cannot save an output that is called `file`."""
    with atomic.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in results.items():
            if not isinstance(value, np.ndarray):
                raise InvalidInputError(f"the output '{name}' is not a tensor, so cannot be saved")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype.kind == "O" else value)
