"""The three transforms of Winograd's minimal filtering, F(outputs, taps), along one axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, fma
from tvm_ep.runtime.program.recipe import Array

# By the size of a tile. Beside 0 and infinity, these points and their negatives round least.
_POINTS = {1: (), 4: (1.0,), 6: (math.sqrt(0.5), math.sqrt(2)), 8: (1.0, 2.0, 0.5)}

# For integers, by the size of a tile: the points, and what makes the weights' transform whole.
_WHOLE_POINTS = {1: (), 4: (1.0,), 6: (1.0, 2.0)}
_SCALES = {1: 1, 4: 2, 6: 24}
_DEFERRED = {1: 1, 4: 1, 6: 4}  # of the last point's scale, which would not fit 16 bits


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    @property
    def size(self) -> int:
        """Inputs that a tile reads, and products that it takes."""
        return self.outputs + self.taps - 1

    @property
    def exists(self) -> bool:
        return self.size in _POINTS

    @property
    def _positive_points(self) -> Sequence[float]:
        return _POINTS[self.size]

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * point for point in self._positive_points for sign in (1, -1))]

    def _powers(self, count: int) -> Array:
        return np.vstack([np.vander(self._points, count, increasing=True), np.eye(count)[-1]])

    def of_weights(self) -> Array:
        points = self._points
        scales = [math.prod(p - q for q in points if q != p) for p in points]
        return np.asarray(self._powers(self.taps) / np.array([*scales, 1.0])[:, None])

    def of_inputs(self, values: Sequence[Expr]) -> list[Expr]:
        if self.size == 1:
            return list(values)
        points = self._points
        roots = [*([q for q in points if q != p] for p in points), points]
        rows = [np.pad(np.poly(each)[::-1], (0, len(points) - len(each))) for each in roots]
        results = [_dot(rows[0], values)]
        for plus, minus in zip(rows[1:-1:2], rows[2:-1:2], strict=True):
            shared, flipped = _dot((plus + minus) / 2, values), _dot((plus - minus) / 2, values)
            results += [shared + flipped, shared - flipped]
        return [*results, _dot(rows[-1], values)]

    def of_products(self, values: Sequence[Expr]) -> list[Expr]:
        if self.size == 1:
            return list(values)
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        even = [values[0], *(a + b for a, b in pairs), values[-1]]
        odd = [values[0], *(a - b for a, b in pairs), values[-1]]
        rows = self._powers(self.outputs).T[:, [0, *range(1, self.size - 1, 2), -1]]
        return [_dot(row, odd if power % 2 else even) for power, row in enumerate(rows)]


@dataclass(frozen=True)
class WholeTransform(Transform):
    """In integers. Its results are too large by a scale, and are right modulo 2**32."""

    @property
    def exists(self) -> bool:
        return self.taps in (1, 3) and self.size in _WHOLE_POINTS

    @property
    def _positive_points(self) -> Sequence[float]:
        return _WHOLE_POINTS[self.size]

    def of_weights(self) -> Array:
        matrix = super().of_weights() * _SCALES[self.size]
        matrix[-1] /= _DEFERRED[self.size]
        return np.rint(matrix)

    def of_products(self, values: Sequence[Expr]) -> list[Expr]:
        return super().of_products([*values[:-1], values[-1] * _DEFERRED[self.size]])


def _scale(transforms: Sequence[Transform]) -> tuple[int, int]:
    """Of whole transforms, as an odd number and a power of two."""
    scale = math.prod(_SCALES[each.size] for each in transforms)
    return scale // (scale & -scale), scale & -scale


def largest_exact_sum(transforms: Sequence[Transform]) -> int:
    """Modulo 2**32 an odd factor can be divided out, but each factor of two costs a bit."""
    return 2**31 // _scale(transforms)[1] - 1


def undo_scales(total: Expr, transforms: Sequence[Transform]) -> Expr:
    odd, power = _scale(transforms)
    inverse = (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31
    return total * inverse >> power.bit_length() - 1


def _dot(factors: Array, values: Sequence[Expr]) -> Expr:
    digits = 12 if values[0].is_float else None
    pairs = zip(factors, values, strict=True)
    terms = [(round(float(f), digits), v) for f, v in pairs if abs(f) > 1e-9]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    start = first if factor == 1 else first * factor
    return functools.reduce(lambda total, term: fma(term[1], term[0], total), others, start)
