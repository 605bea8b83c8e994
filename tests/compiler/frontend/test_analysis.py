"""A node that is left to ORT has a reason, and takes no other node with it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import check, cpu_session, parse, random
from tvm_ep.compiler.frontend.analysis import analyse


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("NonZero(x)", "NonZero is not supported"),
        ("Cast<to=8>(x)", "the type string is not supported"),
        ("Squeeze(x)", "is not known until run time"),
        ("Relu<novel=1>(x)", "the attribute novel is not supported"),
        ("Transpose<perm=[0]>(x)", "perm does not fit rank 2"),
    ],
)
def test_a_refusal_says_why(node, reason):
    (verdict,) = analyse(parse(f"g (float[n, 4] x) => (y) {{ y = {node} }}")).verdicts
    assert reason in verdict.reason


def test_analysis_does_not_import_tvm():
    code = "import sys, tvm_ep.compiler.frontend.analysis; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_count_that_changes_from_run_to_run_needs_no_recompile(empty_cache_dir):
    model = parse("""g (float[n, 4] x) => (y) {
        h = Relu(x)  found = NonZero(h)  at = Transpose(found)
        values = GatherND(h, at)  y = Exp(values) }""")
    runs = [{"x": random(3, 4)}, {"x": -abs(random(2, 4))}, {"x": random(9, 4)}]
    assert check(model, *runs, on_cpu=["NonZero"]).report().compiles == 1


def test_nodes_after_one_whose_rank_ort_does_not_infer_are_claimed():
    model = parse("""g (float[n, 4] x) => (y) {
        h = Tanh(x)  unit = ai.onnx.ml.Normalizer<__unknown=1>(h)  y = Add(unit, h) }""")
    check(model, {"x": random(3, 4)}, on_cpu=["Normalizer"])


def test_nodes_after_a_sequence_are_claimed():
    model = parse(
        """g (float[n, 4] x) => (y) {
            h = Tanh(x)  rows = SplitToSequence(h)
            row = SequenceAt(rows, one)  y = Mul(row, h) }""",
        one=np.array(1),
    )
    check(model, {"x": random(3, 4)}, on_cpu=["SplitToSequence", "SequenceAt"])


def test_an_input_of_no_declared_rank_may_have_any():
    model = parse("g (float[] x) => (y) { p = Softmax(x) y = MatMul(p, w) }", w=random(4, 3))
    check(model, *({"x": random(*shape)} for shape in [(2, 4), (4,), (2, 3, 4), (5, 4)]))


def test_the_guess_of_a_rank_is_one_that_the_nodes_can_take():
    model = parse("g (float[] x) => (y) { y = Conv(x, w) }", w=random(2, 3, 1, 1))
    check(model, {"x": random(1, 3, 4, 4)})


def test_scales_that_are_known_stay_so_in_a_later_partition():
    model = parse(
        """g (float[1, 1, h, 4] x) => (y) {
            shape = Shape(x)  real = Cast<to=1>(shape)  scales = Div(wanted, real)
            h = Tanh(x)  noisy = RandomUniformLike<low=1.0, high=1.0>(h)
            y = Resize(noisy, "", scales) }""",
        wanted=np.float32(8),
    )
    fixed = {"input_names": "x", "input_shapes": "[1 1 2 4]"}
    check(model, {"x": random(1, 1, 2, 4)}, on_cpu=["RandomUniformLike"], **fixed)


@pytest.mark.parametrize(
    ("nodes", "declined"),
    [
        ("s = Unsqueeze(h, axes)", "Unsqueeze"),
        ("s = ReduceSum<keepdims=0>(h, axes)", "ReduceSum"),
        ("u = Unsqueeze(h, zero)  s = Squeeze(u)", "Squeeze"),
        ("size = Size(h)  s = HannWindow(size)", "HannWindow"),
        ('s = STFT(h, two, "", two)', "STFT"),
        ("s = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0]>(h)", "LinearRegressor"),
        ("u = Gather(h, two) s = ai.onnx.ml.ArrayFeatureExtractor(u, zero)", ""),
        ("s = com.microsoft.UnfoldTensor<size=2>(h)", "UnfoldTensor"),
    ],
)
def test_the_rank_of_a_declined_nodes_result_is_ours_to_infer(nodes, declined):
    text = f"g (float[n, 4] x, int64[1] axes) => (y) {{ h = Tanh(x) {nodes} y = Exp(s) }}"
    model = parse(text, zero=np.array([0]), two=np.array(2))
    (y,) = cpu_session(model).run(None, {"x": random(3, 4), "axes": np.array([1])})
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("s", 1, None))  # as ORT does
    analysis = analyse(model, [declined])
    assert len(analysis.describe("y").type.tensor_type.shape.dim) == y.ndim


def test_a_guess_that_the_next_nodes_do_not_fit_is_made_again():
    model = parse(
        "g (float[n, 4] x) => (y) { s = custom.Unknown(x) a = Relu(s) y = Conv(a, w) }",
        w=random(2, 3, 1, 1),
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("s", 1, None))
    assert [bool(verdict.reason) for verdict in analyse(model).verdicts] == [True, False, False]
