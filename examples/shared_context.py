"""Compile two models ahead of time into one context file, which holds their common weight once.

uv run examples/shared_context.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import tvm_ep
from tvm_ep.precompile import compile_models

weight = np.random.default_rng(0).standard_normal((512, 512), np.float32)


def save_model(path, activation):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        layer (float[n, 512] x) => (float[n, 512] y) {{
            product = MatMul(x, weight)
            y = {activation}(product)
        }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, path)
    return path


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    models = [save_model(folder / "a.onnx", "Relu"), save_model(folder / "b.onnx", "Tanh")]

    # The same as: tvm-ep compile a.onnx b.onnx -o deploy
    for path in models + compile_models(models, folder / "deploy"):
        print(f"{path.stat().st_size:9} bytes  {path.relative_to(folder)}")

    # The file holds native code, so say that you trust it. Loading then needs no compiler.
    for name in ("a_ctx.onnx", "b_ctx.onnx"):
        session = tvm_ep.InferenceSession(
            folder / "deploy" / name, provider="tvm", provider_options={"trust_context": True}
        )
        (y,) = session.run(None, {"x": np.ones((2, 512), np.float32)})
        print(f"{name}: the largest output is {y.max():.2f}")
        print(session.report())
