"""What the models of ai.onnx.ml share: their rows, the transforms of their scores, and labels."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tvm_ep.compiler.frontend.ops.operands import supported_if
from tvm_ep.compiler.frontend.ops.reduction import position_of
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, below, where
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import compute, constant, pointwise, reduced, reshape

FEATURES = ("float32", "float64", "int32", "int64")
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # as TreeEnsemble has them

Labels = Sequence[int] | Sequence[str]

_WINITZKI = 0.147  # the constant of his approximation to the inverse of erf, which ORT uses
_NEARLY_ZERO = 1e-7


def as_rows(x: Tensor) -> Tensor:
    """A matrix as it is, or a vector as its one row."""
    supported_if(x.rank in (1, 2), "its input is neither a row nor a matrix")
    return x if x.rank == 2 else reshape(x, (1, *x.shape))


def probit(score: Expr) -> Expr:
    x = score * 2 - 1
    logarithm = apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * logarithm
    size = apply("sqrt", apply("sqrt", middle * middle - logarithm * (1 / _WINITZKI)) - middle)
    return where(x < 0, -size, size) * math.sqrt(2)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """A matrix of scores after `post_transform`. ORT gives a lone score none but PROBIT."""
    supported_if(transform in TRANSFORMS, f"post_transform {transform!r} is not supported")
    if transform == "PROBIT":
        return pointwise(probit, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return pointwise(lambda score: apply("sigmoid", score), scores)

    def is_left_out(score: Expr) -> Expr:
        return ~(abs(score) > _NEARLY_ZERO)

    def power(score: Expr, peak: Expr) -> Expr:
        result = apply("exp", score - peak)
        return result if transform == "SOFTMAX" else where(is_left_out(score), 0, result)

    def share(score: Expr, peak: Expr, own: Expr, total: Expr) -> Expr:
        if transform == "SOFTMAX_ZERO":
            own = where(is_left_out(score), score * apply("exp", -peak), own)
        return own / total

    peaks = reduced("max", scores, [1])
    powers = pointwise(power, scores, peaks)
    return pointwise(share, scores, peaks, powers, reduced("add", powers, [1]))


def in_pairs(rows: Size, pair: Callable[[Size], tuple[Expr, Expr]]) -> Tensor:
    """The matrix of two columns whose rows are `pair(row)`."""
    return compute((rows, 2), lambda row, column: where(below(column, 1), *pair(row)))


def opposed(score: Expr, transform: str, is_probability: bool) -> tuple[Expr, Expr]:
    """Two classes' final scores, from the second's alone."""
    if transform == "LOGISTIC":
        return apply("sigmoid", -score), apply("sigmoid", score)
    if transform == "PROBIT":  # ORT writes this first, and leaves the second unset
        return probit(score), -probit(score)
    return 1 - score if is_probability else -score, score


def labelled(rows: Size, class_of: Callable[[Size], Expr], labels: Labels) -> Tensor:
    """Each row's label, from the number of its class."""
    if isinstance(labels[0], str):
        numbers = compute((rows,), lambda row: class_of(row).astype("int64"))
        numbers.texts = tuple(map(str, labels))
        return numbers
    if list(labels) == list(range(len(labels))):
        return compute((rows,), lambda row: class_of(row).astype("int64"))
    table = constant(np.array(labels, np.int64))
    return compute((rows,), lambda row: table[as_index(class_of(row))])


def best_labels(scores: Tensor, labels: Labels) -> Tensor:
    """The label of each row's highest score. Of equal ones, the first wins."""
    best = position_of("max", scores, 1)
    return labelled(scores.shape[0], lambda row: best[row, 0], labels)
