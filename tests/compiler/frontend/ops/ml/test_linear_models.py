import pytest

from tests.ensembles import ml_model
from tests.support import check, random


@pytest.mark.parametrize(("targets", "transform"), [(1, "LOGISTIC"), (3, "NONE"), (3, "SOFTMAX")])
def test_linear_regressor(targets, transform):
    x, learnt = random(9, 5), {"coefficients": random(targets * 5), "intercepts": random(targets)}
    model = ml_model("LinearRegressor", x, targets=targets, post_transform=transform, **learnt)
    check(model, {"x0": x})


@pytest.mark.parametrize(
    ("scores", "labels", "transform", "dtype"),
    [
        (1, [4, 8], "NONE", "float32"),
        (1, [4, 8], "LOGISTIC", "float32"),
        (3, [0, 1, 2], "SOFTMAX_ZERO", "float64"),
        (2, ["no", "yes"], "LOGISTIC", "float32"),
        (4, [3, 1, 2, 0], "SOFTMAX", "int64"),
    ],
)
def test_linear_classifier(scores, labels, transform, dtype):
    x = random(40, 5, dtype=dtype)
    attributes = {"coefficients": random(scores * 5), "intercepts": random(scores)}
    attributes["classlabels_strings" if isinstance(labels[0], str) else "classlabels_ints"] = labels
    model = ml_model("LinearClassifier", x, outputs=2, post_transform=transform, **attributes)
    check(model, {"x0": x})
