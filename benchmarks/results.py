"""The file that `table` writes and `report` reads."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import typer

from benchmarks import zoo
from tvm_ep.runtime.host import cores, cpu

FORMAT_VERSION = 2
TWIN_LIMIT = 2  # for one input. Over many, as `twins` measures it, the ratio is close to 1
_PACKAGES = ("tvm-ep", "apache-tvm", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Score:
    """How one contender did."""

    ms: float
    over_ort: float  # a ratio of speeds, so more is better
    error: float  # the largest difference from ORT, over ORT's largest value


@dataclass(frozen=True)
class Row:
    model: str
    shape: str
    threads: int
    options: str  # provider options, as typed
    scores: dict[str, Score]  # of "ort", "tvm", and those in `table.EXTRAS` that were timed
    from_twin: float | None  # our distance from the float32 twin, over ORT's
    compile_s: float | None  # to create the first session, if that compiled
    share_on_tvm: float
    disturbed: bool  # other processes took some of the cores

    @property
    def key(self) -> tuple[str, str, int, str]:
        return self.model, self.shape, self.threads, self.options

    @property
    def is_right(self) -> bool:
        if self.from_twin is not None:
            return self.from_twin <= TWIN_LIMIT
        return self.scores["tvm"].error <= zoo.MODELS[self.model].tolerance

    def speed(self, contender: str, over: str = "ort") -> float | None:
        if contender not in self.scores or over not in self.scores:
            return None
        return self.scores[contender].over_ort / self.scores[over].over_ort


def machine() -> str:
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    versions = [f"{name} {installed[name].version}" for name in _PACKAGES if name in installed]
    return ", ".join([f"{cpu.host().model} ({cores.available_cores()} cores)", *versions])


@dataclass
class Results:
    machine: str = field(default_factory=machine)
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        document = json.loads(path.read_text())
        if document.get("version") != FORMAT_VERSION:
            raise typer.BadParameter(f"{path} is no results file of version {FORMAT_VERSION}")
        for row in document["rows"]:
            row["scores"] = {name: Score(**score) for name, score in row["scores"].items()}
        return cls(document["machine"], [Row(**row) for row in document["rows"]])

    def add(self, rows: Iterable[Row]) -> None:
        """A row that was measured again replaces the old one."""
        self.rows = list({row.key: row for row in (*self.rows, *rows)}.values())

    def write(self, path: Path) -> None:
        draft = path.with_name(f"{path.name}.part")
        document = {"version": FORMAT_VERSION} | dataclasses.asdict(self)
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)
