"""EPContext models: writing them, loading them, and refusing damaged ones."""

import logging
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph

import tvm_ep
from tests.provider.exporting import (
    DAMAGE,
    TRUSTED,
    context_attributes,
    export,
    export_group,
    files,
    flip,
    kept_context,
    load,
    overwrite,
    used_stored_code,
)
from tests.provider.models import (
    OTHER_CPU,
    UNSUPPORTED,
    both_ways,
    branches,
    broadcast,
    dense,
    matrix,
    mixed,
    rows,
    run_python,
    session_options,
)
from tests.support import assert_close, cpu_session, parse, random
from tvm_ep.compiler.cpu.target import resolve_target
from tvm_ep.precompile import compile_models
from tvm_ep.provider import context_reader, partition
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.host import files as host_files
from tvm_ep.runtime.storage import archive


@pytest.mark.parametrize("embed", [0, 1])
def test_a_trusted_context_runs_its_own_code_on_any_shape(tmp_path, executor, embed):
    path = export(mixed(), tmp_path / "m.onnx", {"ep.context_embed_mode": embed}, executor=executor)
    assert files(tmp_path) == ["m.onnx", "m_ctx.onnx"] + ["m_tvm.bin"] * (not embed)
    assert not onnx.load(path).graph.initializer
    session = load(path, mixed(), rows(3), rows(50), on_cpu=["Binarizer"], **TRUSTED)
    assert used_stored_code(session)
    assert [node.op_type for node in session.report().nodes] == [
        "MatMul",
        "Binarizer",
        "Mul",
        "Add",
    ]


def test_the_exporting_session_runs_too(tmp_path):
    config = {"ep.context_enable": 1, "ep.context_file_path": tmp_path / "named.onnx"}
    load(mixed().SerializeToString(), mixed(), on_cpu=["Binarizer"], config=config)
    assert files(tmp_path) == ["named.onnx", "named_tvm.bin"]


def test_without_trust_no_code_from_the_file_is_loaded(tmp_path, monkeypatch):
    path = export(dense(), tmp_path / "m.onnx", executor="vm")
    asked = []
    load_record = context_reader.records.load
    monkeypatch.setattr(
        context_reader.records, "load", lambda *args: asked.append(args[0]) or load_record(*args)
    )
    monkeypatch.setenv("TVM_EP_CACHE_LIMIT_MB", "0")
    session = load(path, dense())
    assert partition.Program not in asked
    assert session.report().compiles == 1
    assert session._provider.partitions[0].compiled.settings.executor == "vm"


def test_a_moved_group_loads_with_no_compiler_no_linker_and_no_cache(tmp_path):
    (made := tmp_path / "made").mkdir()
    weight = matrix(width=256)
    negated = parse(
        "g (float[n, 256] x) => (float[n, 256] y) { a = MatMul(x, other) y = Neg(a) }", other=weight
    )
    list(export_group([dense(weight), negated], made))
    assert files(made) == ["m1.onnx", "m1_ctx.onnx", "m1_tvm.bin", "m2.onnx", "m2_ctx.onnx"]
    assert (made / "m1_tvm.bin").read_bytes().count(weight[0, :4].tobytes()) == 1

    moved = made.rename(tmp_path / "moved")
    script = """
        import psutil, sys
        from tests.provider.exporting import TRUSTED, load, rows
        stems = [f"{sys.argv[1]}/m{number}" for number in (1, 2)]
        sessions = [load(f"{s}_ctx.onnx", f"{s}.onnx", rows(3, 256), **TRUSTED) for s in stems]
        first, second = (each._provider.partitions[0].variants[0].weights[0] for each in sessions)
        print(first is second, "m1_tvm.bin" in str(psutil.Process().memory_maps()))
        print("tvm" in sys.modules, "tvm_ep.compiler.frontend.analysis" in sys.modules)
    """
    environment = os.environ | {"PATH": "", "TVM_EP_CACHE_DIR": str(tmp_path / "cache")}
    assert run_python(script, moved, env=environment).split() == ["True", "True", "False", "False"]


def test_a_group_whose_last_model_has_nothing_for_tvm_is_still_written(tmp_path):
    declined = parse(f"g (float[n, 8] x) => (float[n, 8] y) {{ y = {UNSUPPORTED}(x) }}")
    first, _ = export_group([dense(), declined], tmp_path)
    load(first, dense(), **TRUSTED)


