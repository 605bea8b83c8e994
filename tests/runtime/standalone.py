"""Running stored code through the C loader alone: under a sanitizer, or for another CPU.

command = ["qemu-aarch64", "-cpu", "max", build_host(folder, "aarch64-linux-gnu-gcc", "-static")]
check_stored(model, feeds, target="neoverse-n1", command=command, folder=folder)
"""

import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tvm_ep
from tests.provider.models import session_options
from tests.support import assert_close, assert_on_tvm, cpu_session
from tvm_ep.runtime.loading import wire

NATIVE = Path(__file__).parents[2] / "tvm_ep" / "runtime" / "native"


def build_host(folder, compiler="cc", *flags):
    ours = [*NATIVE.glob("loader/*.c"), *NATIVE.glob("host/*.c")]
    sources = [
        Path(__file__).parent / "native" / "standalone.c",
        *(s for s in ours if "windows" not in s.name),
    ]
    host = Path(folder, "host")
    subprocess.run([compiler, *flags, "-I", NATIVE, *sources, "-lm", "-o", host], check=True)
    return host


def store(model, folder, **provider_options):
    """The archive of a model that is one partition, and that partition's EPContext node."""
    path = Path(tempfile.mkdtemp(dir=folder), "m_ctx.onnx")
    config = {
        "ep.context_enable": 1,
        "ep.context_file_path": path,
        "session.disable_cpu_ep_fallback": 1,
    }
    source, options = model.SerializeToString(), session_options(config)
    assert_on_tvm(tvm_ep.InferenceSession(source, options, provider_options=provider_options))
    (node,) = onnx.load(path).graph.node
    return path.with_name("m_tvm.bin").read_bytes(), node


def manifest_name(node):
    return onnx.helper.get_node_attr_value(node, "notes").decode().split()[1]


def check_stored(
    model, *runs, command, folder, like=None, exact=False, tolerance=None, **provider_options
):
    """As `tests.support.check`, with the host that `command` starts in place of a session.

    ORT runs the model `like`, if that is given.
    """
    archive, node = store(model, folder, **provider_options)
    inputs = [
        [
            (np.array(feeds[name].shape, np.int64).tobytes(), feeds[name].tobytes())
            for name in node.input
        ]
        for feeds in runs
    ]
    request = wire.encode([(archive, manifest_name(node), inputs)])
    done = subprocess.run(command, input=request, capture_output=True)
    answer = io.BytesIO(done.stdout)
    assert (answer.readline(), done.returncode) == (b"ok\n", 0), done.stderr

    def read(dtype, count):
        return np.frombuffer(answer.read(count * np.dtype(dtype).itemsize), dtype)

    reference = cpu_session(like or model)
    for feeds in runs:
        for name, want in zip(node.output, reference.run(node.output[:], feeds), strict=True):
            shape = read(np.int64, read(np.int64, 1)[0])
            got = read(want.dtype, shape.prod()).reshape(shape)
            assert_close(got, want, exact=exact, tolerance=tolerance, name=name)
