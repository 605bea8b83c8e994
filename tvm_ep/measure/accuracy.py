"""How far one run's outputs are from another's."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_QUANTISED = re.compile("Quantize|NBits|^Q[A-Z]")


def relative_error(got: Any, want: Any) -> float:
    """The largest difference over the largest value, in the worst of the outputs.

    It is infinite if a shape, a type, a string or the place of a NaN or an infinity differs.
    """
    if isinstance(want, Mapping):
        same_keys = isinstance(got, Mapping) and list(got) == list(want)
        return relative_error(list(got.values()), list(want.values())) if same_keys else math.inf
    if isinstance(want, Sequence) and not isinstance(want, str):
        if len(got) != len(want):
            return math.inf
        return max(map(relative_error, got, want), default=0.0)
    return _tensor_error(np.asarray(got), np.asarray(want))


def _tensor_error(got: np.ndarray, want: np.ndarray) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    if want.dtype.kind not in "fiub":
        return 0.0 if np.array_equal(got, want) else math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = got[finite], want[finite]
    return float(np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-30))


def rms_error(got: Sequence[Any], want: Sequence[Any]) -> float:
    """The length of the difference over the length of the values, in the worst of the outputs.

    One unlucky element hardly moves it, so it is the steadier measure of noise.
    """
    if relative_error(got, want) == math.inf:
        return math.inf
    return max(map(_rms_error, got, want), default=0.0)


def _rms_error(got: Any, want: Any) -> float:
    if not isinstance(want, np.ndarray) or want.dtype.kind not in "fiub":
        return relative_error(got, want)
    finite = np.isfinite(want)
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    return float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))


def tolerance_for(op_types: Iterable[str]) -> float:
    """The `relative_error` that a model with these operators may show, and still be right."""
    # Quantising turns a difference in the last bit into a whole step, and the steps add up.
    return 5e-2 if any(map(_QUANTISED.search, op_types)) else 1e-3
