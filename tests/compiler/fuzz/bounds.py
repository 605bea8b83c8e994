"""Operators in float64 that carry, for each element, a bound on float32's error in it.

Each rule takes a function of arrays, and gives the same function of `Bounded` tensors. A bound
comes only from the element's own terms, so it is zero for a sum of zeros or of whole numbers. It is
NaN where float32 may have overflowed, and any value then passes.
"""

from dataclasses import dataclass

import numpy as np

from tests.numerics import RELATIVE_TO_TERMS

ONE_ROUNDING = 2e-7
_EXACT_BELOW = 2**24
_SMALLEST, _LARGEST = 1e-37, 1e37


@dataclass(frozen=True)
class Bounded:
    value: np.ndarray
    error: np.ndarray

    @classmethod
    def exact(cls, array):
        return cls(array.astype(np.float64), np.zeros(array.shape))

    @property
    def most(self):
        """The largest magnitude that each element may have."""
        return np.abs(self.value) + self.error

    @property
    def is_whole(self):
        return not self.error.any() and (self.value == np.round(self.value)).all()


def _rounded(value, error, magnitude, relative, is_whole=False):
    rounding = relative * magnitude + np.where(magnitude > 0, _SMALLEST, 0)
    if is_whole:
        rounding = np.where(magnitude < _EXACT_BELOW, 0, rounding)
    return Bounded(np.asarray(value), np.where(magnitude < _LARGEST, error + rounding, np.nan))


def moving(function):
    """For a function that only picks elements, or fills in zeros."""
    return lambda *xs: Bounded(
        np.asarray(function(*(x.value for x in xs))), np.asarray(function(*(x.error for x in xs)))
    )


def summing(function, relative=RELATIVE_TO_TERMS, keeps_whole=True):
    """For a sum of products of its arguments' elements, with no negative factor."""

    def rule(*xs):
        most, plain = function(*(x.most for x in xs)), function(*(np.abs(x.value) for x in xs))
        is_whole = keeps_whole and all(x.is_whole for x in xs)
        return _rounded(function(*(x.value for x in xs)), most - plain, most, relative, is_whole)

    return rule


def rising(function, relative=0.0, least=0.0):
    """For a function that never falls when an argument rises. It may always err by `least`."""

    def rule(*xs):
        value = np.asarray(function(*(x.value for x in xs)))
        low, high = (function(*(x.value + side * x.error for x in xs)) for side in (-1, 1))
        error = np.maximum(high - value, value - low)
        error = error + relative * (np.abs(value) + error) + least
        return Bounded(value, np.asarray(error))

    return rule


def negated(x):
    return Bounded(-x.value, x.error)


def quantised(x, scale, zero):
    """QuantizeLinear to uint8, and DequantizeLinear. The quotient may be off in its last bits."""
    there_and_back = rising(
        lambda real: (np.clip(np.round(real / scale) + zero, 0, 255) - zero) * scale, ONE_ROUNDING
    )
    return there_and_back(Bounded(x.value, x.error + 2 * ONE_ROUNDING * x.most))


def softmax(x, axis):
    shifted = x.value - x.value.max(axis, keepdims=True)
    value = np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)
    drift = x.error + x.error.max(axis, keepdims=True) - ONE_ROUNDING * shifted + RELATIVE_TO_TERMS
    return Bounded(value, np.minimum(np.exp(shifted + drift) * -np.expm1(-2 * drift), 1.0) + 1e-30)


def assert_within(got, expected, name):
    assert got.shape == expected.value.shape, f"{name} has the shape {got.shape}"
    wrong = ~(np.abs(got - expected.value) <= expected.error) & np.isfinite(expected.error)
    if wrong.any():
        at = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} elements break their bound. At {at} it is "
            f"{got[at]!r} and not {expected.value[at]!r} ± {expected.error[at]:.3g}"
        )
