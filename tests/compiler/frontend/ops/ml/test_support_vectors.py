import pytest

from tests.ensembles import ml_model
from tests.support import check, random


@pytest.mark.parametrize(
    ("kernel", "vectors", "one_class"),
    [("LINEAR", 0, 0), ("LINEAR", 9, 1), ("POLY", 9, 0), ("RBF", 40, 0), ("SIGMOID", 9, 0)],
)
def test_svm_regressor(kernel, vectors, one_class):
    x, attributes = random(20, 5), {"coefficients": random(vectors or 5), "rho": random(1)}
    attributes |= {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 4.0], "one_class": one_class}
    if vectors:
        attributes |= {"n_supports": vectors, "support_vectors": random(vectors * 5)}
    check(ml_model("SVMRegressor", x, **attributes), {"x0": x})


@pytest.mark.parametrize("with_probabilities", [False, True])
@pytest.mark.parametrize("counts", [[4, 5], [3, 6, 2, 4]])
def test_svm_classifier(counts, with_probabilities):
    x, classes, pairs = random(37, 5), len(counts), len(counts) * (len(counts) - 1) // 2
    attributes = {
        "classlabels_ints": [7, 3, 5, 1][:classes],
        "vectors_per_class": counts,
        "support_vectors": random(sum(counts) * 5),
        "coefficients": random(sum(counts) * (classes - 1)),
        "rho": random(pairs) / 9,
        "kernel_type": "RBF",
        "kernel_params": [0.2, 0.0, 3.0],
    }
    if with_probabilities:
        attributes |= {"prob_a": 3 * random(pairs), "prob_b": random(pairs)}
    check(ml_model("SVMClassifier", x, outputs=2, **attributes), {"x0": x})


@pytest.mark.parametrize(("classes", "low"), [(2, 0), (2, -1), (3, -1)])
def test_svm_classifier_without_support_vectors(classes, low):
    x = random(37, 5)
    attributes = {"coefficients": random(classes * 5, low=low, high=1), "rho": random(1)}
    attributes |= {"classlabels_ints": [7, 3, 5][:classes], "kernel_params": [0.0, 0.0, 0.0]}
    check(ml_model("SVMClassifier", x, outputs=2, **attributes), {"x0": x})
