"""Finds the fastest mix of precisions whose outputs stay within an error of float32's.

The errors of different layers are unrelated, so their squares add up. Each layer's share is found
by narrowing groups of layers alone, and halving the groups that matter. Layers are then narrowed in
order of the time saved for the error added, as far as a run of the real mix allows.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tvm_ep.runtime.tuning_log import LAYER, Knobs
from tvm_ep.tuning.trials import Trials

Mix = dict[str, int]
"""Each layer's precision, as an index into `PRECISIONS`."""

_TIMING_ROUNDS = 5
_WORTH_MORE_ERROR = 1.05  # times the saving of the wider format; less is noise
_NEGLIGIBLE = 0.02  # of the squared error allowed: such a group is not worth halving


def as_knobs(mix: Mix) -> dict[str, Knobs]:
    return {LAYER + layer: {"precision": level} for layer, level in mix.items()}


class MixSearch:
    def __init__(
        self,
        trials: Trials,
        layers: Sequence[str],
        ceiling: int,
        limit: float,
        has_time_for: Callable[[int], bool],
        on_step: Callable[[str], object],
    ) -> None:
        """`has_time_for` takes a number of trials."""
        self._trials, self._layers, self._limit = trials, layers, limit
        self._levels = range(1, ceiling + 1)
        self._has_time_for, self._on_step = has_time_for, on_step
        self._savings: dict[tuple[str, int], float] = {}
        self._steps: list[tuple[str, int]] = []  # narrowings, the most rewarding first
        self._is_ordered = False
        self._taken = 0

    def run(self) -> Mix:
        self._time_layers()
        self._steps = list(self._savings)
        self._taken = len(self._steps)
        self._on_step("Checking the fastest mix")
        error = self._trials.distance(as_knobs(self.mix)).largest
        return self.mix if error <= self._limit else self.widen(self._limit)

    @property
    def mix(self) -> Mix:
        return self._mix_of(self._steps[: self._taken])

    def widen(self, limit: float) -> Mix:
        """Takes back at least one narrowing, and as many as the limit calls for."""
        self._limit = limit
        if not self._is_ordered:
            self._steps, self._is_ordered = _by_reward(self._savings, self._squared_errors()), True
        self._take_what_fits(too_many=self._taken)
        return self.mix

    def _mix_of(self, steps: Iterable[tuple[str, int]]) -> Mix:
        return dict.fromkeys(self._layers, 0) | dict(steps)

    def _time_layers(self) -> None:
        """Keeps the narrowings that save time."""
        for level in self._levels:
            self._on_step("Timing the layers in each precision")
            all_alike = as_knobs(dict.fromkeys(self._layers, level))
            saved = self._trials.savings(all_alike, _TIMING_ROUNDS)
            for layer in self._layers:
                wider = max(self._savings.get((layer, other), 0) for other in range(level))
                if saved.get(LAYER + layer, 0) > wider * _WORTH_MORE_ERROR:
                    self._savings[layer, level] = saved[LAYER + layer]

    def _squared_errors(self) -> dict[tuple[str, int], float]:
        """Of each narrowing alone, in units of the limit."""
        groups: dict[tuple[tuple[str, int], ...], float] = {}
        scale = 0.0  # from the root mean square, which is the steadier, to the largest error

        def measure(group: tuple[tuple[str, int], ...]) -> None:
            nonlocal scale
            self._on_step(f"Finding the layers that magnify rounding, in {len(groups)} groups")
            distance = self._trials.distance(as_knobs(self._mix_of(group)))
            if not scale and 0 < distance.rms < math.inf:
                scale = distance.largest / distance.rms / self._limit
            groups[group] = min(distance.rms * (scale or 1), 1e9) ** 2

        for level in self._levels:
            if group := tuple(step for step in self._savings if step[1] == level):
                measure(group)
        last_trials = len(self._savings).bit_length() + 1
        while self._has_time_for(2 + last_trials):
            open_groups = [g for g in groups if len(g) > 1 and groups[g] > _NEGLIGIBLE]
            if not open_groups:
                break
            # The wider format comes first. Then, where the most time is at stake.
            group = max(
                open_groups, key=lambda g: (-g[0][1], sum(map(self._savings.__getitem__, g)))
            )
            whole, first, second = groups.pop(group), *_halves(group)
            measure(first)
            if groups[first] > whole / 2:  # the difference would be mostly noise
                measure(second)
            else:
                groups[second] = whole - groups[first]
        return {step: error / len(group) for group, error in groups.items() for step in group}

    def _take_what_fits(self, too_many: int) -> None:
        """Only a mix that was run and kept the limit is taken."""
        self._taken = 0
        while too_many - self._taken > 1:
            count = (self._taken + too_many) // 2
            self._on_step(f"Checking a mix with {count} of {len(self._steps)} narrowings")
            mix = self._mix_of(self._steps[:count])
            if self._trials.distance(as_knobs(mix)).largest <= self._limit:
                self._taken = count
            else:
                too_many = count


def _halves(group: tuple[tuple[str, int], ...]) -> tuple[tuple[tuple[str, int], ...], ...]:
    return group[: len(group) // 2], group[len(group) // 2 :]


def _by_reward(
    savings: Mapping[tuple[str, int], float], errors: Mapping[tuple[str, int], float]
) -> list[tuple[str, int]]:
    """A layer's narrower format counts for what it adds to its wider one, and comes after that."""
    rewards: dict[tuple[str, int], float] = {}
    for layer, level in savings:
        wider = layer, level - 1
        saving = savings[layer, level] - savings.get(wider, 0)
        error = max(errors[layer, level] - errors.get(wider, 0), 1e-12)
        rewards[layer, level] = min(saving / error, rewards.get(wider, math.inf))
    return sorted(rewards, key=lambda step: (-rewards[step], step[1]))
