"""The runtimes that we are timed against. Each opens a model and returns what runs it."""

import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.zoo.inputs import Feeds
from tvm_ep.measure import sessions

Runner = Callable[[Feeds], list[np.ndarray]]

# ORT flushes denormals in the thread that creates a process's first session, and leaves it so.
# In a thread of its own, the other contenders do not gain from that.
_flushing_thread = ThreadPoolExecutor(1)


def ort(path: Path, threads: int, flush_denormals: bool = False) -> Runner:
    """With `flush_denormals`, call it before the process creates any other session."""
    if not flush_denormals:
        session = sessions.on_cpu(path, threads)
        return lambda feeds: session.run(None, feeds)
    config = {"session.set_denormal_as_zero": "1"}
    flushing = _flushing_thread.submit(sessions.on_cpu, path, threads, config).result()
    if _flushing_thread.submit(lambda: np.float32(1e-30) * np.float32(1e-10)).result() != 0:
        raise RuntimeError("ORT does not flush denormals: this was not the first session")
    return lambda feeds: _flushing_thread.submit(flushing.run, None, feeds).result()


def openvino(path: Path, threads: int, *, float32: bool) -> Runner:
    """The model's free dimensions are left free, as ours are.

    Unless held to float32, it computes in bfloat16 on a CPU that has it.
    """
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("uninstall openvino-telemetry: importing openvino would send usage data")
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    if float32:
        config["INFERENCE_PRECISION_HINT"] = "f32"
    core = importlib.import_module("openvino").Core()
    request = core.compile_model(core.read_model(path), "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds).to_tuple())
