"""Corners in which ONNX leaves room, and we do as ORT does."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tests.support import (
    Weight,
    assert_close,
    check,
    check_node,
    cpu_session,
    node_model,
    random,
    run_node,
    tvm_session,
)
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


ORT = {"domain": "com.microsoft"}


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_layer_norm_of_a_row_whose_sums_overflow_is_its_bias(symbolic):
    x = np.float32([[3e38, -3e38] * 20, [-1e37] + [1e38] * 39, [3e38] * 40, [1e30, 5] * 20])
    bias = random(40)
    (y,) = run_node("LayerNormalization", x, random(40), bias, symbolic=symbolic)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, x.shape))


@pytest.mark.parametrize("to", ["UINT8", "UINT16", "UINT32", "UINT64"])
def test_a_negative_float_wraps_around_in_an_unsigned_type(to):
    (y,) = run_node("Cast", np.float32([-1, -2.5, -0.5, 7] * 9), to=getattr(TensorProto, to))
    np.testing.assert_array_equal(y, np.int64([-1, -2, 0, 7] * 9).astype(to.lower()))


@pytest.mark.parametrize("symbolic", [False, True])
def test_an_empty_weight_in_blocks_gives_the_bias(symbolic):
    operands = (
        random(3, 32),
        np.zeros((8, 0, 8), "uint8"),
        random(8, 0),
        None,
        None,
        Weight(random(8)),
    )
    check_node("MatMulNBits", *operands, K=32, N=8, block_size=16, symbolic=symbolic, **ORT)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_rotary_cache_may_be_as_wide_as_half_a_head(symbolic):
    operands = random(2, 3, 32), random(2, 3, dtype="int64", low=0), random(10, 8), random(10, 8)
    form = {"num_heads": 2, "rotary_embedding_dim": 8, "symbolic": symbolic}
    check_node("RotaryEmbedding", *operands, **form, **ORT)


def test_a_skip_of_fewer_sequences_is_repeated():
    operands = random(4, 3, 20), random(2, 3, 20), Weight(random(20))
    check_node("SkipLayerNormalization", *operands, symbolic=True, **ORT)


def test_multi_head_attention_reads_its_past_also_where_no_present_is_asked_for():
    """ORT then reads beyond the new keys, so its answer with the presents is the reference."""
    new, past = [random(1, 2, 16) for _ in range(3)], [random(1, 2, 3, 8) for _ in range(2)]
    operands = *new, None, None, None, *past
    model, feeds = node_model("MultiHeadAttention", *operands, outputs=3, num_heads=2, **ORT)
    (y,) = run_node("MultiHeadAttention", *operands, num_heads=2, **ORT)
    assert_close(y, cpu_session(model).run(None, feeds)[0])


@pytest.mark.parametrize("case", ["lowest mask", "causal query"])
def test_attention_follows_onnxs_reference_where_ort_does_not(case):
    q, k, v, *past = random(1, 1, 1, 8), *(random(1, 1, 3, 8) for _ in range(4))
    rest = [np.full((1, 3), np.finfo("f").min)] if case == "lowest mask" else [None, *past]
    form = {"opset": 23, "outputs": 3, "is_causal": int(case == "causal query")}
    model, feeds = node_model("Attention", q, k, v, *rest, **form)
    expected = ReferenceEvaluator(model).run(None, feeds)[0]
    assert_close(tvm_session(model).run(None, feeds)[0], expected)
