"""Where there is no plugin, as on macOS, the same program runs on ORT's CPU provider."""

import onnx
import pytest

from tests.provider.exporting import export
from tests.provider.models import dense, mixed, run_python

PRELUDE = """
import logging, platform, sys, warnings
import numpy, onnxruntime
platform.machine = lambda: "arm64"
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
import tvm_ep

warnings.simplefilter("error")
logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
path, feeds = sys.argv[1], {"x": numpy.ones((2, 8), "float32")}
expected = onnxruntime.InferenceSession(path).run(None, feeds)[0]

def check(session):
    assert (session.run(None, feeds, onnxruntime.RunOptions())[0] == expected).all()
    assert session.get_providers() == ["CPUExecutionProvider"]
    return session
"""

WAYS = {
    "our session": """
report = check(tvm_ep.InferenceSession(path, provider_options={"executor": "vm"})).report()
assert len(report.fallbacks) == 4 and "arm64" in report.nodes[0].reason and "arm64" in str(report)
assert check(tvm_ep.InferenceSession(open(path, "rb").read())).report() == report
""",
    "register": """
tvm_ep.register()
check(onnxruntime.InferenceSession(path, providers=[("tvm", {}), "CPUExecutionProvider"]))
check(onnxruntime.InferenceSession(path, providers=["TvmExecutionProvider"])).set_providers(["tvm"])
""",
    "the patch": """
with tvm_ep.patch_onnxruntime():
    assert check(onnxruntime.InferenceSession(path)).report().partitions == 0
""",
}


@pytest.mark.parametrize("way", WAYS)
def test_the_model_runs_on_ort_with_one_warning(tmp_path, way):
    onnx.save(mixed(), path := tmp_path / "m.onnx")
    (warning,) = run_python(PRELUDE + WAYS[way], path).splitlines()
    assert warning.startswith("WARNING models run on ORT's CPU provider") and "arm64" in warning


def test_whatever_needs_tvm_raises_and_says_why(tmp_path):
    script = """
from tvm_ep.cli import main

options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
tvm_ep.register()
for attempt in (
    lambda: tvm_ep.InferenceSession(path, options),
    lambda: tvm_ep.InferenceSession(sys.argv[2], provider_options={"trust_context": True}),
    lambda: onnxruntime.InferenceSession(sys.argv[2], providers=["tvm"]),
    tvm_ep.get_library_path,
):
    try:
        attempt()
    except tvm_ep.TvmEpError as error:
        print(error)
sys.stderr = sys.stdout
try:
    main(["compile", path, "-o", sys.argv[3]])
except SystemExit as stop:
    assert stop.code == 1
"""
    paths = tmp_path / "m.onnx", export(dense(), tmp_path / "m.onnx"), tmp_path / "out"
    lines = run_python(PRELUDE + script, *paths).splitlines()
    assert len(lines) == 5 and all("arm64" in line for line in lines), lines
