"""From the errors on a few inputs to the error that others of their kind may give."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_DEVIATIONS = 2  # above the mean of the errors' logarithms
_USUAL_DEVIATION, _ITS_WEIGHT = 0.3, 2  # of those logarithms, and as many inputs as that counts for
_LONG_AXIS = 16
_GOLDEN = (math.sqrt(5) - 1) / 2  # whose multiples fall evenly, however many are taken


@dataclass(frozen=True)
class Errors:
    """Of a model's outputs from those in float32, for each set of inputs."""

    searched: Sequence[float]
    aside: Sequence[float] = ()

    @property
    def largest(self) -> float:
        return max((*self.searched, *self.aside))

    @property
    def mean_square(self) -> float:
        return statistics.fmean(min(error, 1e9) ** 2 for error in self.searched)

    @property
    def likely_worst(self) -> float:
        """A model that magnifies rounding does so far more for some inputs than for others."""
        if not all(0 < error < math.inf for error in self.searched):
            return max(self.searched)
        logs = np.log(self.searched)
        squares = np.sum((logs - logs.mean()) ** 2) + _ITS_WEIGHT * _USUAL_DEVIATION**2
        deviation = math.sqrt(squares / (len(logs) - 1 + _ITS_WEIGHT))
        return max(math.exp(logs.mean() + _DEVIATIONS * deviation), *self.searched)


def shifted_copies(
    feed_sets: Sequence[Mapping[str, Any]], count: int
) -> Iterator[Mapping[str, Any]]:
    """More inputs of the same kind: an image or a sound, rolled along its longest axis."""
    movable = [feeds for feeds in feed_sets if any(map(_is_signal, feeds.values()))]
    for number in range(count if movable else 0):
        share = (number + 1) * _GOLDEN % 1
        yield {
            name: np.roll(x, int(share * max(x.shape)), np.argmax(x.shape)) if _is_signal(x) else x
            for name, x in movable[number % len(movable)].items()
        }


def _is_signal(value: Any) -> bool:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return is_real and max(value.shape, default=0) >= _LONG_AXIS
