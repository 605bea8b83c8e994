import json
import tempfile

import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import tvm_ep
from tests.provider.models import OTHER_CPU, dense, mixed, rows, run_python, session_options
from tests.support import assert_close, assert_on_tvm, check, cpu_session, tvm_session
from tvm_ep.runtime.host import cpu

CPU = "CPUExecutionProvider"
DENSE = dense().SerializeToString()


def agree(session, model=DENSE):
    feeds = rows()
    assert_close(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0])


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({}, "tvm"),
        ({"provider": "TVM"}, "tvm"),
        ({"provider": "TvmExecutionProvider"}, "TvmExecutionProvider"),
        ({"providers": ["tvm", CPU], "provider_options": [{"profile": False}, {}]}, "tvm"),
        ({"providers": [("TvmExecutionProvider", {"profile": False})]}, "TvmExecutionProvider"),
    ],
)
def test_each_way_to_ask_for_tvm(arguments, name):
    session = tvm_ep.InferenceSession(DENSE, **arguments)
    assert isinstance(session, onnxruntime.InferenceSession)
    assert session.get_providers() == [name, CPU]
    assert_on_tvm(session)
    agree(session)


def test_session_options_choose_the_provider_and_its_options():
    options = tvm_ep.SessionOptions()
    options.provider = "tvm"
    options.provider_options = {"exclude_ops": "Relu"}
    assert_on_tvm(tvm_ep.InferenceSession(DENSE, options), but=["Relu"])

    options.provider, options.provider_options = "cpu", {}
    session = tvm_ep.InferenceSession(DENSE, options)
    assert session.get_providers() == [CPU]
    with pytest.raises(tvm_ep.TvmEpError, match="does not use TVM"):
        session.report()
    with pytest.raises(AttributeError):
        options.provder = "tvm"


def test_provider_options_do_not_leak_into_the_callers_session_options():
    options = session_options()
    tvm_ep.InferenceSession(DENSE, options, provider_options={"exclude_ops": "Relu"})
    assert_on_tvm(tvm_ep.InferenceSession(DENSE, options))


@pytest.mark.parametrize("name", tvm_ep.get_ep_names())
def test_orts_own_session_takes_the_provider_once_registered(name):
    tvm_ep.register()
    tvm_ep.register()
    assert name in onnxruntime.get_available_providers()
    options = session_options({"session.disable_cpu_ep_fallback": 1})
    agree(onnxruntime.InferenceSession(DENSE, options, providers=[name]))


def test_orts_convention_for_plugins_works():
    agree(tvm_session(DENSE))
    script = """
        import onnxruntime, tvm_ep
        from tests.provider.models import OTHER_CPU, dense, rows, session_options
        onnxruntime.register_execution_provider_library("mine", tvm_ep.get_library_path())
        devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == tvm_ep.get_ep_name()]
        options = session_options({"session.disable_cpu_ep_fallback": 1})
        options.add_provider_for_devices(devices, {})
        model = dense().SerializeToString()
        print(onnxruntime.InferenceSession(model, options).run(None, rows())[0].shape)
        print(tvm_ep.InferenceSession(model, options).report().partitions)
    """
    assert run_python(script).splitlines() == ["(3, 8)", "1"]


