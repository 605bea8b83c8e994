"""Train a perceptron. One run is a whole step, and the weights are updated where they lie.

uv run examples/training.py
"""

import numpy as np
import onnx.parser
from onnxruntime import OrtValue

import tvm_ep

STEP = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    step (float[n, 784] x, float[n, 10] labels, float rate,
          float[784, 1024] w1, float[1024] b1, float[1024, 10] w2, float[10] b2)
      => (float loss,
          float[784, 1024] new_w1, float[1024] new_b1, float[1024, 10] new_w2, float[10] new_b2)
      <float zero = {0}, int64[1] rows = {0}>
    {
        # Forward, to the cross-entropy, summed over the batch
        sums = Gemm(x, w1, b1)
        hidden = Relu(sums)
        logits = Gemm(hidden, w2, b2)
        log_chances = LogSoftmax(logits)
        terms = Mul(log_chances, labels)
        likelihood = ReduceSum<keepdims = 0>(terms)
        loss = Neg(likelihood)

        # Backward
        chances = Exp(log_chances)
        d_logits = Sub(chances, labels)
        d_w2 = Gemm<transA = 1>(hidden, d_logits)
        d_b2 = ReduceSum<keepdims = 0>(d_logits, rows)
        d_hidden = Gemm<transB = 1>(d_logits, w2)
        is_active = Greater(hidden, zero)
        d_sums = Where(is_active, d_hidden, zero)
        d_w1 = Gemm<transA = 1>(x, d_sums)
        d_b1 = ReduceSum<keepdims = 0>(d_sums, rows)

        # The update
        step_w1 = Mul(d_w1, rate)  new_w1 = Sub(w1, step_w1)
        step_b1 = Mul(d_b1, rate)  new_b1 = Sub(b1, step_b1)
        step_w2 = Mul(d_w2, rate)  new_w2 = Sub(w2, step_w2)
        step_b2 = Mul(d_b2, rate)  new_b2 = Sub(b2, step_b2)
    }
""")
BATCH, STEPS, RATE = 32, 30, 2e-4


def initial_weights() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"w1": (784, 1024), "b1": (1024,), "w2": (1024, 10), "b2": (10,)}
    return {name: rng.standard_normal(shape, np.float32) / 32 for name, shape in shapes.items()}


def batch(number: int) -> dict[str, np.ndarray]:
    """Noisy copies of ten patterns, and which of them each one is."""
    patterns = np.random.default_rng(1).standard_normal((10, 784), np.float32)
    rng = np.random.default_rng([2, number])
    labels = np.eye(10, dtype=np.float32)[rng.integers(0, 10, BATCH)]
    noise = rng.standard_normal((BATCH, 784), np.float32)
    return {"x": labels @ patterns / 2 + noise, "labels": labels}


session = tvm_ep.InferenceSession(STEP.SerializeToString(), provider="tvm")
binding = session.io_binding()
binding.bind_output("loss")
binding.bind_cpu_input("rate", np.array(RATE, np.float32))
weights = initial_weights()
for name, array in weights.items():  # each array is both an input and an output
    value = OrtValue.ortvalue_from_numpy(array)
    binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(f"new_{name}", value)

losses = []
for number in range(STEPS):
    for name, array in batch(number).items():
        binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    losses.append(binding.get_outputs()[0].numpy().item() / BATCH)
    if number % 5 == 4:
        print(f"step {number + 1}: loss {losses[-1]:.3f}")
print(session.report())
