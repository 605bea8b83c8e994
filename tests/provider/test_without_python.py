"""The plugin alone: a copy of the library, which knows nothing of this process's Python."""

import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from elftools.elf.elffile import ELFFile
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidGraph

import tvm_ep
from tests.provider.exporting import DAMAGE, export, export_group, kept_context, overwrite
from tests.provider.models import (
    OTHER_CPU,
    broadcast,
    dense,
    lookup,
    matrix,
    mixed,
    rows,
    run_python,
    session_options,
)
from tests.support import assert_close, cpu_session, parse, random
from tvm_ep.precompile import compile_models

COMMAND = "`tvm-ep compile "


@pytest.fixture(scope="module")
def open_alone(tmp_path_factory):
    """Opens a session as a program in another language would."""
    library = shutil.copy(tvm_ep.get_library_path(), tmp_path_factory.mktemp("alone") / "plugin.so")
    tvm_ep.register()
    onnxruntime.register_execution_provider_library("alone", str(library))
    device = [each for each in onnxruntime.get_ep_devices() if each.ep_name == "tvm"][-1]

    def open_session(model, options=None, trust="true", **provider_options):
        options = options or session_options(intra_op_num_threads=2)
        options.add_provider_for_devices([device], {"trust_context": trust, **provider_options})
        return onnxruntime.InferenceSession(model, options, enable_fallback=False)

    yield open_session
    gc.collect()
    onnxruntime.unregister_execution_provider_library("alone")


def assert_agrees(session, model, *runs):
    for feeds in runs:
        results = zip(session.run(None, feeds), cpu_session(model).run(None, feeds), strict=True)
        for got, want in results:
            assert_close(got, want)


@pytest.mark.linux
def test_the_library_needs_only_libc_and_libm():
    with open(tvm_ep.get_library_path(), "rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        needed = {tag.needed.partition(".")[0] for tag in tags}
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libpthread"}


@pytest.mark.parametrize("zero_copy", ["True", "0"])
@pytest.mark.parametrize("embed", [0, 1])
def test_a_trusted_context_runs_on_any_shape_from_many_threads(
    open_alone, tmp_path, embed, zero_copy
):
    path = export(mixed(), tmp_path / "m.onnx", {"ep.context_embed_mode": embed})
    session = open_alone(path, set_output_zero_copy=zero_copy)
    with ThreadPoolExecutor(4) as pool:
        runs = [rows(count) for count in (1, 0, 30000, 3) * 4]
        list(pool.map(lambda feeds: assert_agrees(session, mixed(), feeds), runs))


@pytest.mark.linux
def test_the_models_of_a_group_map_their_file_once(open_alone, tmp_path):
    models = [dense(matrix(width=64)), dense(matrix(1, width=64))]
    sessions = [open_alone(path) for path in list(export_group(models, tmp_path)) * 2]
    for session, model in zip(sessions, models * 2, strict=True):
        assert_agrees(session, model, rows(5, 64))
    side_file = str(tmp_path / "m1_tvm.bin")
    assert Path("/proc/self/maps").read_text().count(side_file) == 1
    del sessions, session
    assert side_file not in Path("/proc/self/maps").read_text()


@pytest.mark.linux
def test_a_large_table_is_checked_and_then_takes_no_memory(open_alone, tmp_path):
    table = np.arange(1 << 24, dtype=np.float32).reshape(-1, 8)
    model = parse("g (int64[n] ids) => (float[n, 8] y) { y = Gather(table, ids) }", table=table)
    session = open_alone(export(model, tmp_path / "m.onnx"))
    (mapped,) = (m for m in psutil.Process().memory_maps() if m.path == f"{tmp_path}/m_tvm.bin")
    assert mapped.rss < table.nbytes / 3
    ids = np.array([0, 1 << 20, len(table) - 1])
    np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], table[ids])


