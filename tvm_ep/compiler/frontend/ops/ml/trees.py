"""Tree ensembles. The provider has packed the trees into one weight, and stated a few facts."""

import math
from collections.abc import Sequence
from typing import Any

from tvm_ep.compiler.frontend.ops.ml import scores
from tvm_ep.compiler.frontend.ops.ml.scores import FEATURES, TRANSFORMS
from tvm_ep.compiler.frontend.ops.operands import supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import Expr, apply, const, lift, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import cast, compute, pointwise
from tvm_ep.compiler.ir.trees import PackedTrees, combined_votes
from tvm_ep.runtime.program.trees.layout import AGGREGATES, VERSION

_KINDS = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


def _votes(
    x: Tensor,
    packed: Tensor | None,
    targets: int,
    aggregate: str,
    *,
    layout: int = 0,
    word: str = "",
    votes_per_leaf: int = 0,
    columns: int = 0,
    is_sparse: int = 0,
) -> Tensor:
    """Each row's combined votes for each target. Only a target without any has -0."""
    supported_if(packed and layout == VERSION, "its trees are not packed for this release")
    supported_if(aggregate in _KINDS, f"aggregate_function {aggregate!r} is not supported")
    assert packed
    rows = scores.as_rows(x if x.dtype == "float64" else cast(x, "float32"))
    sizes().require(rows.shape[1], columns, f"its trees need rows of {columns} columns")
    forest = PackedTrees.of(packed, word, votes_per_leaf, bool(is_sparse))
    votes = combined_votes(rows, forest, targets, _KINDS[aggregate])
    if aggregate == "AVERAGE":
        return pointwise(lambda total: total / lift(forest.trees, total.dtype), votes)
    if aggregate == "SUM":
        return votes
    return pointwise(lambda extreme: where(apply("is_nan", extreme), -0.0, extreme), votes)


def _with_base(votes: Tensor, base: Tensor | None, needs_vote: bool = True) -> Tensor:
    """ORT gives one of several targets its base value only along with a vote."""
    if base is None:
        return pointwise(lambda total: total + 0.0, votes)  # no vote is -0 until here
    supported_if(base.shape == votes.shape[1:], "it has not one base value for each target")
    if needs_vote and votes.shape[1] != 1:
        return pointwise(lambda total, own: where(_has_vote(total), total + own, 0), votes, base)
    return pointwise(Expr.__add__, votes, base)


def _has_vote(total: Expr) -> Expr:
    bits = total.dtype.replace("float", "int")
    return ~total.reinterpret(bits).equals(const(-0.0, total.dtype).reinterpret(bits))


@lowers("ai.onnx.ml.TreeEnsembleRegressor", dtypes=FEATURES)
def tree_ensemble_regressor(
    x: Tensor,
    packed: Tensor | None = None,
    base: Tensor | None = None,
    *,
    n_targets: int = 0,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Tensor:
    totals = _with_base(_votes(x, packed, n_targets, aggregate_function, **attributes), base)
    return scores.transformed(cast(totals, "float32"), post_transform)


@lowers("ai.onnx.ml.TreeEnsemble", dtypes=("float32", "float64"))
def tree_ensemble(
    x: Tensor,
    packed: Tensor | None = None,
    base: Tensor | None = None,
    *,
    n_targets: int = 0,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attributes: Any,
) -> Tensor:
    aggregate = dict(enumerate(AGGREGATES)).get(aggregate_function, str(aggregate_function))
    transform = dict(enumerate(TRANSFORMS)).get(post_transform, str(post_transform))
    totals = _with_base(_votes(x, packed, n_targets, aggregate, **attributes), base)
    return scores.transformed(totals, transform)


@lowers("ai.onnx.ml.TreeEnsembleClassifier", dtypes=FEATURES)
def tree_ensemble_classifier(
    x: Tensor,
    packed: Tensor | None = None,
    base: Tensor | None = None,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    has_negative_weights: int = 0,
    voted_classes: Sequence[int] = (),
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    labels = classlabels_strings or classlabels_int64s
    supported_if(len(labels) > 1, "it has only one class")
    votes = _votes(x, packed, len(labels), "SUM", **attributes)
    if len(labels) == 2:
        is_probability = len(voted_classes) == 1 and not has_negative_weights
        return _two_classes(votes, base, labels, post_transform, voted_classes, is_probability)
    totals = _with_base(votes, base, needs_vote=False)
    # Without a base value, a class that no leaf has voted for cannot win.
    ranked = totals if base else pointwise(lambda v: where(_has_vote(v), v, -math.inf), votes)
    final = scores.transformed(cast(totals, "float32"), post_transform)
    return scores.best_labels(ranked, labels), final


def _two_classes(
    votes: Tensor,
    base: Tensor | None,
    labels: scores.Labels,
    transform: str,
    voted_classes: Sequence[int],
    is_probability: bool,
) -> tuple[Tensor, Tensor]:
    """ORT's rules, which ONNX does not state.

    Converters put one score in the first class's place, and mean the second class by it. It is a
    probability if no weight is negative, and otherwise a margin.
    """
    rows, bases = votes.shape[0], base.static_shape[0] if base else 0
    supported_if(bases in (0, 1, 2), "it has more base values than classes")
    if len(voted_classes) != 1 and not isinstance(labels[0], str):
        labels = (0, 1)

    def has_second(row: Size) -> Expr:
        return _has_vote(votes[row, 1]) if 1 in voted_classes else const(False, "bool")

    def totals(row: Size) -> tuple[Expr, Expr]:
        first, second = votes[row, 0] + (base[0] if base else 0.0), votes[row, 1] + 0.0
        if base and bases == 2:
            margin = votes[row, 0] + base[1]
            first = where(has_second(row), -margin, first)
            second = where(has_second(row), margin, 0)
        return where(_has_vote(votes[row, 0]), first, 0), second

    def is_second(row: Size) -> Expr:
        first, second = totals(row)
        return where(has_second(row), second, first) > (0.5 if is_probability else 0)

    def from_first(row: Size) -> tuple[Expr, Expr]:
        first = totals(row)[0]
        first = first.astype("float32") if transform in ("LOGISTIC", "PROBIT") else first
        other, own = scores.opposed(first, transform, is_probability)
        return other.astype("float32"), own.astype("float32")

    final = both = scores.transformed(cast(scores.in_pairs(rows, totals), "float32"), transform)
    if bases < 2:
        final = lone = scores.in_pairs(rows, from_first)
        if 1 in voted_classes:
            final = compute((rows, 2), lambda *i: where(has_second(i[0]), both[i], lone[i]))
    return scores.labelled(rows, is_second, labels), final
