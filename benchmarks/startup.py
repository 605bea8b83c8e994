"""What a process pays before its first answer, and for each further session."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tvm_ep
from benchmarks import tabular, zoo
from tvm_ep.precompile import compile_models

Repeats = Annotated[int, typer.Option(help="Processes for each side. The best of each counts.")]

# Imports nothing that the side under test would not, so it is a script and not a function.
_PROCESS = """
import json, sys, time
start = time.perf_counter()
import numpy, onnxruntime
side, model, feeds, library = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 2, 3
if side == "tvm":
    import tvm_ep
    trust = {"trust_context": True} if model.endswith("_ctx.onnx") else {}
    create = lambda: tvm_ep.InferenceSession(model, options, provider_options=trust)
elif side == "plugin":  # as a program in another language would load it
    onnxruntime.register_execution_provider_library("tvm_ep", library)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "tvm"]
    options.add_provider_for_devices(devices, {"trust_context": "true"})
    create = lambda: onnxruntime.InferenceSession(model, options)
else:
    create = lambda: onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

def megabytes(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6

feeds = dict(numpy.load(feeds))
imported = time.perf_counter()
sessions = [create()]
loaded = time.perf_counter()
sessions[0].run(None, feeds)
figures = {
    "import s": imported - start,
    "load s": loaded - imported,
    "to first answer s": time.perf_counter() - start,
    "peak MB": megabytes("VmHWM"),
    "resident MB": megabytes("VmRSS"),
}
for _ in range(4):
    sessions.append(create())
    sessions[-1].run(None, feeds)
figures["each further session MB"] = (megabytes("VmRSS") - figures["resident MB"]) / 4
figures["imported the compiler"] = "tvm" in sys.modules
print(json.dumps(figures))
"""


def warm_start(model: str = "minilm", repeats: Repeats = 5) -> None:
    """From import to first answer against ORT: with a warm cache, and from a context model."""
    with tempfile.TemporaryDirectory() as folder:
        feeds = _save_feeds(model, Path(folder))
        _measure("tvm", _path(model), feeds, {})  # fills the cache
        context = compile_models([_path(model)], folder)[0]
        ways = {
            "cache": ("tvm", _path(model)),
            "context": ("tvm", context),
            "plugin": ("plugin", context),
        }
        _compare(model, ways, feeds, {}, repeats)


def context_group(repeats: Repeats = 3) -> None:
    """GPT-2's two graphs as a group: sizes, and loading with no cache and no toolchain."""
    names = ["gpt2_prefill", "gpt2_decode"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch), time.perf_counter()
        files = compile_models([zoo.path(name) for name in names], folder / "made")
        size, original = sum(file.stat().st_size for file in files), zoo.path(names[0]).stat()
        print(
            f"{len(files)} files in {time.perf_counter() - start:.0f} s: {size / 1e6:.0f} MB, "
            f"{size / original.st_size:.2f} times one model"
        )
        moved = (folder / "made").rename(folder / "moved")
        bare = {"PATH": "", "TVM_EP_CACHE_DIR": str(folder / "empty")}
        for name in names:
            ways = {"context": ("tvm", moved / f"{name}_ctx.onnx")}
            _compare(name, ways, _save_feeds(name, folder), bare, repeats)


def _path(name: str) -> Path:
    return tabular.path(name) if name in tabular.MODELS else zoo.path(name)


def _save_feeds(name: str, folder: Path) -> Path:
    feeds = {"X": tabular.rows(name, 1)} if name in tabular.MODELS else zoo.feeds(name)
    np.savez(path := folder / f"{name}.npz", **feeds)
    return path


def _compare(
    name: str,
    ways: dict[str, tuple[str, Path]],
    feeds: Path,
    environment: dict[str, str],
    repeats: int,
) -> None:
    """Each of our ways is a side of the script, and the model that it loads."""
    every = {"ORT": ("ort", _path(name)), **ways}
    rounds = [
        {way: _measure(side, model, feeds, environment) for way, (side, model) in every.items()}
        for _ in range(repeats)
    ]
    print(f"{name:26}{'ORT':>9}" + "".join(f"{way:>10}{'ratio':>7}" for way in ways))
    for figure in rounds[0]["ORT"]:
        ort, *ours = (min(each[way][figure] for each in rounds) for way in every)
        cells = (f"{each:10.3f}" + (f"{each / ort:7.2f}" if ort else " " * 7) for each in ours)
        print(f"{figure:26}{ort:9.3f}" + "".join(cells))


def _measure(side: str, model: Path, feeds: Path, environment: dict[str, str]) -> dict[str, float]:
    command = [sys.executable, "-P", "-c", _PROCESS, side, str(model), str(feeds)]
    command.append(tvm_ep.get_library_path())
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | environment
    return json.loads(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )
