"""Tuning logs: JSON Lines that say which knobs were fastest for a workload on a CPU.

docs/tuning.md describes the format. A log is data: a record can only choose among the values
that `knobs.SPACES` lists, and each of those gives right answers.
"""

import codecs
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm_ep.errors import OptionError
from tvm_ep.runtime.host import c_library, cpu
from tvm_ep.runtime.target_text import read_target
from tvm_ep.runtime.tuning.knobs import FOR_ONE_THREAD_COUNT, SPACES, qualified

FORMAT_VERSION = 2
LAYER, PARTITION = "layer ", "partition "  # how the workloads that are not kernels' begin
_HOW_TO_TUNE = "make one with `tvm-ep tune MODEL --output log.jsonl`"
_MAX_WARNINGS = 10  # for one file, which may not be a log at all

logger = logging.getLogger(__name__)

Knobs = dict[str, int]


@dataclass(frozen=True)
class Record:
    """One line of a log."""

    workload: str
    knobs: Knobs  # those left out keep their defaults
    cpu: str  # LLVM's name for the CPU that the code was generated for
    host: str = ""  # the model of that CPU, if it was the one that ran the code
    threads: int | None = 0  # None if it was converted from version 1, and serves any number
    before_us: float = 0.0
    after_us: float = 0.0
    tried: list[Knobs] = field(default_factory=list)  # so that a search can resume

    def applies_to(self, target: str) -> bool:
        if self.workload.startswith(LAYER):  # it keeps an error small, which matters on any CPU
            return True
        return _cpu_key(target) == (self.cpu if cpu_name(target) else self.host)

    def to_line(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}) + "\n"


def knobs_for(tuning_file_path: Path | None, target: str, threads: int = 0) -> dict[str, Knobs]:
    """Each workload's knobs on `target`, from the given log or else from the shipped ones."""
    knobs = best_matches(_shipped_records(target), threads)
    if tuning_file_path is not None:
        knobs |= best_matches(_given_records(tuning_file_path, target), threads)
    return knobs


def thread_count(threads: int) -> int:
    """The number of threads of a session, in which 0 asks for every core."""
    return threads if threads > 0 else c_library.usable_cores(b"")


def best_matches(records: Iterable[Record], threads: int) -> dict[str, Knobs]:
    """Each workload's knobs, from its record for these threads, or for any, or else for others.

    Among equals, the later record wins.
    """
    threads = thread_count(threads)
    for_others, for_any, for_these = {}, {}, {}
    for record in records:
        knobs = record.knobs
        if record.threads is None:
            for_any[record.workload] = knobs
        elif record.threads in (0, threads) or record.workload.startswith(LAYER):
            for_these[record.workload] = knobs
        else:
            for_others[record.workload] = {
                k: knobs[k] for k in knobs if k not in FOR_ONE_THREAD_COUNT
            }
    return for_others | for_any | for_these


def warn_if_unused(tuning_file_path: Path, target: str, workloads: Iterable[str]) -> None:
    """Warn if the log is for this CPU, but has no record for any of a model's workloads."""
    records, _ = _parse(tuning_file_path)
    known = {record.workload for record in records if record.applies_to(target)}
    if any(key.startswith(PARTITION) for key in known):
        return  # it may have left the kernels to ORT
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
    """The shipped logs: inside the package when from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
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
                record = _to_record(value)
                records += _converted(record) if value["version"] == 1 else [record]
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
    """A line's values. There is usually one, but `cat` joins lines that lack a newline."""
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
    if value["version"] not in (1, FORMAT_VERSION):
        raise ValueError(f"it has version {value['version']!r}, and we read up to {FORMAT_VERSION}")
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


def _converted(record: Record) -> list[Record]:
    """A record of version 1 as today's. It served any threads, and every format of the weights."""
    formats = itertools.product(("float32", "float16"), ("highest", "high", "medium"))
    keys = (qualified(record.workload, *each) for each in formats)
    return [record, *(dataclasses.replace(record, workload=key, threads=None) for key in keys)]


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
