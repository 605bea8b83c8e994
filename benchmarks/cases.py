"""A folder of stress cases. benchmarks/README.md describes its layout."""

import csv
import functools
import itertools
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks import arguments, harness
from benchmarks.closeness import assert_close
from benchmarks.harness import Case, Run, Way

FOLDER = Path(os.environ.get("TVM_EP_CASES") or "cases")


def load(folder: Path = FOLDER) -> list[Case]:
    with (folder / "index.tsv").open(newline="") as index:
        rows = list(csv.DictReader(index, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [
        Case(
            row["name"],
            row["kind"],
            folder / row["name"] / "model.onnx",
            _runs(folder / row["name"]),
            functools.partial(assert_close, exact=row["compare"] == "exact"),
        )
        for row in rows
    ]


def main(
    pattern: Annotated[str, typer.Argument(help="A regular expression for names or kinds.")] = "",
    folder: Annotated[Path, typer.Option(exists=True, file_okay=False)] = FOLDER,
    executor: Annotated[list[str] | None, typer.Option(help="By default, both.")] = None,
    option: arguments.ProviderOptions = None,
    jobs: arguments.Jobs = 1,
    verbose: arguments.Verbose = False,
) -> None:
    """Run a folder of stress cases with both runners, with and without CPU fallback."""
    cases = [case for case in load(folder) if re.search(pattern, f"{case.name} {case.group}")]
    failed = False
    for runner, fallback in itertools.product(executor or ["graph", "vm"], [True, False]):
        way = Way(arguments.provider_options(option) | {"executor": runner}, fallback)
        title = f"{runner}, {'fallback allowed' if fallback else 'no fallback'}"
        outcomes = harness.run_cases(cases, way, title, jobs)
        print(harness.summarise(title, outcomes, verbose), flush=True)
        failed |= any(outcome.failed for outcome in outcomes)
    sys.exit(int(failed))


def _runs(folder: Path) -> tuple[Run, ...]:
    later = (f"_{number}" for number in itertools.count(1))
    suffixes = itertools.takewhile(lambda suffix: (folder / f"inputs{suffix}.npz").exists(), later)
    runs = []
    for suffix in ["", *suffixes]:
        answers = folder / f"expected{suffix}.npz"
        must_raise = not answers.exists() and (folder / "raises").exists()
        feeds = _arrays(folder / f"inputs{suffix}.npz")
        runs.append(Run(feeds, None if must_raise else _arrays(answers)))
    return tuple(runs)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return dict(arrays)
