"""Corners in which ONNX leaves room, and we do as ORT does."""

import numpy as np
import pytest

from tests.support import Weight, check, check_node, node_model, random, tvm_session
from tvm_ep.compiler.frontend.analysis import analyse


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
def test_an_empty_auto_pad_leaves_the_pads_in_force(op_type):
    weights = [Weight(random(2, 2, 3, 3))] * ("Conv" in op_type)
    attributes = {"auto_pad": "", "pads": [1, 1, 1, 1], "kernel_shape": [3, 3]}
    check_node(op_type, random(1, 2, 5, 5), *weights, **attributes)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"auto_pad": "same_upper", "kernel_shape": [2, 2]}),
        ("DepthToSpace", {"mode": "dcr", "blocksize": 2}),
        ("Gelu", {"approximate": ""}),
    ],
)
def test_an_unknown_keyword_is_not_read_as_another(op_type, attributes):
    (verdict,) = analyse(node_model(op_type, random(1, 4, 4, 4), **attributes)[0]).verdicts
    assert "is not supported" in verdict.reason


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "align_corners"])
def test_ties_in_nearest_resize(rounding, transformation):
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": transformation}
    model, _ = node_model(
        "Resize", random(2), None, None, np.array([2]), symbolic=True, **attributes
    )
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 1
    pairs = [(old, new) for old in range(2, 102, 2) for new in range(3, 140, 3)]
    check(
        model, *({"x0": np.arange(a, dtype="f"), "x3": np.array([b])} for a, b in pairs), exact=True
    )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("kind", ["Sum", "Mean", "Prod", "L1", "SumSquare"])
def test_an_integer_reduction_that_overflows_saturates(kind, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high, 5], [low, low, 7], [high, high, 0], [-7, 2, 3], [low, -1, 1], [9, 9, 9]]
    check_node(f"Reduce{kind}", np.array(rows * 3, dtype), [1], exact=True)
    check_node(f"Reduce{kind}", np.array(rows[1], dtype), exact=True)  # small enough to be a shape


def test_an_int64_sum_that_fits_is_exact_beyond_float64():
    model, feeds = node_model("ReduceSum", np.array([2**60, 1, *[0] * 20]))
    assert tvm_session(model).run(None, feeds)[0] == [2**60 + 1]
