"""What the commands print. Results go to stdout, and progress only to a terminal's stderr."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tvm_ep.report import Report

JSON_VERSION = 1


def progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    with progress_bar() as progress:
        progress.add_task(description, total=None)
        yield


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_column: int) -> None:
    """Numbers are set to the right. No cell is wrapped or cut, so that the rows can be searched."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [cell.rjust(width) for cell, width in zip(line, widths, strict=True)]
        cells[text_column] = line[text_column].ljust(widths[text_column])
        print("  ".join(cells).rstrip())


def print_json(fields: dict[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **fields}, indent=2))


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB"


def placement(report: Report) -> str:
    on_tvm = len(report.nodes) - len(report.fallbacks)
    hint = "; `tvm-ep explain` says why the others are not" if report.fallbacks else ""
    return f"{on_tvm} of {len(report.nodes)} nodes are on TVM{hint}."