def test_outputs_keep_their_names_when_ort_fuses_the_node_again(tmp_path):
    text = """g (float[n, 8] x) => (float[n, 8] c, float[n, 8] a, float[n, 8] d, float[n, 8] b) {
        a = Neg(x) b = Relu(x) c = Mul(x, x) d = Add(x, x)
    }"""
    load(export(parse(text), tmp_path / "m.onnx"), parse(text), **TRUSTED)


def test_a_variant_is_compiled_from_the_stored_graph_and_weights(tmp_path):
    runs = [{"x": random(4, 8), "z": random(other, 8)} for other in (4, 1)]
    load(export(broadcast(), tmp_path / "m.onnx"), broadcast(), *runs, **TRUSTED)


def test_an_if_is_stored_whole(tmp_path):
    session = load(export(branches(), tmp_path / "m.onnx"), branches(), *both_ways(), **TRUSTED)
    assert used_stored_code(session)


def test_the_body_of_a_loop_is_compiled_on_load(tmp_path):
    model = parse("""g (float[n, 8] x) => (float[?, 8] y) <int64 trips = {3}> {
        a = Neg(x)
        y = Loop(trips, , a) <body = b (int64 i, bool c, float[?, 8] s) => (bool d, float[?, 8] t) {
            d = Identity(c)
            m = Tanh(s)
            t = Concat<axis=0>(m, x)
        }>
    }""")
    load(export(model, tmp_path / "m.onnx"), model, on_cpu=["Loop"], **TRUSTED)


def test_a_function_that_ort_inlines_late_stays_on_the_cpu(tmp_path):
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { a = Neg(x) y = HardSwish(a) }")
    path = export(model, tmp_path / "m.onnx", exclude_ops="HardSwish")
    load(path, model, on_cpu=["HardSigmoid", "Mul"], **TRUSTED)


def test_the_prefix_goes_into_the_partitions_names(tmp_path):
    path = export(mixed(), tmp_path / "m.onnx", {"ep.context_node_name_prefix": "mine_"})
    names = {attributes["partition_name"].s for attributes in context_attributes(path)}
    assert len(names) == 2 and all(name.startswith(b"mine_") for name in names)
    load(path, mixed(), on_cpu=["Binarizer"], **TRUSTED)


def test_weights_of_nodes_that_fell_back_can_go_to_an_external_file(tmp_path):
    config = {"ep.context_model_external_initializers_file_name": "rest.data"}
    path = export(dense(), tmp_path / "m.onnx", config, exclude_ops="MatMul")
    assert (tmp_path / "rest.data").stat().st_size >= matrix().nbytes
    assert used_stored_code(load(path, dense(), on_cpu=["MatMul"], **TRUSTED))


def test_a_model_given_as_bytes_needs_a_path_for_its_side_file(tmp_path):
    with pytest.raises(Exception, match=r"context_(file_)?path"):  # some ORTs check this first
        tvm_ep.InferenceSession(
            dense().SerializeToString(), session_options({"ep.context_enable": 1})
        )
    path = export(dense(), tmp_path / "m.onnx")
    with pytest.raises(InvalidGraph, match=r"set ep\.context_file_path"):
        tvm_ep.InferenceSession(path.read_bytes())
    load(path.read_bytes(), dense(), config={"ep.context_file_path": path}, **TRUSTED)


def test_orts_model_compiler_works(tmp_path):
    tvm_ep.register()
    options = session_options()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "tvm"]
    options.add_provider_for_devices(devices, {})
    source = dense().SerializeToString()
    embedded = onnxruntime.ModelCompiler(options, source, embed_compiled_data_into_model=True)
    assert used_stored_code(load(embedded.compile_to_bytes(), dense(), **TRUSTED))
    onnxruntime.ModelCompiler(options, source).compile_to_file(str(tmp_path / "m_ctx.onnx"))
    assert used_stored_code(load(tmp_path / "m_ctx.onnx", dense(), **TRUSTED))


