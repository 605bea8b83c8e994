"""`tvm-ep compile`."""

from pathlib import Path
from typing import Annotated

import typer

from tvm_ep.cli import arguments, terminal
from tvm_ep.cli.signature import read_inputs
from tvm_ep.precompile import compile_models


def compile(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help=".onnx files.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    embed: Annotated[
        bool, typer.Option("--embed", help="Put code and weights inside each model, not in a .bin.")
    ] = False,
    executor: arguments.Executor = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CPU",
            help="Such as haswell. By default, this CPU. Repeatable: each machine then takes the "
            "best code that it can run.",
        ),
    ] = None,
    tuning_file: arguments.TuningFile = None,
    option: arguments.Options = None,
) -> None:
    """Compile ahead of time, into EPContext models.

    Each MODEL becomes NAME_ctx.onnx. They share one .bin, in which equal weights stand once. Load
    them with the option trust_context=true, and they need neither a compiler nor Python.
    A MODEL that is a context model already is upgraded.

    \b
    tvm-ep compile prefill.onnx decode.onnx -o deploy
    tvm-ep compile model.onnx -o deploy --target znver4 --target haswell --target neoverse-n1
    """
    options = arguments.provider_options(option, executor=executor, tuning_file_path=tuning_file)
    for model in models:
        read_inputs(model)  # a bad last file should not cost the compiles before it
    with terminal.working(f"Compiling {', '.join(model.name for model in models)}"):
        written = compile_models(models, output, options, embed=embed, targets=target or ())
    for path in written:
        print(f"{path}  {terminal.megabytes(path.stat().st_size)}")
