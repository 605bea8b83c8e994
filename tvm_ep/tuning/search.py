"""Which knobs to try next.

A trial costs a compile of the model, so there are only tens of them, and the defaults are already
good. So each workload climbs from its best knobs, one change at a time, among the candidates that
the backend lists for it: the large choices first, and then the tiles. All workloads take part in
each trial, and learn from each other: a change that helped one is tried on its family first.
"""

import collections
import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tvm_ep.runtime.tuning.knobs import LARGE_CHOICES
from tvm_ep.runtime.tuning.tuning_log import Knobs

_MIN_SHARE = 0.003  # of the time in tunable kernels: below it, no gain would show
_PRIORITY_RANGE = 12  # a workload waits while its claim is this many times below the strongest
_MAX_BLAME = -0.2  # in log speed-up, so that one collapse does not ban a value for a whole family
_HOPE_FOR_A_LARGE_CHOICE = 0.1  # in log speed-up
_OWN_WEIGHT = 2  # of a workload's own evidence, against one of its siblings'


@dataclass
class Workload:
    name: str
    before_us: float
    start: Knobs
    best: Knobs
    space: Mapping[str, tuple[int, ...]]
    speedup: float = 1.0  # of `best` over `start`
    tried: list[Knobs] = field(default_factory=list)  # in this run
    tried_earlier: list[Knobs] = field(default_factory=list)

    @property
    def family(self) -> str:
        return self.name.partition(" ")[0]

    @property
    def after_us(self) -> float:
        return self.before_us / self.speedup

    def is_new(self, knobs: Knobs) -> bool:
        return knobs not in (self.best, self.start, *self.tried, *self.tried_earlier)


class Search:
    def __init__(self, workloads: Iterable[Workload]) -> None:
        self.workloads = {each.name: each for each in workloads}
        self._random = random.Random(0)
        # What setting a knob to a value did: (family, knob, value) -> [(workload, log speed-up)].
        self._effects: dict[tuple[str, str, int], list[tuple[str, float]]]
        self._effects = collections.defaultdict(list)

    def propose(self) -> dict[str, Knobs]:
        """A candidate for each workload that is worth one now. Empty when all has been tried."""
        floor = _MIN_SHARE * sum(each.before_us for each in self.workloads.values())
        costly = [each for each in self.workloads.values() if each.before_us >= floor]
        candidates = {w.name: knobs for w in costly if (knobs := self._next(w)) is not None}
        claims = {w.name: w.before_us / (1 + len(w.tried)) for w in costly if w.name in candidates}
        threshold = max(claims.values(), default=0) / _PRIORITY_RANGE
        return {name: knobs for name, knobs in candidates.items() if claims[name] >= threshold}

    def tell(self, name: str, knobs: Knobs, speedup: float, won: bool = False) -> None:
        """`speedup` is over the knobs at the start, and zero for a candidate that failed."""
        workload = self.workloads[name]
        workload.tried.append(knobs)
        effect = max(math.log(speedup / workload.speedup) if speedup else -math.inf, _MAX_BLAME)
        for knob, value in knobs.items() - workload.best.items():
            self._effects[workload.family, knob, value].append((name, effect))
        if won:
            workload.best, workload.speedup = knobs, speedup

    def _next(self, workload: Workload) -> Knobs | None:
        space = workload.space
        for changes in range(1, len(space) + 1):
            fresh = list(filter(workload.is_new, _neighbours(workload.best, space, changes)))
            if fresh:
                self._random.shuffle(fresh)  # so that siblings explore different ones
                return max(fresh, key=lambda knobs: self._promise(workload, knobs))
        return None

    def _promise(self, workload: Workload, knobs: Knobs) -> float:
        """The log speed-up to expect."""
        promise = 0.0
        for knob, value in knobs.items() - workload.best.items():
            if seen := self._effects.get((workload.family, knob, value)):
                weights = [_OWN_WEIGHT if name == workload.name else 1 for name, _ in seen]
                promise += statistics.fmean([effect for _, effect in seen], weights)
            if knob in LARGE_CHOICES:
                promise += _HOPE_FOR_A_LARGE_CHOICE
        return promise


def _neighbours(
    knobs: Knobs, space: Mapping[str, tuple[int, ...]], changes: int
) -> Iterator[Knobs]:
    for names in itertools.combinations(space, changes):
        others = [[value for value in space[name] if value != knobs.get(name)] for name in names]
        for values in itertools.product(*others):
            yield dict(sorted((knobs | dict(zip(names, values, strict=True))).items()))
