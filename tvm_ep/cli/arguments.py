"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from tvm_ep.errors import OptionError

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.", show_default=False)]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        "-s",
        metavar="NAME=SHAPE",
        help="Fill an input with made-up values, as in image=1x3x224x224, or set a named "
        "dimension, as in batch=1. Repeatable.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help="Read inputs from FILE.npz, or one input from NAME=FILE.npy. Repeatable.",
    ),
]
Threads = Annotated[
    int, typer.Option("--threads", "-t", min=0, max=1024, metavar="N", help="0 uses every core.")
]
Executor = Annotated[str | None, typer.Option(metavar="graph|vm", help="The runner.")]
Target = Annotated[
    str | None, typer.Option(metavar="CPU", help="Such as haswell. By default, this CPU.")
]
TuningFile = Annotated[
    Path | None,
    typer.Option("--tuning-file", "--tuning-file-path", metavar="LOG", help="From `tvm-ep tune`."),
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-O",
        metavar="KEY=VALUE",
        help="Any provider option, such as weight_dtype=float16. Repeatable.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def provider_options(pairs: list[str] | None, **flags: str | Path | None) -> dict[str, str]:
    """The `--option` pairs, and over them the options that have a flag of their own."""
    options = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals:
            raise OptionError(f"--option {pair}: write it as KEY=VALUE")
        options[key.strip()] = value
    return options | {key: str(value) for key, value in flags.items() if value is not None}
