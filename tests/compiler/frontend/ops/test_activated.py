"""What ORT's optimiser writes at its extended level, and the newest opsets."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from tests.compiler.operator_table import newest_opset
from tests.compiler.several_nodes import each
from tests.support import Weight, check, check_node, node_model, parse, random, run_node

ORT = {"domain": "com.microsoft"}
needs_opset_28 = pytest.mark.skipif(newest_opset() < 28, reason="this ORT is older")


def test_a_model_that_ort_has_optimised_runs_wholly_on_tvm(tmp_path):
    of_both = ["Relu", "Sigmoid", "Tanh", "LeakyRelu<alpha=0.3>", "HardSigmoid<alpha=0.3>"]
    of_gemm = ["Elu<alpha=0.5>", "Selu", "Softplus", "Softsign", "ThresholdedRelu"]
    chains = [("Conv<pads=[1, 1]>(x, k{}, b)", f"{name}({{}})") for name in of_both]
    chains += [("Conv(x, k{})", "Clip({}, low, high)")]
    chains += [("Gemm<transB=1>(m, w{}, b)", f"{name}({{}})") for name in of_both + of_gemm]
    lines = [
        f"t{n} = {first.format(n)} y{n} = {second.format(f't{n}')}"
        for n, (first, second) in enumerate(chains)
    ]
    weights = {f"k{n}": random(5, 3, 3) for n in range(6)}
    weights |= {f"w{n}": random(5, 7) for n in range(6, len(chains))}
    outputs = ", ".join(f"y{n}" for n in range(len(chains)))
    text = f"g (float[n, 3, 9] x, float[n, 7] m) => ({outputs}) {{ {' '.join(lines)} }}"
    model = parse(text, b=random(5), low=np.float32(-1), high=np.float32(2), **weights)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    optimised = onnx.load(options.optimized_model_filepath)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in optimised.graph.node}
    check(optimised, {"x": random(2, 3, 9), "m": random(2, 7)})


def test_a_fused_convolution_adds_before_its_activation():
    operands = random(2, 3, 6, 6), Weight(random(4, 3, 3, 3)), None, random(2, 4, 4, 4)
    check_node("FusedConv", *operands, activation="Relu", **ORT)


def test_orts_other_spellings():
    check_node("TransposeMatMul", random(3, 4), random(3, 5), transA=1, alpha=0.5, **ORT)
    check_node("Trilu", random(3, 4), upper=0, **ORT)
    check_node("GatherND", random(3, 4), np.int32([[2], [0]]), **ORT)
    check_node("GridSample", random(1, 2, 4, 4), random(1, 3, 3, 2), **ORT)


@needs_opset_28
@pytest.mark.parametrize(
    ("source", "to"),
    [("float32", "INT32"), ("int16", "FLOAT16"), ("uint8", "INT8"), ("int64", "DOUBLE")],
)
def test_a_bit_cast_keeps_every_bit(source, to):
    x = random(37 * 8, dtype="uint8", high=256).view(source)
    (y,) = run_node("BitCast", x, to=getattr(TensorProto, to), opset=26)
    assert y.dtype == onnx.helper.tensor_dtype_to_np_dtype(getattr(TensorProto, to))
    assert y.tobytes() == x.tobytes()


@needs_opset_28
def test_the_forms_that_opset_28_adds():
    x, amounts = np.int8([-128, -7, 5, 127] * 6), np.int8([-1, 0, 1, 7, 8, 99]).repeat(4)
    shifts = [f'BitShift<direction="{direction}">(x, amounts)' for direction in ("LEFT", "RIGHT")]
    model = each("int8[n] x, int8[n] amounts", shifts, opset=28)
    check(model, {"x": x, "amounts": amounts}, exact=True)
    a, b = np.float32([-7.5, 7.5, 0, -4, 3, -3]), np.float32([2, -2, -1, 2, np.inf, np.inf])
    (y,) = run_node("Mod", a, b, opset=28)
    assert y.tobytes() == np.mod(a, b).tobytes()
    gate, value = random(3, 37), random(3, 37)
    (y,) = run_node("SwiGLU", gate, value, alpha=1.5, opset=28)
    np.testing.assert_allclose(y, gate / (1 + np.exp(-1.5 * gate)) * value, rtol=1e-5)
    check(*node_model("ScaledSiLU", random(3, 37), alpha=0.5, **ORT))
