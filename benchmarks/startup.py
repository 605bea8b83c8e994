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

from benchmarks import zoo
from tvm_ep.precompile import compile_models

Repeats = Annotated[int, typer.Option(help="Processes for each side. The best of each counts.")]

# Imports nothing that the side under test would not, so it is a script and not a function.
_PROCESS = """
import json, sys, time
start = time.perf_counter()
import numpy, onnxruntime
side, model, feeds = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
if side == "tvm":
    import tvm_ep
    trust = {"trust_context": True}
    create = lambda: tvm_ep.InferenceSession(model, options, provider_options=trust)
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
    """From import to first answer with a warm cache, against ORT's CPU provider."""
    with tempfile.TemporaryDirectory() as folder:
        feeds = _save_feeds(model, Path(folder))
        _measure("tvm", zoo.path(model), feeds, {})  # fills the cache
        _compare(model, zoo.path(model), feeds, {}, repeats)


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
            _compare(name, moved / f"{name}_ctx.onnx", _save_feeds(name, folder), bare, repeats)


def _save_feeds(name: str, folder: Path) -> Path:
    np.savez(path := folder / f"{name}.npz", **zoo.feeds(name))
    return path


def _compare(name: str, ours: Path, feeds: Path, environment: dict[str, str], repeats: int) -> None:
    sides = {"ort": zoo.path(name), "tvm": ours}
    rounds = [
        {side: _measure(side, model, feeds, environment) for side, model in sides.items()}
        for _ in range(repeats)
    ]
    print(f"{name:26}{'ORT':>9}{'tvm_ep':>9}{'ratio':>7}")
    for figure in rounds[0]["ort"]:
        ort, tvm = (min(each[side][figure] for each in rounds) for side in sides)
        print(f"{figure:26}{ort:9.2f}{tvm:9.2f}" + (f"{tvm / ort:7.2f}" if ort else ""))


def _measure(side: str, model: Path, feeds: Path, environment: dict[str, str]) -> dict[str, float]:
    command = [sys.executable, "-P", "-c", _PROCESS, side, str(model), str(feeds)]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | environment
    return json.loads(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )
