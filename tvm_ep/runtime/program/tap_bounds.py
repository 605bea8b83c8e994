"""What Winograd's check needs to know of a convolution's weights, which are [tap, channel, filter].

`compiler/cpu/convolution/winograd_check.py` explains the check.
"""

from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

LEAST_SQUARE = 1e-18
"""A square that is not zero counts as at least this, so that no product of two underflows."""

# An error's deviation is 1e-3 of the allowance, for each unit of the estimate below. This is eight
# deviations, in simulations of each transform with 16 to 512 channels.
_MARGIN = 8e-3
_ROUNDINGS_OF_THE_TRANSFORMS = 16  # as a number of channels whose sum rounds as much
_MOST_ABOVE_THE_LEAST_TAP = 4
_SAMPLES = 4096


def ceiling(weights: _Array) -> _Array:
    """A power of two. Nearly no weight makes a whole product with an input below it."""
    sample = weights.ravel()[:: max(weights.size // _SAMPLES, 1) | 1]
    fractions, exponents = np.frexp(sample[np.isfinite(sample) & (sample != 0)])
    digits = (fractions * 2**24).astype("int32")
    lowest_bits = np.sort(np.ldexp((digits & -digits).astype("float64"), exponents - 24))
    coarsest = lowest_bits[len(lowest_bits) * 99 // 100] if len(lowest_bits) else 1.0
    return np.array(min(0.5 / coarsest, 2.0**100), "float32")


def bounds(weights: _Array, gain: float) -> _Array:
    """For each channel and filter, what its terms amount to, and then the square of its error.

    Both are for a window whose inputs' magnitudes sum to 1, and the error is in units of what is
    allowed for terms that amount to 1. `gain` is how much the transforms magnify rounding.
    """
    channels, sizes = weights.shape[1], np.abs(weights)
    sizes[sizes < np.finfo("float32").tiny] = 0
    mean = sizes.mean(0)
    scaled = weights * ceiling(weights)
    may_be_whole = (scaled == np.rint(scaled)).any(0)
    terms = np.where(may_be_whole, 0, np.minimum(mean, _MOST_ABOVE_THE_LEAST_TAP * sizes.min(0)))

    # A tiny filter is scaled up, so that its squares do not underflow.
    unit = np.where(mean.any(0), np.minimum(mean.max(0), 1), 1)
    sizes /= unit
    squares = np.square(sizes, out=sizes).mean(0)

    # Terms of one sign make large partial sums, which round more than those of mixed signs.
    alike = np.square(np.abs(weights.sum(1)).mean(0) / unit / np.maximum((mean / unit).sum(0), 1))
    variance = gain**2 * (channels + _ROUNDINGS_OF_THE_TRANSFORMS) + np.square(channels * alike)
    errors = np.where(mean == 0, 0, np.maximum(squares * variance * _MARGIN**2, LEAST_SQUARE))
    return np.stack([terms / unit, errors])
