"""Linear regressions and classifiers."""

from collections.abc import Sequence

from tvm_ep.compiler.frontend.ops.ml import scores
from tvm_ep.compiler.frontend.ops.ml.scores import FEATURES
from tvm_ep.compiler.frontend.ops.operands import supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.tensors import arithmetic, cast, reshape, transpose


def rows_and_columns(x: Tensor, listed: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The input as float32 rows, and a list of that many rows like them as a matrix's columns."""
    length = listed.static_shape[0] if listed else 0
    supported_if(length and count > 0 and length % count == 0, "its weights make no matrix")
    assert listed
    rows = scores.as_rows(cast(x, "float32"))
    sizes().same(rows.shape[1], length // count, "the lengths of a row and of its weights")
    return rows, transpose(reshape(listed, (count, length // count)), (1, 0))


@lowers("ai.onnx.ml.LinearRegressor", dtypes=FEATURES)
def linear_regressor(
    x: Tensor,
    coefficients: Tensor | None = None,
    intercepts: Tensor | None = None,
    *,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    y = matmul(*rows_and_columns(x, coefficients, targets))
    if intercepts:
        supported_if(intercepts.size == targets, "it has not one intercept for each target")
        y = arithmetic("add", y, intercepts)
    return scores.transformed(y, post_transform)


@lowers("ai.onnx.ml.LinearClassifier", dtypes=FEATURES)
def linear_classifier(
    x: Tensor,
    coefficients: Tensor | None = None,
    intercepts: Tensor | None = None,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = classlabels_strings or classlabels_ints
    count = intercepts.static_shape[0] if intercepts else 0
    supported_if(len(labels) == max(count, 2), "it has not one label for each class")
    y = linear_regressor(x, coefficients, intercepts, targets=count)
    if count > 1:
        return scores.best_labels(y, labels), scores.transformed(y, post_transform)
    supported_if(post_transform in ("NONE", "LOGISTIC"), f"{post_transform} needs two scores")
    final = scores.in_pairs(y.shape[0], lambda row: scores.opposed(y[row, 0], post_transform, True))
    return scores.labelled(y.shape[0], lambda row: y[row, 0] > 0, labels), final