def test_state_that_is_bound_as_input_and_output_is_updated_in_place(open_alone, tmp_path):
    model = parse("g (float[n] state, float[n] step) => (float[n] new) { new = Add(state, step) }")
    session, state, step = open_alone(export(model, tmp_path / "m.onnx")), random(999), random(999)
    expected, binding = state + step + step, session.io_binding()
    binding.bind_cpu_input("step", step)
    for bind, name in ((binding.bind_input, "state"), (binding.bind_output, "new")):
        bind(name, "cpu", 0, state.dtype, state.shape, state.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert_close(state, expected)


def test_a_size_of_one_and_an_empty_past_need_no_compile(open_alone, tmp_path):
    model = parse(
        """g (float[b, s, 8] x, float[b, p, 8] past) => (float[] y, float[] z) {
            rows = Shape<start=1, end=2>(past)
            shape = Concat<axis=0>(keep, rows, width)
            same = Reshape(past, shape)
            all = Concat<axis=1>(same, x)
            y = MatMul(all, w)
            squeezed = Squeeze(y)
            z = Sigmoid(squeezed)
        }""",
        keep=np.array([0]),
        width=np.array([8]),
        w=matrix(),
    )
    session = open_alone(export(model, tmp_path / "m.onnx"))
    sizes = [(b, s, p) for b in (1, 3) for s in (1, 4) for p in (0, 1, 5)]
    runs = [{"x": random(b, s, 8), "past": random(b, p, 8)} for b, s, p in sizes]
    assert_agrees(session, model, *runs)


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_context_names_the_command_that_upgrades_it(open_alone, tmp_path, version):
    path, original = kept_context(tmp_path, version)
    with pytest.raises(InvalidGraph, match=f"format {version}.*{COMMAND}MODEL_ctx.onnx"):
        open_alone(path)
    compile_models([path], path.parent)
    assert_agrees(open_alone(path), original, rows(7))


def test_an_ordinary_model_is_left_to_ort_with_a_warning(open_alone, capfd):
    options = session_options({"session.record_ep_graph_assignment_info": 1})
    session = open_alone(dense().SerializeToString(), options)
    assert_agrees(session, dense(), rows())
    providers = {each.ep_name for each in session.get_provider_graph_assignment_info()}
    logged = capfd.readouterr().err.replace("\0", "")  # on Windows, ORT's log is UTF-16
    assert providers == {"CPUExecutionProvider"} and logged.count(COMMAND) == 1


@pytest.mark.parametrize(
    ("made_with", "trust", "cause"),
    [
        ({}, "false", "trust_context=true"),
        ({"target": OTHER_CPU}, "true", "which this CPU lacks"),
        ({"executor": "vm"}, "true", "made for the VM"),
    ],
)
def test_code_that_cannot_run_is_refused_with_the_command(
    open_alone, tmp_path, made_with, trust, cause
):
    with pytest.raises(InvalidGraph, match=f"{cause}.*{COMMAND}"):
        open_alone(export(dense(), tmp_path / "m.onnx", **made_with), trust=trust)


def test_a_broken_guard_and_a_bad_index_leave_the_session_usable(open_alone, tmp_path):
    session = open_alone(export(broadcast(), tmp_path / "b.onnx"))
    with pytest.raises(InvalidArgument, match=rf"x: \[4, 8\], z: \[1, 8\].*{COMMAND}"):
        session.run(None, {"x": random(4, 8), "z": random(1, 8)})
    assert_agrees(session, broadcast(), {"x": random(1, 8), "z": random(1, 8)})
    session = open_alone(export(lookup(), tmp_path / "l.onnx"))
    with pytest.raises(InvalidArgument, match=r"embed.*99"):
        session.run(None, {"ids": np.array([99])})
    assert_agrees(session, lookup(), {"ids": np.array([7])})


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_side_file_is_refused(open_alone, tmp_path, cause):
    path, side_file = export(dense(), tmp_path / "m.onnx"), tmp_path / "m_tvm.bin"
    overwrite(side_file, DAMAGE[cause](side_file.read_bytes()))
    with pytest.raises(InvalidGraph, match=rf"m_tvm\.bin.*{cause}"):
        open_alone(path)


@pytest.mark.parametrize(
    ("place", "cause"),
    [("../m_tvm.bin", "leaves"), ("/m_tvm.bin", "leaves"), ("no.bin", "missing"), (".", "")],
)
def test_a_side_file_that_is_elsewhere_is_refused(open_alone, tmp_path, place, cause):
    model = onnx.load(path := export(dense(), tmp_path / "m.onnx"))
    for attribute in model.graph.node[0].attribute:
        if attribute.name == "ep_cache_context":
            attribute.s = place.encode()
    onnx.save(model, path)
    with pytest.raises(InvalidGraph, match=f"cannot use the context file.*{cause}"):
        open_alone(path)


def test_an_edited_type_an_override_and_a_misspelt_flag_are_refused(open_alone, tmp_path):
    model = onnx.load(path := export(dense(), tmp_path / "m.onnx"))
    with pytest.raises(InvalidArgument, match="trust_context cannot be 'yes'"):
        open_alone(path, trust="yes")
    options, value = session_options(), onnxruntime.OrtValue.ortvalue_from_numpy(matrix(7))
    options.add_initializer("w", value)
    with pytest.raises(InvalidArgument, match="cannot override 'w'"):
        open_alone(path, options)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path)
    with pytest.raises(InvalidGraph, match="gives 'x' another type"):
        open_alone(path)


def test_a_slim_install_runs_a_context_with_a_loop_and_says_what_else_needs(tmp_path):
    model = parse("""g (float[n, 8] x) => (float[?, 8] y) <int64 trips = {3}> {
        a = Neg(x)
        y = Loop(trips, , a) <body = b (int64 i, bool c, float[?, 8] s) => (bool d, float[?, 8] t) {
            d = Identity(c)
            t = Concat<axis=0>(s, x)
        }>
    }""")
    script = """
        import sys
        sys.modules["tvm"] = sys.modules["tvm_ffi"] = None  # as if they were not installed
        from tests.provider.exporting import TRUSTED, load, tvm_ep
        load(sys.argv[1], sys.argv[2], on_cpu=["Loop", "Identity", "Concat"], **TRUSTED)
        try:
            tvm_ep.InferenceSession(sys.argv[2])
        except Exception as error:
            print(error)
    """
    paths = export(model, tmp_path / "m.onnx"), tmp_path / "m.onnx"
    output = run_python(script, *paths, env=os.environ | {"TVM_EP_CACHE_LIMIT_MB": "0"})
    assert "apache-tvm, which is not installed" in output and COMMAND in output
