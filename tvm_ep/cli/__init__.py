"""The `tvm-ep` command. Its interface is the command line: these modules are not public."""

import io
import logging
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import onnxruntime
import typer

from tvm_ep.cli import bench, cache, compile, explain, run, tune
from tvm_ep.runtime.storage.digest import has_tvm

__all__ = ["main"]

_logger = logging.getLogger("tvm_ep")

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_app.command()(run.run)
_app.command()(explain.explain)
_app.command()(bench.bench)
_app.command()(compile.compile)
_app.command()(tune.tune)
_app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        ours = metadata.version("tvm-ep")
        tvm = f"TVM {metadata.version('apache-tvm')}" if has_tvm() else "no TVM"
        print(f"tvm-ep {ours}, on {tvm} and ONNX Runtime {onnxruntime.__version__}")
        raise typer.Exit


@_app.callback()
def _common(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each step, and show tracebacks.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run ONNX models in ONNX Runtime, on kernels that TVM compiles for this CPU."""
    _logger.setLevel(logging.DEBUG if verbose else logging.WARNING)


class _Stderr(logging.Handler):
    """Looks up sys.stderr each time, as a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 after an error, with 2 after a usage error, or with 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit its encoding, as on Windows
        sys.stdout.reconfigure(errors="backslashreplace")
    handler, level = _Stderr(), _logger.level
    _logger.addHandler(handler)
    try:
        _app(arguments, prog_name="tvm-ep")
    except Exception as error:
        if _logger.level == logging.DEBUG:
            raise
        print(f"error: {_one_line(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(level)


_NOISE = re.compile(
    r"(\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|^.*\[tvm_ep\] "  # ORT's words about the fused node, before ours
    r"|/[^\s:]*onnxruntime/\S+:\d+ .*?\)( const)?(?= \w)"  # a file, a line and a C++ function
)


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = " ".join(str(error).split())
    while _NOISE.search(message):
        message = _NOISE.sub("", message)
    return " ".join(message.split()) or type(error).__name__
