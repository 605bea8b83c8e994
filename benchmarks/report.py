"""The Markdown tables and the chart, from a file of results."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import chart, zoo
from benchmarks.results import Results, Row

_CHARTED = ("float32", "int8", "chat")


@dataclass(frozen=True)
class Column:
    title: str
    value: Callable[[Row], float | None]
    style: str
    is_speed: bool = False  # it is then shown for each number of threads, and has a mean


def _speed(title: str, contender: str, over: str = "ort") -> Column:
    return Column(title, lambda row: row.speed(contender, over), ".2f", is_speed=True)


def _error(title: str, contender: str) -> Column:
    return Column(title, lambda row: getattr(row.scores.get(contender), "error", None), ".0e")


_DEFAULT_PRECISION = (
    Column("ORT ms", lambda row: row.scores["ort"].ms, ".4g"),
    _speed("Over ORT", "tvm"),
    _speed("Over OpenVINO", "tvm", "openvino"),
    _speed("`high` over ORT", "high"),
    _error("Error", "tvm"),
    _error("`high`'s error", "high"),
    Column("From the twin", lambda row: row.from_twin, ".2f"),
    Column("Compile s", lambda row: row.compile_s, ".0f"),
    Column("Time on TVM", lambda row: row.share_on_tvm if row.share_on_tvm < 1 else None, ".0%"),
)
_NARROWER = (
    _speed("`highest` over ORT", "tvm"),
    _speed("`high` over ORT", "high"),
    _speed("`medium` over ORT", "medium"),
    _speed("`high` over OpenVINO's default", "high", "openvino_default"),
    _speed("`medium` over OpenVINO's default", "medium", "openvino_default"),
    _error("`high`'s error", "high"),
    _error("`medium`'s error", "medium"),
    _error("OpenVINO's error", "openvino_default"),
)


def main(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From `table --json`.")],
    svg_path: Annotated[Path | None, typer.Option("--svg", help="Draw the chart here.")] = None,
) -> None:
    """Print the tables of a results file, and draw its chart."""
    results = Results.read(file)
    print(markdown(results))
    if svg_path:
        svg_path.write_text(_chart(results.rows))


def markdown(results: Results) -> str:
    lines = []
    for shape, options in sorted({(row.shape, row.options) for row in results.rows}):
        rows = [row for row in results.rows if (row.shape, row.options) == (shape, options)]
        setting = ", ".join(filter(None, [f"{shape} shape", options]))
        for group, names in zoo.GROUPS.items():
            own = [row for row in rows if row.model in names]
            lines += _table(f"{group}, {setting}", own, _DEFAULT_PRECISION)
        narrower = [row for row in rows if row.scores.keys() & {"medium", "openvino_default"}]
        lines += _table(f"matmul_precision, {setting}", narrower, _NARROWER)
    if any(row.disturbed for row in results.rows):
        lines.append("`*`: other processes took some of the cores, so measure it again.")
    return "\n".join([*lines, f"{results.machine}."])


def _table(title: str, rows: Sequence[Row], columns: Sequence[Column]) -> Iterator[str]:
    """A column with no value is left out, and so is a table with no rows."""
    if not rows:
        return
    counts = sorted({row.threads for row in rows})
    models = [name for name in zoo.MODELS if any(row.model == name for row in rows)]
    wrong = {row.model for row in rows if not row.is_right}
    table = [
        ["Model", *(name + " WRONG" * (name in wrong) for name in models), "**Geometric mean**"]
    ]
    for column in columns:
        for threads in counts if column.is_speed else counts[:1]:
            own = {r.model: r for r in rows if r.threads == threads and column.value(r) is not None}
            if not own:
                continue
            heading, mean = column.title, ""
            if column.is_speed:
                heading = f"{column.title}, " * (threads == counts[0]) + _threads(threads)
                mean = f"**{statistics.geometric_mean(map(column.value, own.values())):.2f}**"
            cells = (_cell(column, own[name]) if name in own else "" for name in models)
            table.append([heading, *cells, mean])
    header, *body = (f"| {' | '.join(line)} |" for line in zip(*table, strict=True))
    yield from (f"### {title}", "", header, "|---|" + "--:|" * (len(table) - 1), *body, "")


def _cell(column: Column, row: Row) -> str:
    return format(column.value(row), column.style) + "*" * (column.is_speed and row.disturbed)


def _chart(rows: Sequence[Row]) -> str:
    """The main shape with default options, on the fewest threads that were timed."""
    threads = min(row.threads for row in rows)
    by_key = {row.key: row for row in rows}
    labels = {"tvm": "tvm_ep", "high": "with matmul_precision=high", "openvino": "OpenVINO"}
    sections = {
        group: {
            name: {label: speed for side, label in labels.items() if (speed := row.speed(side))}
            for name in zoo.GROUPS[group]
            if (row := by_key.get((name, "main", threads, "")))
        }
        for group in _CHARTED
    }
    title = f"Speed over ONNX Runtime's CPU provider, on {_threads(threads)} (more is better)"
    return chart.bars(title, list(labels.values()), sections)


def _threads(count: int) -> str:
    return f"{count} thread" + "s" * (count > 1)
