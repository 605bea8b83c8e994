"""The three transforms of Winograd's minimal filtering, F(outputs, taps), along one axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, fma
from tvm_ep.runtime.recipe import Array

# By the size of a tile. Beside 0 and infinity, these points and their negatives round least.
_POINTS = {1: (), 4: (1.0,), 6: (math.sqrt(0.5), math.sqrt(2)), 8: (1.0, 2.0, 0.5)}
SIZES = tuple(_POINTS)


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    @property
    def size(self) -> int:
        """Inputs that a tile reads, and products that it takes."""
        return self.outputs + self.taps - 1

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * point for point in _POINTS[self.size] for sign in (1, -1))]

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


def _dot(factors: Array, values: Sequence[Expr]) -> Expr:
    terms = [
        (round(float(f), 12), v) for f, v in zip(factors, values, strict=True) if abs(f) > 1e-9
    ]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    start = first if factor == 1 else first * factor
    return functools.reduce(lambda total, term: fma(term[1], term[0], total), others, start)
