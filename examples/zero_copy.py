"""With IOBinding, the kernels read and write your own arrays, and nothing is copied.

uv run examples/zero_copy.py
"""

import numpy as np
import onnx.parser

import tvm_ep

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    swish (float[n] x) => (float[n] y) {
        gate = Sigmoid(x)
        y = Mul(x, gate)
    }
""")
session = tvm_ep.InferenceSession(model.SerializeToString(), provider="tvm")

x = np.empty(1_000_000, np.float32)
y = np.empty_like(x)
binding = session.io_binding()
binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)

for value in (-1, 0, 2):  # bind once, then refill the same array
    x[:] = value
    session.run_with_iobinding(binding)
    print(f"swish({value}) = {y[-1]:.4f}")
print(session.report())
