"""Negative indices count from the end. One that is out of range fails the run, and only that."""

import numpy as np
import pytest

from tests.compiler.refusals import assert_refused
from tests.support import check, check_node, node_model, parse, random, run_node

X = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("Gather", [np.array([[-1, 0], [-3, 2]])]),
        ("Gather", [[-1]]),
        ("GatherElements", [np.array([[-1, 0, -3, 2]], "int32")]),
        ("GatherND", [np.array([[-1, -4], [0, 3]])]),
        ("ScatterND", [np.array([[-1], [-3]]), -X[:2]]),
        ("ScatterElements", [np.array([[-1, 0, -3, 2]]), -X[:1]]),
    ],
)
def test_negative_indices_count_from_the_end(op_type, operands):
    check_node(op_type, X, *operands, symbolic=not op_type.endswith("ND"))


def test_a_scatter_adds_repeats_and_leaves_its_input_alone():
    model = parse("""g (float[3, 4] x, int64[n, 1] i, float[n, 4] u) => (y) {
        scattered = ScatterND<reduction="add">(x, i, u)  y = Sub(scattered, x) }""")
    check(model, {"x": X, "i": np.array([[1], [1], [-2], [0]]), "u": random(4, 4)})


@pytest.mark.parametrize("reduction", ["none", "max"])
def test_a_scatter_of_float16(reduction):
    x, updates = (random(rows, 37).astype("float16") for rows in (5, 2))
    indices = np.array([[3], [0]])
    expected = x.copy()
    expected[[3, 0]] = updates if reduction == "none" else np.maximum(x[[3, 0]], updates)
    (y,) = run_node("ScatterND", x, indices, updates, reduction=reduction)
    np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize(
    ("op_type", "good", "bad", "updates"),
    [
        ("Gather", [2], [3], []),
        ("Gather", [1], [2**32 + 1], []),  # valid if cut to 32 bits
        ("GatherElements", [[-3]], [[-4]], []),
        ("GatherND", [[0, 3]], [[0, 5]], []),  # the flat offset is inside the tensor
        ("ScatterND", [[2]], [[10**12]], [X[:1]]),
        ("ScatterElements", [[2]], [[-(2**63)]], [X[:1, :1]]),
    ],
)
def test_an_index_out_of_range_is_named_with_its_node(op_type, good, bad, updates, executor):
    model, feeds = node_model(op_type, X, np.array(good), *updates)
    message = f"{op_type} node '{op_type.lower()}': index {np.ravel(bad)[-1]} is out of range"
    assert_refused(model, feeds, {"x1": np.array(bad)}, message, executor=executor)


def test_an_index_into_an_empty_axis_is_refused(executor):
    model, feeds = node_model("Gather", X, np.array([0]), symbolic=True)
    assert_refused(model, feeds, {"x0": X[:0]}, "'gather'.*empty axis", executor=executor)
