"""This machine's cores: how many this process may use, and how busy others keep them."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil


def _allowed_cores() -> Sequence[int]:
    if sys.platform == "darwin":  # it cannot restrict a process
        return range(psutil.cpu_count())
    return psutil.Process().cpu_affinity()


def available_cores() -> int:
    return len(_allowed_cores())


def physical_cores() -> int:
    """ORT's default number of threads: two hardware threads of one core count once."""
    indexes = _allowed_cores()
    files = [Path(f"/sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list") for i in indexes]
    distinct = len({file.read_text() if file.exists() else file for file in files})
    return min(distinct, psutil.cpu_count(logical=False) or distinct)


def other_processes_cpu_s() -> float:
    """The CPU time that all other processes have used, with any that a hypervisor stole."""
    times = psutil.cpu_times()._asdict()
    busy = ("user", "nice", "system", "irq", "softirq", "steal")
    return sum(times.get(kind, 0.0) for kind in busy) - time.process_time()
