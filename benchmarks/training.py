"""A step of the perceptron in examples/training.py, with its weights bound in place."""

import contextlib
import functools
import io
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from benchmarks import arguments
from tvm_ep.measure import sessions, timing

_EXAMPLE = Path(__file__).parents[1] / "examples" / "training.py"


def main(threads: arguments.Threads = 1, option: arguments.ProviderOptions = None) -> None:
    """Time a training step against ORT, which is bound in the same way."""
    with contextlib.redirect_stdout(io.StringIO()):
        example = runpy.run_path(str(_EXAMPLE))
    model = example["STEP"].SerializeToString()
    contenders = {
        "ort": sessions.on_cpu(model, threads),
        "tvm": sessions.on_tvm(model, threads, arguments.provider_options(option)),
    }
    result = timing.compare({name: _step(each, example) for name, each in contenders.items()})
    ours = result.timings["tvm"]
    print(f"{ours.median_ms:.2f} ms a step, {ours.speedup:.2f} times ORT")


def _step(session: InferenceSession, example: dict[str, Any]) -> Callable[[], None]:
    binding = session.io_binding()
    binding.bind_output("loss")
    for name, array in (example["batch"](0) | {"rate": np.array(1e-7, np.float32)}).items():
        binding.bind_cpu_input(name, array)
    weights = {
        name: OrtValue.ortvalue_from_numpy(x) for name, x in example["initial_weights"]().items()
    }
    for name, value in weights.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"new_{name}", value)
    binding.weights = weights  # which must outlive it
    return functools.partial(session.run_with_iobinding, binding)
