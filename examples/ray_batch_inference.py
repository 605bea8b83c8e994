"""Batch inference on Ray Data. The model is compiled once, and every worker maps the same file.

uv sync --inexact --group ray && .venv/bin/python examples/ray_batch_inference.py

It starts a local Ray, or joins the cluster that RAY_ADDRESS names, whose nodes need tvm_ep. Ray
copies the context model once to each node, where all the workers share its pages.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import ray

import tvm_ep
from tvm_ep.precompile import compile_models

ROWS, WIDTH, WORKERS = 8192, 256, 2
TARGETS = ["skylake-avx512", "haswell", "neoverse-n1"]  # each worker takes the best that it can run

weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH


class Predictor:
    """One for each worker. It starts in milliseconds, as it compiles and copies nothing."""

    def __init__(self):
        options = tvm_ep.SessionOptions()
        options.intra_op_num_threads = 1  # Ray gives a worker one core
        options.add_session_config_entry("session.disable_model_compile", "1")
        options.provider_options = {"trust_context": True}
        self.session = tvm_ep.InferenceSession("layer_ctx.onnx", options)
        self.file = os.path.realpath("layer_tvm.bin")
        self.is_mapped = self.file in Path("/proc/self/maps").read_text()

    def __call__(self, batch):
        (y,) = self.session.run(None, {"x": batch["x"]})
        origin = f"process {os.getpid()} {'maps' if self.is_mapped else 'read'} {self.file}"
        return {"id": batch["id"], "mean": y.mean(axis=1), "origin": [origin] * len(y)}


def make_rows(batch):
    return {"id": batch["id"], "x": np.outer(batch["id"] / ROWS, np.ones(WIDTH)).astype("float32")}


def save_model(path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        layer (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
            product = MatMul(x, weight)
            y = Relu(product)
        }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, path)
    return path


with tempfile.TemporaryDirectory() as scratch:
    deploy = Path(scratch, "deploy")
    compile_models([save_model(Path(scratch, "layer.onnx"))], deploy, targets=TARGETS)
    ray.init(runtime_env={"working_dir": str(deploy)}, include_dashboard=False)
    workers = ray.data.ActorPoolStrategy(size=min(WORKERS, int(ray.cluster_resources()["CPU"])))
    rows = ray.data.range(ROWS, override_num_blocks=32).map_batches(make_rows).materialize()
    results = rows.map_batches(Predictor, batch_size=256, compute=workers).take_all()
    ray.shutdown()

print(*sorted({row["origin"] for row in results}), sep="\n")
expected = np.maximum(weight.sum(axis=0), 0).mean() / ROWS
error = max(abs(row["mean"] - row["id"] * expected) for row in results)
print(f"{len(results)} rows, with a largest error of {error:.1e}")
