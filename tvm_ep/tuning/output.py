"""The log that a search writes: the lines that it had, then a record for each workload."""

import os
from collections.abc import Mapping
from pathlib import Path

from tvm_ep.errors import OptionError
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.storage import atomic
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.tuning_log import Knobs, Record
from tvm_ep.tuning.search import Search


class OutputLog:
    def __init__(self, path: Path, target: str, threads: int) -> None:
        self._path, self._threads = path, tuning_log.thread_count(threads)
        self._host = "" if tuning_log.cpu_name(target) else cpu.host().model
        self._earlier_text = tuning_log.read_text(path).strip() if path.exists() else ""
        records = tuning_log.read(path) if self._earlier_text else []
        if self._earlier_text and not records:
            raise OptionError(f"{path} exists and is not a tuning log; choose another file")
        if not os.access(path.parent, os.W_OK):
            raise OptionError(f"cannot write {path}: its folder is missing or read-only")
        self._earlier = [record for record in records if record.applies_to(target)]

    def knobs(self) -> dict[str, Knobs]:
        return tuning_log.best_matches(self._earlier, self._threads)

    def tried(self, workload: str) -> list[Knobs]:
        same = [r for r in self._earlier if (r.workload, r.threads) == (workload, self._threads)]
        return [knobs for record in same for knobs in record.tried]

    def save(self, search: Search, decided: Mapping[str, Knobs], cpu_name: str) -> None:
        """`decided` has the knobs of layers and partitions."""
        lines = [self._earlier_text + "\n"] if self._earlier_text else []
        identity = cpu_name, self._host, self._threads
        lines += (Record(name, knobs, *identity).to_line() for name, knobs in decided.items())
        for each in search.workloads.values():
            if each.tried:
                times = round(each.before_us, 1), round(each.after_us, 1)
                lines.append(Record(each.name, each.best, *identity, *times, each.tried).to_line())
        if lines:
            with atomic.replacing(self._path) as file:
                file.write("".join(lines).encode())