def test_a_weight_overridden_at_export_can_be_overridden_at_load(tmp_path):
    def overriding():
        options = session_options()
        options.add_initializer("w", value)
        return options

    value, feeds = onnxruntime.OrtValue.ortvalue_from_numpy(matrix(7)), rows()
    path = export(dense(), tmp_path / "open.onnx", options=overriding())
    load(path, dense(), **TRUSTED)
    result = tvm_ep.InferenceSession(path, overriding()).run(None, feeds)[0]
    assert_close(result, cpu_session(dense(matrix(7))).run(None, feeds)[0])
    trusted = tvm_ep.InferenceSession(path, overriding(), provider_options=TRUSTED)
    np.testing.assert_array_equal(trusted.run(None, feeds)[0], result)
    assert used_stored_code(trusted)
    with pytest.raises(tvm_ep.OptionError, match="cannot override 'w'"):
        tvm_ep.InferenceSession(export(dense(), tmp_path / "closed.onnx"), overriding())


def test_code_that_does_not_suit_is_compiled_again_and_the_log_says_why(tmp_path, caplog):
    other_cpu = export(dense(), tmp_path / "other.onnx", target=OTHER_CPU)
    assert not used_stored_code(load(other_cpu, dense(), **TRUSTED))
    path = export(dense(), tmp_path / "m.onnx")
    assert not used_stored_code(load(path, dense(), executor="vm", **TRUSTED))
    assert not used_stored_code(load(*kept_context(tmp_path, 2), on_cpu=["Binarizer"], **TRUSTED))

    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    causes = ["which this CPU lacks", "made with executor='graph'", "another release"]
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_side_file_is_refused(tmp_path, cause, trust):
    path, side_file = export(dense(), tmp_path / "m.onnx"), tmp_path / "m_tvm.bin"
    overwrite(side_file, DAMAGE[cause](side_file.read_bytes()))
    with pytest.raises(InvalidGraph, match=rf"INVALID_GRAPH.*m_tvm\.bin.*{cause}"):
        tvm_ep.InferenceSession(path, provider_options={"trust_context": trust})


def test_altered_code_is_refused_before_it_is_loaded(tmp_path):
    path, side_file = export(dense(), tmp_path / "m.onnx"), tmp_path / "m_tvm.bin"
    data = side_file.read_bytes()
    overwrite(side_file, flip(data, data.index(b"queue_kernel\0") - 200))
    with pytest.raises(InvalidGraph, match="altered"):
        tvm_ep.InferenceSession(path, provider_options=TRUSTED)


def test_a_missing_side_file_or_another_groups_is_refused(tmp_path):
    path = export(dense(), tmp_path / "m.onnx")
    export(dense(matrix(1)), tmp_path / "fine_tuned.onnx")
    host_files.replace(tmp_path / "fine_tuned_tvm.bin", tmp_path / "m_tvm.bin")
    with pytest.raises(InvalidGraph, match=r"m_tvm\.bin.*another model or group"):
        tvm_ep.InferenceSession(path)
    host_files.remove(tmp_path / "m_tvm.bin")
    with pytest.raises(InvalidGraph, match=r"m_tvm\.bin.*missing"):
        tvm_ep.InferenceSession(path)


@pytest.mark.parametrize("place", ["../m_tvm.bin", "{folder}/m_tvm.bin"])
def test_a_path_that_leaves_the_models_folder_is_refused(tmp_path, place):
    model = onnx.load(export(dense(), tmp_path / "m.onnx"))
    for attribute in model.graph.node[0].attribute:
        if attribute.name == "ep_cache_context":
            attribute.s = place.format(folder=tmp_path).encode()
    (tmp_path / "inner").mkdir()
    onnx.save(model, tmp_path / "inner" / "m_ctx.onnx")
    with pytest.raises(InvalidGraph, match=r"m_tvm\.bin.*leaves the model's folder"):
        tvm_ep.InferenceSession(tmp_path / "inner" / "m_ctx.onnx")


def test_a_model_whose_types_were_edited_is_refused(tmp_path):
    model = onnx.load(path := export(dense(), tmp_path / "m.onnx"))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path)
    with pytest.raises(InvalidGraph, match="gives 'x' another type"):
        tvm_ep.InferenceSession(path)


