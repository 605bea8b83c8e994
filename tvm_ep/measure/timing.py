"""Time contenders against each other on a machine whose speed keeps changing.

Times taken minutes apart can differ by a factor of two. So the contenders take short turns, and
the figure to trust is the median of the ratios within each round.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tvm_ep.runtime.host.cores import available_cores, other_processes_cpu_s

_SCHEDULER_TICK_S = 0.012  # other threads' CPU time is booked at least this often
_SETTLE_LIMIT_S = 0.5

Run = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    min_ms: float
    median_ms: float
    speedup: float  # over the first contender


@dataclass(frozen=True)
class Comparison:
    timings: dict[str, Timing]
    busy_cores: float  # the load from other processes meanwhile

    def is_disturbed(self, threads: int) -> bool:
        """Whether other processes took cores that the contenders needed."""
        return threads + self.busy_cores > available_cores() + 0.25


def compare(
    contenders: Mapping[str, Run], *, rounds: int = 7, turn_s: float = 0.1, warmup: int = 2
) -> Comparison:
    """Give each contender a turn in each round, in rotating order, after warming them all up."""
    names = list(contenders)
    for name in names * warmup:
        contenders[name]()
    turns: dict[str, list[list[float]]] = {name: [] for name in names}
    started, others = time.perf_counter(), other_processes_cpu_s()
    for index in range(rounds):
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            wait_for_idle_threads()
            turns[name].append(_turn(contenders[name], turn_s))
    busy_cores = (other_processes_cpu_s() - others) / (time.perf_counter() - started)
    timings = {name: _summarise(own, turns[names[0]]) for name, own in turns.items()}
    return Comparison(timings, max(0.0, busy_cores))


def wait_for_idle_threads() -> None:
    """A thread pool spins for a while after a run, and would take a core from the next one."""
    deadline = time.perf_counter() + _SETTLE_LIMIT_S
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_SCHEDULER_TICK_S)
        if time.process_time() - before < 0.001:
            return


def _turn(run: Run, seconds: float) -> list[float]:
    """The milliseconds of as many calls as fit, and of at least one."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _summarise(turns: list[list[float]], reference: list[list[float]]) -> Timing:
    pairs = zip(reference, turns, strict=True)
    return Timing(
        min_ms=min(map(min, turns)),
        median_ms=statistics.median(map(statistics.median, turns)),
        speedup=statistics.median(min(theirs) / min(ours) for theirs, ours in pairs),
    )
