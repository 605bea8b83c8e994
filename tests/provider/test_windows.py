"""Windows' paths, access lists and files in use."""

import ctypes
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph

import tvm_ep
from tests.provider.exporting import TRUSTED, export, files, load, overwrite, used_stored_code
from tests.provider.models import dense, matrix, rows, run_python
from tests.support import check, tvm_session
from tvm_ep.precompile import compile_models

pytestmark = pytest.mark.windows

FOREIGN = "mes modèles 模型"


def test_paths_may_have_spaces_and_other_scripts(tmp_path, executor, monkeypatch):
    (folder := tmp_path / FOREIGN).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    model, source = dense(matrix(width=1024)), folder / "réseau 网.onnx"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.onnx").rename(source)
    (tmp_path / "m.data").rename(folder / "m.data")
    options = {"cache_dir": folder, "executor": executor}
    assert check(source, rows(2, 1024), **options).report().compiles == 1
    assert tvm_session(source, **options).report().compiles == 0
    path, _ = compile_models([source], folder, options)
    for spelling in (str(path), path.as_posix()):
        assert used_stored_code(load(spelling, source, rows(2, 1024), **TRUSTED))


def test_a_table_in_external_data_is_mapped(tmp_path):
    text = "g (int64[n] ids) => (float[n, 1024] y) { r = Gather(table, ids) y = Relu(r) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix(width=1024), "table"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert check(tmp_path / "m.onnx", {"ids": np.array([3, 1023])}).report().weight_bytes == 0


def test_the_plugin_loads_from_a_folder_in_another_script(tmp_path):
    libraries = Path(tvm_ep.get_library_path()).parent
    for package in (libraries, Path(tvm_ep.__file__).parent):
        shutil.copytree(package, tmp_path / FOREIGN / package.name)
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import tvm_ep
        tvm_ep.register()
        print(tvm_ep.__file__.startswith(sys.argv[1]))
    """
    assert run_python(script, tmp_path / FOREIGN) == "True"


@pytest.mark.parametrize(
    "place",
    ["..\\m_tvm.bin", "a\\..\\..\\m_tvm.bin", ".. \\m_tvm.bin", "\\m_tvm.bin", "C:m_tvm.bin"],
)
def test_a_path_that_leaves_the_models_folder_is_refused(tmp_path, place):
    model = onnx.load(path := export(dense(), tmp_path / "m.onnx"))
    for attribute in model.graph.node[0].attribute:
        if attribute.name == "ep_cache_context":
            attribute.s = place.encode()
    onnx.save(model, path)
    with pytest.raises(InvalidGraph, match="leaves the model's folder"):
        tvm_ep.InferenceSession(path, provider_options=TRUSTED)


def test_a_side_file_in_use_cannot_be_overwritten_but_can_be_compiled_again(tmp_path):
    onnx.save(dense(), source := tmp_path / "m.onnx")
    path, side_file = compile_models([source], tmp_path)
    session, feeds = load(path, dense(), **TRUSTED), rows()
    before = session.run(None, feeds)[0]
    with pytest.raises(PermissionError):
        overwrite(side_file, b"")
    onnx.save(dense(matrix(1)), source)
    assert compile_models([source], tmp_path) == [path, side_file]
    load(path, dense(matrix(1)), **TRUSTED)
    np.testing.assert_array_equal(session.run(None, feeds)[0], before)
    del session
    gc.collect()
    compile_models([source], tmp_path)
    assert files(tmp_path) == ["m.onnx", "m_ctx.onnx", "m_tvm.bin"]


def let_everyone_write(path):
    advapi32, descriptor, access_list = ctypes.windll.advapi32, ctypes.c_void_p(), 4
    advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        "D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None
    )
    assert advapi32.SetFileSecurityW(os.fspath(path), access_list, descriptor)


def test_a_cache_entry_that_others_could_have_written_is_not_read(empty_cache_dir, caplog):
    assert [tvm_session(dense()).report().compiles for _ in range(2)] == [1, 0]
    for entry in empty_cache_dir.rglob("*.tvmep"):
        let_everyone_write(entry)
    assert tvm_session(dense()).report().compiles == 1
    let_everyone_write(empty_cache_dir / "entries")
    assert tvm_session(dense()).report().compiles == 1
    assert "cannot use the cache folder" in caplog.text