def test_a_failed_export_leaves_no_file_and_harms_none(tmp_path, monkeypatch):
    path = export(dense(), tmp_path / "m.onnx")
    with pytest.raises(Exception, match="exist"):  # ORT will not overwrite a context model
        export(dense(matrix(1)), tmp_path / "m.onnx")
    load(path, dense(), **TRUSTED)

    def fill_the_disk(self, file, root=None):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    kept = path.rename(tmp_path / "kept.onnx")
    monkeypatch.setattr(archive.ArchiveWriter, "write", fill_the_disk)
    with pytest.raises(Fail, match=r"m_tvm_2\.bin: No space left"):
        export(dense(matrix(1)), tmp_path / "m.onnx")
    assert files(tmp_path) == ["kept.onnx", "m.onnx", "m_tvm.bin"]
    load(kept, dense(), **TRUSTED)


def test_rebuilding_a_side_file_does_not_disturb_a_session_that_maps_it(tmp_path):
    path = export(dense(), tmp_path / "m.onnx")
    session, feeds = load(path, dense(), **TRUSTED), rows()
    before = session.run(None, feeds)[0]
    path.unlink()
    load(export(dense(matrix(1)), tmp_path / "m.onnx"), dense(matrix(1)), **TRUSTED)
    np.testing.assert_array_equal(session.run(None, feeds)[0], before)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
def test_a_context_of_each_format_still_runs(tmp_path, version, trust):
    files = kept_context(tmp_path, version)
    session = load(*files, rows(3), rows(20), on_cpu=["Binarizer"], trust_context=trust)
    assert used_stored_code(session) == (trust and version > 2)  # older code is of another ABI


@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
def test_the_command_upgrades_an_old_context_in_its_place_without_the_original(tmp_path, version):
    path, original = kept_context(tmp_path, version)
    original = original.rename(tmp_path / "elsewhere.onnx")
    run_python("from tvm_ep.cli import main; main()", "compile", path, "-o", path.parent)
    assert files(path.parent) == ["mixed_ctx.onnx", "mixed_tvm.bin"]
    assert used_stored_code(load(path, original, on_cpu=["Binarizer"], **TRUSTED))


def test_a_trusted_context_imports_nothing_that_is_slow_until_a_report_is_asked_for(tmp_path):
    script = """
        import sys, numpy, tvm_ep
        session = tvm_ep.InferenceSession(sys.argv[1], provider_options={"trust_context": True})
        session.run(None, {"x": numpy.ones((3, 8), "float32")})
        print({"onnx", "tvm", "tvm_ffi", "xxhash", "importlib.metadata"} & set(sys.modules))
        report = session.report()
        print(report.partitions, report.weight_bytes > 0, "tvm" in sys.modules)
    """
    output = run_python(script, export(mixed(), tmp_path / "m.onnx"))
    assert output.split() == ["set()", "2", "True", "False"]


@pytest.mark.parametrize("executor", [None, "graph"], ids=["by the shim", "by Python"])
def test_the_best_target_that_this_cpu_can_run_is_taken(tmp_path, executor):
    onnx.save(dense(), source := tmp_path / "m.onnx")
    plain = "x86-64" if cpu.host().architecture == "x86_64" else "generic"
    path, _ = compile_models([source], tmp_path, targets=[plain, OTHER_CPU, "host"])
    session = load(path, dense(), executor=executor, **TRUSTED)
    program = session._provider.partitions[0].compiled.codes[0].program
    assert used_stored_code(session) and set(program.cpu_features) == resolve_target("").features


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("embed", [0, 1])
def test_contexts_can_be_renamed_merged_and_pruned(tmp_path, embed, trust):
    text = """g (float[n, 8] x, float[n, 8] z) => (float[n, 8] spare, float[n, 8] y) {
        spare = Neg(x) a = MatMul(z, w) y = Sub(a, spare)
    }"""
    models, config = [dense(), parse(text, w=matrix(1))], {"ep.context_embed_mode": embed}
    contexts = [
        onnx.load(export(model, tmp_path / f"{name}.onnx", config, weight_dtype=dtype))
        for name, model, dtype in zip("ab", models, ["float32", "float16"], strict=True)
    ]

    def merge(first, second):
        links = [("y", "x"), ("y", "z")]
        merged = onnx.compose.merge_models(first, second, links, prefix1="1/", prefix2="2/")
        merged.graph.value_info.append(merged.graph.output.pop(0))
        return merged

    onnx.save(merge(*contexts), tmp_path / "both.onnx")
    session = tvm_ep.InferenceSession(
        tmp_path / "both.onnx", provider_options={"trust_context": trust}
    )
    feeds = {"1/x": random(5, 8)}
    expected = cpu_session(merge(*models)).run(None, feeds)[0]
    assert_close(session.run(None, feeds)[0], expected, tolerance=2e-3)
    assert used_stored_code(session) == trust
    assert [node.op_type for node in session.report().nodes].count("MatMul") == 2