def test_set_providers_moves_a_session_and_back():
    session = tvm_ep.InferenceSession(DENSE)
    session.set_providers([CPU])
    assert session.get_providers() == [CPU]
    session.set_providers(["tvm"], [{"exclude_ops": "Relu"}])
    assert_on_tvm(session, but=["Relu"])
    agree(session)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"provider": "tmv"}, "unknown provider 'tmv'; did you mean 'tvm'"),
        ({"providers": ["TVMProvider"]}, "unknown provider 'TVMProvider'"),
        ({"providers": "tvm"}, "must be a list"),
        ({"provider": "tvm", "providers": [CPU]}, "not both"),
        ({"provder": "tvm"}, "did you mean 'provider'"),
        ({"provider_options": {"executer": "vm"}}, "did you mean 'executor'"),
        ({"provider_options": {"target": "haswel"}}, "haswel"),
        ({"provider_options": {"target": "haswel", "exclude_ops": "MatMul Relu"}}, "haswel"),
        ({"provider_options": {"tuning_file_path": "/no/such.jsonl"}}, r"no.such\.jsonl"),
        ({"provider_options": {"input_names": "xx", "input_shapes": "[1 8]"}}, "did you mean 'x'"),
        ({"provider_options": {"input_names": "x", "input_shapes": "[1 9]"}}, r"has \['n', 8\]"),
    ],
)
def test_a_mistake_raises_and_never_becomes_a_run_on_the_cpu(arguments, message):
    with pytest.raises(tvm_ep.OptionError, match=message):
        tvm_ep.InferenceSession(DENSE, **arguments)


def test_a_mistake_raises_in_orts_own_session_too():
    tvm_ep.register()
    with pytest.raises(InvalidArgument, match="did you mean 'executor'"):
        onnxruntime.InferenceSession(DENSE, providers=[("tvm", {"executer": "vm"})])


@pytest.mark.parametrize(
    "foreign", [OTHER_CPU, "neoverse-n1" if cpu.host().architecture == "x86_64" else "haswell"]
)
def test_a_target_that_this_cpu_cannot_run_is_refused(foreign):
    with pytest.raises(tvm_ep.OptionError, match="which this CPU lacks"):
        tvm_session(DENSE, target=foreign)


def test_an_old_ort_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with pytest.raises(tvm_ep.TvmEpError, match=r"1\.23\.2 is too old.*pip install"):
        tvm_ep.InferenceSession(DENSE)


@pytest.mark.linux
def test_a_compile_needs_no_program_and_no_temporary_folder(empty_cache_dir, monkeypatch, executor):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    assert check(dense(), rows(), executor=executor).report().compiles == 1


def test_a_retired_option_warns_once_with_what_replaces_it(caplog):
    check(dense(), rows(), so_folder="/old")
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "so_folder is ignored" in caplog.text and "tvm-ep compile" in caplog.text


def test_input_shapes_fix_the_free_dimensions_and_another_shape_needs_a_variant(empty_cache_dir):
    fixed = {"input_names": "x", "input_shapes": "[3 8]"}
    assert check(dense(), rows(3), **fixed).report().compiles == 1
    report = check(dense(), rows(3), rows(4), **fixed).report()
    assert (report.cache_hits, report.compiles) == (1, 1)


def test_a_path_with_spaces_accents_and_external_data_works(tmp_path):
    path = tmp_path / "mon modèle" / "é.onnx"
    path.parent.mkdir()
    model = dense()
    onnx.save(model, path, save_as_external_data=True, location="données.bin", size_threshold=0)
    agree(tvm_session(path))


def test_a_model_in_orts_own_format_works(tmp_path):
    basic = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    path = str(tmp_path / "mixed.ort")
    options = session_options(optimized_model_filepath=path, graph_optimization_level=basic)
    onnxruntime.InferenceSession(mixed().SerializeToString(), options, [CPU])
    session = tvm_session(path, fallback=True)
    assert_on_tvm(session, but=["Binarizer"])
    agree(session, mixed())


def test_a_session_is_quiet(capfd):
    tvm_ep.InferenceSession(mixed().SerializeToString()).run(None, rows())
    assert capfd.readouterr() == ("", "")


def test_orts_profile_has_an_event_for_each_partition(tmp_path):
    options = session_options(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    session = tvm_ep.InferenceSession(mixed().SerializeToString(), options)
    session.run(None, rows())
    with open(session.end_profiling()) as file:
        providers = [event.get("args", {}).get("provider") for event in json.load(file)]
    assert providers.count("tvm") == 2
