"""Networks in 8 bits stay in 8 bits, and round as ORT's fused kernels do."""

import numpy as np
import onnxruntime
import pytest

from tests.compiler.fuzz.trial import AVX2
from tests.compiler.quantised_network import residual_block
from tests.support import Weight, check, check_node, parse, random, tvm_session

f32 = np.float32


@pytest.mark.parametrize(
    ("zero", "target"), [(np.uint8(121), ""), (np.int8(-7), ""), (np.uint8(121), AVX2)]
)
def test_a_residual_block_gives_the_codes_of_orts_fused_kernels(zero, target):
    model, feeds = residual_block(zero), {"image_y": random(2, 3, 16, 16)}
    session = tvm_session(model, target=target)
    fused = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (got,), (want,) = session.run(None, feeds), fused.run(None, feeds)
    assert len(np.unique(want)) > 50
    assert (got != want).mean() < 0.002
    report = session.report()
    assert not report.remarks
    assert any({"mix_y", "sum_y", "sum_k"} <= set(call.nodes) for call in report.calls)
    assert not any(call.workload.startswith("gemm float32") for call in report.calls)


def test_a_transposed_matrix_is_multiplied_in_bytes_and_any_bias_is_added():
    model = parse(
        """g (uint8[n, 37] a) => (y) {
            x = DequantizeLinear(a, scale, zero)  w = DequantizeLinear<axis=0>(q, scales)
            b = DequantizeLinear(bias, other)  sum = Gemm<transB=1>(x, w, b)
            y = QuantizeLinear(sum, scale, zero) }""",
        scale=f32(0.03),
        other=f32(0.0071),
        zero=np.uint8(120),
        q=random(20, 37, dtype="int8", low=-128, high=128),
        scales=random(20, low=0.001, high=0.002),
        bias=random(20, dtype="int32", low=-99, high=99),
    )
    session = check(model, {"a": random(5, 37, dtype="uint8", high=256)})
    assert session.report().calls[-1].workload == "gemm uint8 m=? n=20 k=40"


@pytest.mark.parametrize(
    ("groups", "channels", "taps"), [(2, 3, 3), (6, 1, 3), (3, 1, 40), (1, 1, 5)]
)
def test_weights_with_zero_points_meet_the_padding(groups, channels, taps):
    x = random(2, groups * channels, 50, dtype="uint8", high=256)
    w = random(6, channels, taps, dtype="uint8", high=256)
    check_node(
        "ConvInteger", x, Weight(w), np.uint8(99), Weight(np.uint8(7)), group=groups, pads=[2, 1]
    )


def test_a_quantised_product_that_must_run_in_float32_says_so():
    model = parse(
        """g (uint8[n, 8] a) => (y) {
            x = DequantizeLinear(a, along_depth)  w = DequantizeLinear<block_size=2>(q, scales)
            y = MatMul(x, w) }""",
        along_depth=random(8),
        q=random(8, 4, dtype="int8"),
        scales=random(8, 2),
    )
    report = check(model, {"a": random(5, 8, dtype="uint8")}).report()
    assert "'y' runs in float32, since its scales change along the axis" in str(report)
