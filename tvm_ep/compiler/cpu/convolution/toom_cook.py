"""The three transforms of Winograd's minimal filtering, F(outputs, taps), along one axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_ep.compiler.ir.expr import Expr, fma
from tvm_ep.runtime.program.recipe import Array

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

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

    @property
    def _input_matrix(self) -> Array:
        points = self._points
        roots = [*([q for q in points if q != p] for p in points), points]
        return np.array([np.pad(np.poly(r)[::-1], (0, len(points) - len(r))) for r in roots])

    @property
    def error_gain(self) -> float:
        """The size of the products behind the worst output, if its own terms sum to 1."""
        if self.size == 1:
            return 1.0
        squares = np.square(self.of_weights()).sum(1) * np.square(self._input_matrix).sum(1)
        return math.sqrt((squares @ np.square(self._powers(self.outputs))).max()) / self.taps

    def of_windows(self, values: Sequence[Expr]) -> list[Expr]:
        """The sum of the inputs that each output sees. Neighbours share the sums of their pairs."""
        sums = []
        for first in range(self.outputs):
            last = first + self.taps - 1
            parts = [values[i] + values[i + 1] for i in range(first | 1, last, 2)]
            if first % 2 == 0:
                parts.append(values[first])
            if last % 2 == 1:
                parts.append(values[last])
            sums.append(sum(parts[1:], parts[0]))
        return sums

    def of_inputs(self, values: Sequence[Expr]) -> list[Expr]:
        if self.size == 1:
            return list(values)
        rows = self._input_matrix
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


def along_axes(
    code: CodeWriter,
    transforms: Sequence[Transform],
    function: Callable[[Transform, Sequence[Expr]], list[Expr]],
    values: Sequence[Expr],
) -> list[Expr]:
    """Applies a transform of lines along each axis of a tile, whose values are row by row."""
    grid = np.empty(len(values), object)
    grid[:] = code.variables(values)
    grid = grid.reshape([each.size for each in transforms])
    for each in transforms:  # each turn takes the first axis, and makes it the last
        lines = grid.reshape(each.size, -1).T
        results = [code.variables(function(each, list(line))) for line in lines]
        grid = np.array(results, object).reshape(*grid.shape[1:], -1)
    return list(grid.flat)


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
