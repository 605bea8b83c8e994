"""Support vector machines."""

import itertools
from collections.abc import Sequence

import numpy as np

from tvm_ep.compiler.frontend.ops.ml import scores
from tvm_ep.compiler.frontend.ops.ml.linear_models import rows_and_columns
from tvm_ep.compiler.frontend.ops.ml.scores import FEATURES
from tvm_ep.compiler.frontend.ops.operands import supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.coupling import coupled_probabilities
from tvm_ep.compiler.ir.expr import Expr, apply, clamp, const, reduce, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    at_load,
    compute,
    constant,
    crop,
    made_at_load,
    pointwise,
    precomputed,
    reshape,
    transpose,
)

_MOST_CLASSES = 32  # beyond which the weights of all pairs, mostly zeros, cost more than ORT's loop
_LEAST_PROBABILITY = 1e-7


def _similarities(
    x: Tensor, vectors: Tensor | None, count: int, kernel: str, parameters: Sequence[float]
) -> Tensor:
    """The kernel function of each row and each support vector."""
    supported_if(kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"{kernel!r} is no kernel_type")
    supported_if(len(parameters) in (0, 3), "kernel_params has not three values")
    gamma, offset, degree = parameters or (0, 0, 0)
    rows, columns = rows_and_columns(x, vectors, count)
    if kernel == "RBF":  # by differences, since a product would cancel for nearby vectors
        columns = at_load(columns)

        def radial(row: Size, vector: Size) -> Expr:
            def square(i: Size) -> Expr:
                return (gap := rows[row, i] - columns[i, vector]) * gap

            return apply("exp", reduce("add", [columns.shape[0]], square) * -gamma)

        return compute((rows.shape[0], count), radial)

    def bent(dot: Expr) -> Expr:
        base = dot * gamma + offset
        if kernel == "SIGMOID":
            return apply("tanh", base)
        if degree in (2, 3):
            return base * base if degree == 2 else base * base * base
        return apply("pow", base, const(degree, base.dtype))

    dots = matmul(rows, columns)
    return dots if kernel == "LINEAR" else pointwise(bent, dots)


def _with_first(y: Tensor, rho: Tensor | None) -> Tensor:
    supported_if(rho, "it has no rho")
    assert rho
    return arithmetic("add", y, crop(rho, 0, 0, 1))


@lowers("ai.onnx.ml.SVMRegressor", dtypes=FEATURES)
def svm_regressor(
    x: Tensor,
    coefficients: Tensor | None = None,
    rho: Tensor | None = None,
    vectors: Tensor | None = None,
    *,
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    """ORT ignores `post_transform`."""
    if n_supports > 0:
        x = _similarities(x, vectors, n_supports, kernel_type, kernel_params)
    y = _with_first(matmul(*rows_and_columns(x, coefficients, 1)), rho)
    return pointwise(lambda v: where(v > 0, const(1, v.dtype), -1), y) if one_class else y


@lowers("ai.onnx.ml.SVMClassifier", dtypes=FEATURES)
def svm_classifier(
    x: Tensor,
    coefficients: Tensor | None = None,
    rho: Tensor | None = None,
    vectors: Tensor | None = None,
    slopes: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    vectors_per_class: Sequence[int] = (),
    has_negative_weights: int = 0,
) -> tuple[Tensor, Tensor]:
    labels = classlabels_strings or classlabels_ints
    classes = len(labels)
    supported_if(classes > 1, "it has only one class")
    if not any(vectors_per_class):
        y = _with_first(matmul(*rows_and_columns(x, coefficients, classes)), rho)
        final = scores.transformed(y, post_transform)
        if classes > 2 or slopes:
            return scores.best_labels(y, labels), final

        def is_second(row: Size) -> Expr:  # ORT's rule, whichever class has the high score
            best = where(y[row, 1] > y[row, 0], y[row, 1], y[row, 0])
            return (y[row, 1] > y[row, 0]) | (best > 0 if has_negative_weights else best >= 0.5)

        return scores.labelled(y.shape[0], is_second, labels), final

    supported_if(classes <= _MOST_CLASSES, f"ORT is faster for over {_MOST_CLASSES} classes")
    similar = _similarities(x, vectors, sum(vectors_per_class), kernel_type, kernel_params)
    duels, wins = _duels(similar, coefficients, rho, vectors_per_class, classes)
    if slopes and offsets:
        supported_if(slopes.shape == offsets.shape == duels.shape[1:], "prob_a has the wrong size")
        chances = pointwise(_chance_of_first, duels, slopes, offsets)
        final = scores.transformed(coupled_probabilities(chances, classes), post_transform)
    elif classes > 2:
        final = scores.transformed(duels, post_transform)
    else:
        supported_if(post_transform == "NONE", "ORT's transforms of one score are not ONNX's")
        final = scores.in_pairs(duels.shape[0], lambda row: (-duels[row, 0], duels[row, 0]))
    return scores.best_labels(wins, labels), final


def _duels(
    similar: Tensor,
    coefficients: Tensor | None,
    rho: Tensor | None,
    vectors_per_class: Sequence[int],
    classes: int,
) -> tuple[Tensor, Tensor]:
    """Each row's score for each pair of classes, and how many pairs each class has won."""
    count, pairs = sum(vectors_per_class), np.array([*itertools.combinations(range(classes), 2)])
    supported_if(
        len(vectors_per_class) == classes
        and min(vectors_per_class) >= 0
        and (coefficients and coefficients.size == (classes - 1) * count)
        and (rho and rho.size == len(pairs)),
        "the sizes of its attributes do not fit each other",
    )
    assert coefficients and rho
    table = reshape(coefficients, (classes - 1, count))

    def against(others: np.ndarray) -> Tensor:
        """For each pair, every vector's coefficient against that one of the other classes."""
        return made_at_load("take", (len(pairs), count), table.dtype, table, constant(others))

    def weight(owner: Expr, first: Expr, second: Expr, of_first: Expr, of_second: Expr) -> Expr:
        return where(owner.equals(first), of_first, where(owner.equals(second), of_second, 0))

    owners = constant(np.arange(classes).repeat(vectors_per_class))
    firsts, seconds = constant(pairs[:, :1]), constant(pairs[:, 1:])
    sides = against(pairs[:, 1] - 1), against(pairs[:, 0])
    weights = transpose(precomputed(weight, owners, firsts, seconds, *sides), (1, 0))
    duels = arithmetic("add", matmul(similar, weights), rho)

    def wins(row: Size, own: Size) -> Expr:
        def has_won(pair: Size) -> Expr:
            winner = where(duels[row, pair] > 0, firsts[pair, 0], seconds[pair, 0])
            return winner.equals(own).astype("int32")

        return reduce("add", [len(pairs)], has_won)

    return duels, compute((duels.shape[0], classes), wins)


def _chance_of_first(score: Expr, slope: Expr, offset: Expr) -> Expr:
    chance = apply("sigmoid", -(score * slope + offset))
    return clamp(chance, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
