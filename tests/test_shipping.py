"""The examples that run a context model elsewhere: in a C program, and on Ray's workers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tvm_ep
from tests.provider.models import dense, matrix
from tests.support import assert_close, cpu_session
from tvm_ep.precompile import compile_models

pytestmark = pytest.mark.shipping

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """A folder with only ORT's library, the plugin, the C example and a model for several CPUs."""
    if not (include := os.environ.get("ORT_INCLUDE_DIR")):
        pytest.skip("set ORT_INCLUDE_DIR to the folder that has onnxruntime_c_api.h")
    folder = tmp_path_factory.mktemp("machine")
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(library)
    shutil.copy(tvm_ep.get_library_path(), folder)
    flags = ["-Wall", "-Werror", "-I", include, "-Wl,-rpath,$ORIGIN", "-o", "run_context"]
    command = ["cc", EXAMPLES / "run_context.c", *flags, "libonnxruntime.so.1"]
    subprocess.run(command, cwd=folder, check=True)
    onnx.save(dense(matrix(width=64)), folder / "m.onnx")
    compile_models([folder / "m.onnx"], folder, targets=["x86-64", "haswell", "host"])
    return folder


@pytest.mark.parametrize("emulated", [None, "Haswell", "Nehalem"])
def test_the_c_program_runs_the_best_code_for_its_cpu(machine, emulated):
    if emulated and not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    emulator = [shutil.which("qemu-x86_64"), "-cpu", emulated] if emulated else []
    command = [*emulator, "./run_context", machine / "libtvm_ep.so", "m_ctx.onnx", "300", "64"]
    bare = {"ORT_DISABLE_TELEMETRY": "1"}
    output = subprocess.check_output(command, cwd=machine, env=bare, text=True)
    (expected,) = cpu_session(machine / "m.onnx").run(None, {"x": np.ones((300, 64), np.float32)})
    assert_close(np.array(output.split(), np.float32).reshape(300, 64), expected)


def test_every_ray_worker_maps_the_same_file(tmp_path):
    pytest.importorskip("ray")
    # Ray asks the clouds' metadata addresses where it is, even with its usage statistics off,
    # unless this file tells it. With clusters off, it does not look for an outside address either.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    local_only = {
        "HOME": str(tmp_path),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    command = [sys.executable, EXAMPLES / "ray_batch_inference.py"]
    output = subprocess.check_output(command, env=os.environ | local_only, text=True, timeout=600)
    origins = re.findall(r"^process \d+ (\w+ .*)$", output, re.MULTILINE)
    assert len(set(origins)) == 1 and re.fullmatch(r"maps .*layer_tvm\.bin", origins[0])
    assert float(re.search(r"8192 rows, with a largest error of (\S+)", output)[1]) < 1e-6