def test_ort_can_tell_whether_a_context_suits_this_cpu(tmp_path):
    def verdict(info):
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "tvm"]
        return onnxruntime_pybind11_state.get_model_compatibility_for_ep_devices(devices, info).name

    def info_of(name, **options):
        model = onnx.load(export(dense(), tmp_path / f"{name}.onnx", **options))
        return {each.key: each.value for each in model.metadata_props}["ep_compatibility_info.tvm"]

    ours = info_of("ours")
    assert verdict(ours) == "EP_SUPPORTED_OPTIMAL"
    for info in (info_of("other", target=OTHER_CPU), ours.replace("abi=", "abi=9"), "tvm_ep"):
        assert verdict(info) == "EP_SUPPORTED_PREFER_RECOMPILATION"
    assert verdict("another provider's") == "EP_NOT_APPLICABLE"


def test_disable_model_compile_allows_only_stored_code(tmp_path):
    path, config = export(broadcast(), tmp_path / "m.onnx"), {"session.disable_model_compile": 1}
    with pytest.raises(Exception, match=r"MODEL_REQUIRES_COMPILATION.*trust_context is not set"):
        tvm_ep.InferenceSession(path, session_options(config))
    fitting, other = ({"x": random(4, 8), "z": random(count, 8)} for count in (4, 1))
    session = load(path, broadcast(), fitting, config=config, **TRUSTED)
    with pytest.raises(Exception, match="disable_model_compile is set"):
        session.run(None, other)
    assert session.run(None, fitting)[0].shape == (4, 8) and used_stored_code(session)


def test_no_side_file_is_overwritten_and_an_equal_one_is_not_repeated(tmp_path):
    first = export(dense(), tmp_path / "m.onnx").rename(tmp_path / "first.onnx")
    export(dense(), tmp_path / "m.onnx").unlink()
    second = export(dense(matrix(1)), tmp_path / "m.onnx").rename(tmp_path / "second.onnx")
    config = {"ep.share_ep_contexts": 1, "ep.stop_share_ep_contexts": 1}
    third = export(dense(matrix(2)), tmp_path / "m.onnx", config)
    assert [name for name in files(tmp_path) if "tvm" in name] == [
        "m_tvm.bin",
        "m_tvm_2.bin",
        "m_tvm_3.bin",
    ]
    for seed, path in enumerate([first, second, third]):
        load(path, dense(matrix(seed)), **TRUSTED)


def test_a_group_gets_a_side_file_in_each_of_its_folders(tmp_path):
    paths = []
    for seed, folder in enumerate("abac"):
        (tmp_path / folder).mkdir(exist_ok=True)
        config = {"ep.share_ep_contexts": 1, "ep.stop_share_ep_contexts": int(folder == "c")}
        paths.append(export(dense(matrix(seed)), tmp_path / folder / f"m{seed}.onnx", config))
    assert len(list(tmp_path.glob("*/*.bin"))) == 3
    for seed, path in enumerate(paths):
        load(path, dense(matrix(seed)), **TRUSTED)


def test_a_groups_last_model_may_be_claimed_only_once_ort_has_inlined_it(tmp_path):
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = local.Twice(x) }")
    model.functions.append(
        onnx.parser.parse_function(
            """<domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }"""
        )
    )
    paths = list(export_group([dense(), model], tmp_path))
    load(paths[0], dense(), **TRUSTED)
    assert used_stored_code(load(paths[1], model, **TRUSTED))


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"trust_context": False}, 0)])
def test_a_forgotten_trust_context_is_named_in_a_warning(options, count, tmp_path, caplog):
    load(export(dense(), tmp_path / "m.onnx"), dense(), **options)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert sum("trust_context" in message for message in warnings) == count
