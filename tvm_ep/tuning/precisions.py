"""Finds the fastest mix of precisions whose outputs stay within an error of float32's.

The errors of different layers are unrelated, so their squares add up. Each layer's share is found
by narrowing groups of layers alone, and halving the groups that matter. Layers are then narrowed in
order of the time saved for the error added, as far as runs of the real mix allow.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tvm_ep.runtime.tuning.tuning_log import LAYER, Knobs
from tvm_ep.tuning.trials import Trials

Mix = dict[str, int]
"""Each layer's precision, as an index into `PRECISIONS`."""

Narrowing = tuple[str, int]  # a layer, and a precision
Group = tuple[Narrowing, ...]

_TIMING_ROUNDS = 7
_WORTH_MORE_ERROR = 1.05  # times the saving of the wider format; less is noise
_NEGLIGIBLE = 0.1  # of the limit: a group with less error is not worth halving
_HOPELESS = 3  # times the limit: a layer with more is not tried in a narrower format still
_BUDGETS_TRIED = 6
_LAST_TRIALS = 6  # one more halving, and the budgets, of which some give the same mix
_LEAST_BUDGET = 1e-3  # of the squared limit


def as_knobs(mix: Mix) -> dict[str, Knobs]:
    return {LAYER + layer: {"precision": level} for layer, level in mix.items()}


class MixSearch:
    def __init__(
        self,
        trials: Trials,
        layers: Sequence[str],
        ceiling: int,
        has_time_for: Callable[[int], bool],
        on_step: Callable[[str], object],
    ) -> None:
        """`has_time_for` takes a number of trials."""
        self._trials, self._layers = trials, layers
        self._levels = range(1, ceiling + 1)
        self._has_time_for, self._on_step = has_time_for, on_step
        self._savings = self._time_layers()
        self._squared_errors: dict[Narrowing, float] = {}
        self._worst: dict[Group, float] = {}  # of each mix that was run

    @property
    def unbounded(self) -> Mix:
        """The fastest mix, whatever its error."""
        return self._mix_of(self._savings)

    def fastest(self, limit: float) -> Mix:
        """Only a mix that was run and kept the limit is given, or else none is narrowed."""
        if self._fits(tuple(self._savings), limit):
            return self.unbounded
        if not self._squared_errors:
            for level in self._levels:
                self._measure_layers(level, limit)
        best: Group = ()
        low, high = _LEAST_BUDGET * limit**2, 2 * limit**2
        for _ in range(_BUDGETS_TRIED):
            budget = math.sqrt(low * high)
            chosen = _most_rewarding(self._savings, self._squared_errors, budget)
            if self._fits(chosen, limit):
                best, low = max(best, chosen, key=self._saving), budget
            else:
                high = budget
        return self._mix_of(best)

    def _mix_of(self, narrowings: Iterable[Narrowing]) -> Mix:
        return dict.fromkeys(self._layers, 0) | dict(sorted(narrowings))

    def _saving(self, group: Group) -> float:
        return sum(self._savings.get(each, 0) for each in self._mix_of(group).items())

    def _fits(self, group: Group, limit: float) -> bool:
        if (group := tuple(sorted(group))) not in self._worst:
            self._on_step(f"Checking a mix with {len(dict(group))} narrow layers")
            self._worst[group] = self._trials.errors(as_knobs(self._mix_of(group))).likely_worst
        return self._worst[group] <= limit

    def _time_layers(self) -> dict[Narrowing, float]:
        """The microseconds that each narrowing saves, if it is worth anything."""
        savings: dict[Narrowing, float] = {}
        for level in self._levels:
            self._on_step("Timing the layers in each precision")
            all_alike = as_knobs(dict.fromkeys(self._layers, level))
            saved = self._trials.savings(all_alike, _TIMING_ROUNDS)
            for layer in self._layers:
                wider = max(savings.get((layer, other), 0) for other in range(level))
                if saved.get(LAYER + layer, 0) > wider * _WORTH_MORE_ERROR:
                    savings[layer, level] = saved[LAYER + layer]
        return savings

    def _measure_layers(self, level: int, limit: float) -> None:
        """Finds the squared error of each alone. Short of time, a group shares its own evenly."""
        groups: dict[Group, float] = {}

        def measure(group: Group) -> None:
            self._on_step(f"Finding the layers that magnify rounding, in {len(groups) + 1} groups")
            groups[group] = self._trials.errors(as_knobs(self._mix_of(group))).mean_square

        def is_open(group: Group) -> bool:
            return len(group) > 1 and groups[group] > (_NEGLIGIBLE * limit) ** 2

        hopeless = (_HOPELESS * limit) ** 2
        if everything := tuple(
            (layer, own)
            for layer, own in self._savings
            if own == level and self._squared_errors.get((layer, level - 1), 0) < hopeless
        ):
            if self._squared_errors and not self._has_time_for(_LAST_TRIALS):
                return
            measure(everything)
        # However short the time, one line of halvings runs: without it no layer is told apart.
        fewest = 0 if self._squared_errors else len(everything).bit_length() + 1
        while any(map(is_open, groups)) and (
            len(groups) < fewest or self._has_time_for(_LAST_TRIALS)
        ):
            # Those with the least error for the time at stake are the likeliest to hold a gain.
            group = min(filter(is_open, groups), key=lambda g: groups[g] ** 0.1 / self._saving(g))
            whole, middle = groups.pop(group), len(group) // 2
            measure(group[middle:])
            if groups[group[middle:]] > whole / 4:  # the difference would be mostly noise
                measure(group[:middle])
            else:
                groups[group[:middle]] = whole - groups[group[middle:]]
        for group, error in groups.items():
            self._squared_errors |= dict.fromkeys(group, error / len(group))


def _most_rewarding(
    savings: Mapping[Narrowing, float], squared_errors: Mapping[Narrowing, float], budget: float
) -> Group:
    """A layer's narrower format counts for what it adds to the one that the layer has."""
    levels: Mix = {}

    def added(table: Mapping[Narrowing, float], layer: str, level: int) -> float:
        return table[layer, level] - table.get((layer, levels.get(layer, 0)), 0)

    while affordable := [
        (layer, level)
        for layer, level in squared_errors
        if level > levels.get(layer, 0) and added(squared_errors, layer, level) <= budget
    ]:
        layer, level = max(
            affordable, key=lambda n: added(savings, *n) / max(added(squared_errors, *n), 1e-30)
        )
        budget -= max(added(squared_errors, layer, level), 0)
        levels[layer] = level
    return tuple(levels.items())
