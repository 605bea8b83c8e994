"""Tuning logs: JSON Lines that say which knobs were fastest for a workload on a CPU.

docs/tuning.md describes the format. A log is data: a record can only choose among the values
that `knobs.SPACES` lists, and each of those gives right answers.
"""

import codecs
import dataclasses
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm_ep.errors import OptionError
from tvm_ep.runtime import cpu
from tvm_ep.runtime.knobs import SPACES
from tvm_ep.runtime.target_text import read_target

FORMAT_VERSION = 1
_HOW_TO_TUNE = "make one with `tvm-ep tune MODEL --output log.jsonl`"
_MAX_WARNINGS = 10  # for one file, which may not be a log at all

logger = logging.getLogger(__name__)

Knobs = dict[str, int]


@dataclass(frozen=True)
class Record:
    """One line of a log. Of two records for the same workload and CPU, the later counts."""

    workload: str
    knobs: Knobs  # those left out keep their defaults
    cpu: str  # LLVM's name for the CPU that the code was generated for
    host: str = ""  # the model of that CPU, if it was the one that ran the code
    threads: int = 0
    before_us: float = 0.0
    after_us: float = 0.0
    tried: list[Knobs] = field(default_factory=list)  # so that a search can resume

    def applies_to(self, target: str) -> bool:
        return _cpu_key(target) == (self.cpu if cpu_name(target) else self.host)

    def to_line(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}) + "\n"


def knobs_for(tuning_file_path: Path | None, target: str) -> dict[str, Knobs]:
    """Each workload's knobs on `target`, from the given log or else from the shipped ones."""
    records = _shipped_records(target)
    if tuning_file_path is not None:
        records += _given_records(tuning_file_path, target)
    return {record.workload: record.knobs for record in records}


def warn_if_unused(tuning_file_path: Path, target: str, workloads: Iterable[str]) -> None:
    """Warn if the log is for this CPU, but has no record for any of a model's workloads."""
    records, _ = _parse(tuning_file_path)
    known = {record.workload for record in records if record.applies_to(target)}
    if known and known.isdisjoint(workloads):
        logger.warning(
            "the tuning log %s matches no kernel of this model; %s", tuning_file_path, _HOW_TO_TUNE
        )


def read(path: Path) -> list[Record]:
    """The usable records of a log. Each other line is skipped with a warning."""
    records, problems = _parse(path)
    for problem in problems[:_MAX_WARNINGS]:
        logger.warning("%s", problem)
    if len(problems) > _MAX_WARNINGS:
        logger.warning("%s: %d more lines skipped", path, len(problems) - _MAX_WARNINGS)
    return records


def shipped_folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "tuning_logs"
    return installed if installed.is_dir() else package.parent / "tuning_logs"


def cpu_name(target: str) -> str:
    """The CPU that a target names, in any of its spellings. Empty for the host."""
    given = read_target(target)
    is_foreign = given.architecture not in ("", cpu.host().architecture)
    return given.name or (target.strip().lower() if is_foreign or given.attributes else "")


def _cpu_key(target: str) -> str:
    # Only the compiler knows LLVM's name for the host, and a cache hit must not import it.
    return cpu_name(target) or cpu.host().model


def _shipped_records(target: str) -> list[Record]:
    key = json.dumps(_cpu_key(target)).encode()
    paths = [path for path in sorted(shipped_folder().glob("*.jsonl")) if key in path.read_bytes()]
    return [record for path in paths for record in read(path) if record.applies_to(target)]


def _given_records(path: Path, target: str) -> list[Record]:
    records = read(path)
    matching = [record for record in records if record.applies_to(target)]
    if not records:
        logger.warning("the tuning log %s holds no usable record; %s", path, _HOW_TO_TUNE)
    elif not matching:
        made_for = sorted({f"{record.cpu} {record.host}".strip() for record in records})
        logger.warning(
            "the tuning log %s is for another CPU (%s), not %s, and is ignored; %s",
            *(path, ", ".join(made_for), _cpu_key(target), _HOW_TO_TUNE),
        )
    return matching


def _parse(path: Path) -> tuple[list[Record], list[str]]:
    records, problems = [], []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), start=1):
        try:
            for value in _json_values(line):
                _refuse_foreign(path, value)
                records.append(_to_record(value))
        except (json.JSONDecodeError, RecursionError):
            problems.append(f"{path}, line {number}: skipped, as it is cut off or is not JSON")
        except OptionError:
            raise
        except ValueError as error:
            problems.append(f"{path}, line {number}: skipped, as {error}")
    return records, problems


def read_text(path: Path) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read the tuning log {path}: {error.strerror}") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    if "\0" in text[:1024]:
        raise OptionError(f"{path} is a binary file, not a tuning log; {_HOW_TO_TUNE}")
    return text.replace("\ufeff", "")  # `cat` leaves byte-order marks in the middle


def _json_values(line: str) -> Iterator[Any]:
    """Usually one, but `cat` joins two lines if a file does not end in a newline."""
    decoder = json.JSONDecoder()
    while line := line.strip():
        value, end = decoder.raw_decode(line)
        yield value
        line = line[end:]


def _refuse_foreign(path: Path, value: Any) -> None:
    keys = set(value) if isinstance(value, dict) else set()
    if {"input", "config", "result"} <= keys:
        maker = "an AutoTVM"
    elif {"i", "r"} <= keys:
        maker = "an Ansor (auto_scheduler)"
    elif isinstance(value, list) and len(value) == 2 and isinstance(value[1], list):
        maker = "a MetaSchedule"
    else:
        return
    raise OptionError(f"{path} is {maker} log, which does not apply here; {_HOW_TO_TUNE}")


def _to_record(value: Any) -> Record:
    if not isinstance(value, dict) or "version" not in value:
        raise ValueError("it is not a tuning record")
    if value["version"] != FORMAT_VERSION:
        raise ValueError(f"it has version {value['version']!r}, and we read {FORMAT_VERSION}")
    record = Record(
        workload=_field(value, "workload", str),
        knobs=_field(value, "knobs", dict),
        cpu=_field(value, "cpu", str),
        host=_field(value, "host", str, ""),
        threads=_field(value, "threads", int, 0),
        before_us=_field(value, "before_us", (int, float), 0.0),
        after_us=_field(value, "after_us", (int, float), 0.0),
        tried=[knobs for knobs in _field(value, "tried", list, []) if isinstance(knobs, dict)],
    )
    _check_knobs(record)
    return record


def _field(fields: dict[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    value = fields.get(name, default)
    if not isinstance(value, kind):
        raise ValueError(f"its {name!r} is missing or of the wrong type")
    return value


def _check_knobs(record: Record) -> None:
    family = record.workload.partition(" ")[0]
    if family not in SPACES:
        raise ValueError(f"there is no kernel family {family!r}")
    for name, value in record.knobs.items():
        if name not in SPACES[family]:
            raise ValueError(f"{family} has no knob {name!r}")
        if type(value) is not int or value not in SPACES[family][name]:
            raise ValueError(f"{family}'s {name} is {value!r}, not one of {SPACES[family][name]}")
