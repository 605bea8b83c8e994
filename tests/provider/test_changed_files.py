"""A .bin that changes under a live session gives the old answers or an error, and never others."""

import os
import signal
import stat

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.provider.exporting import TRUSTED, export, kept_context, load, overwrite
from tests.provider.models import dense, matrix, rows, run_python, start_python
from tvm_ep.precompile import compile_models

LOADS = {"stored code": TRUSTED, "compiled again": {}}


def with_its_times_kept(path, content):
    before = path.stat()
    overwrite(path, content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "copied over": overwrite,
    "with its times kept": with_its_times_kept,
    "cut short": lambda path, content: overwrite(path, content[:100]),
    "emptied": lambda path, content: overwrite(path, b""),
}


def test_a_side_file_is_read_only_and_can_still_be_compiled_again(tmp_path):
    export(dense(), tmp_path / "m.onnx")
    onnx.save(dense(matrix(1)), tmp_path / "m.onnx")
    assert not (tmp_path / "m_tvm.bin").stat().st_mode & stat.S_IWUSR
    path, side_file = compile_models([tmp_path / "m.onnx"], tmp_path)
    assert side_file.name == "m_tvm.bin" and not side_file.stat().st_mode & stat.S_IWUSR
    load(path, dense(matrix(1)), **TRUSTED)


@pytest.mark.linux
@pytest.mark.parametrize("how", LOADS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_raises_while_the_file_holds_something_else(tmp_path, change, how):
    export(dense(matrix(1)), tmp_path / "new.onnx")
    session, feeds = load(export(dense(), tmp_path / "m.onnx"), dense(), **LOADS[how]), rows()
    before, old = session.run(None, feeds)[0], (side_file := tmp_path / "m_tvm.bin").read_bytes()
    CHANGES[change](side_file, (tmp_path / "new_tvm.bin").read_bytes())
    with pytest.raises(Fail, match=r"m_tvm\.bin was overwritten or cut short"):
        session.run(None, feeds)
    overwrite(side_file, old)
    np.testing.assert_array_equal(session.run(None, feeds)[0], before)


@pytest.mark.linux
@pytest.mark.parametrize("version", [1, 3])
def test_a_file_that_is_touched_or_renamed_over_still_serves(tmp_path, version):
    path, original = kept_context(tmp_path, version)
    session, feeds = load(path, original, on_cpu=["Binarizer"], **TRUSTED), rows()
    before, side_file = session.run(None, feeds)[0], path.with_name("mixed_tvm.bin")
    for change in (
        side_file.touch,
        lambda: side_file.chmod(0o400),
        lambda: path.replace(side_file),
    ):
        change()
        np.testing.assert_array_equal(session.run(None, feeds)[0], before)


@pytest.mark.linux
def test_a_file_that_is_cut_short_during_a_run_does_not_end_the_process(tmp_path):
    script = """
        import os, sys, threading, numpy, tvm_ep
        session = tvm_ep.InferenceSession(sys.argv[1], provider_options={"trust_context": True})
        feeds = {"x": numpy.ones((20000, 256), "float32")}
        first = session.run(None, feeds)[0][-1]
        os.chmod(sys.argv[2], 0o644)
        threading.Timer(0.1, os.truncate, (sys.argv[2], 0)).start()
        try:
            while (session.run(None, feeds)[0][-1] == first).all():
                pass
        except Exception as error:
            print(error)
    """
    path = export(dense(matrix(width=256)), tmp_path / "m.onnx")
    assert "cut short" in run_python(script, path, tmp_path / "m_tvm.bin")


@pytest.mark.linux
def test_a_bus_error_that_is_not_ours_still_ends_the_process(tmp_path):
    script = """
        import mmap, sys, tempfile, tvm_ep
        session = tvm_ep.InferenceSession(sys.argv[1], provider_options={"trust_context": True})
        with tempfile.TemporaryFile() as file:
            file.truncate(4096)
            memory = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            memory[0]
    """
    process = start_python(script, export(dense(), tmp_path / "m.onnx"))
    process.communicate(timeout=300)
    assert process.returncode == -signal.SIGBUS
