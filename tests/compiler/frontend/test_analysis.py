"""A node that is left to ORT has a reason, and takes no other node with it."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import check, parse, random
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
        h = Tanh(x)  unit = ai.onnx.ml.Normalizer<norm="L2">(h)  y = Add(unit, h) }""")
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
