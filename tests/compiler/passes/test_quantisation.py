"""Networks in 8 bits stay in 8 bits, and round as ORT's fused kernels do."""

import numpy as np
import onnxruntime
import pytest

from tests.compiler.fuzz.trial import AVX2
from tests.support import Weight, check, check_node, parse, random, tvm_session

f32 = np.float32


def convolution(name, source, shape, attributes="", zero=0):
    """As ORT's quantiser writes one, between the activations' own conversions."""
    scales = random(shape[0], low=0.5, high=1) / f32(40 * np.prod(shape[1:]) ** 0.5)
    text = f"""{name}_w = DequantizeLinear<axis=0>({name}_q, {name}_s, {name}_z)
        {name}_b = DequantizeLinear<axis=0>({name}_c, {name}_t)
        {name}_y = Conv{attributes}({source}, {name}_w, {name}_b)"""
    weights = {
        "q": random(*shape, dtype="int8", low=-64, high=64),  # ORT may saturate beyond
        "s": scales,
        "z": np.full(shape[0], zero, "int8"),
        "c": random(shape[0], dtype="int32", low=-999, high=999),
        "t": scales * f32(0.03),
    }
    return text + through_codes(name), {f"{name}_{key}": value for key, value in weights.items()}


def through_codes(name, scale="scale"):
    return f""" {name}_k = QuantizeLinear({name}_y, {scale}, zero)
        {name} = DequantizeLinear({name}_k, {scale}, zero) """


def residual_block(zero):
    layers = [
        convolution("stem", "image", (16, 3, 3, 3), "<pads=[1, 1, 1, 1]>"),
        convolution("each", "pool", (16, 1, 3, 3), "<pads=[1, 1, 1, 1], group=16>", zero=3),
        convolution("mix", "each", (16, 16, 3, 3), "<pads=[1, 1, 1, 1]>"),
    ]
    return parse(
        f"""g (float[n, 3, 16, 16] image_y) => (sum) {{ {through_codes("image")} {layers[0][0]}
            pool_y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(stem) {through_codes("pool")}
            {layers[1][0]} {layers[2][0]}
            sum_y = Add(mix, pool) {through_codes("sum", "wider")} }}""",
        scale=f32(0.03),
        wider=f32(0.047),
        zero=zero,
        **{name: value for _, weights in layers for name, value in weights.items()},
    )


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
    assert not any("float32" in call.workload for call in report.calls)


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
