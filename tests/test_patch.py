import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

import tvm_ep
from tests.provider.models import dense, rows, session_options
from tests.support import assert_close, assert_on_tvm

CPU = "CPUExecutionProvider"
DENSE = dense().SerializeToString()


@pytest.mark.parametrize("providers", [None, [CPU], [(CPU, {"arena_extend_strategy": "0"})]])
def test_sessions_under_the_patch_run_on_tvm_and_others_do_not(providers):
    with tvm_ep.patch_onnxruntime():
        patched = ImportedEarlier(DENSE, providers=providers)
    plain = ImportedEarlier(DENSE, providers=providers)

    assert type(patched) is onnxruntime.InferenceSession
    assert patched.get_providers() == ["tvm", CPU]
    assert "tvm" not in plain.get_providers()
    assert_on_tvm(patched)
    feeds = rows()
    assert_close(patched.run(None, feeds)[0], plain.run(None, feeds)[0])


def test_a_call_patches_until_it_is_undone_and_the_newest_patch_counts():
    patch = tvm_ep.patch_onnxruntime()
    try:
        with tvm_ep.patch_onnxruntime(exclude_ops=["Relu"]):
            assert_on_tvm(onnxruntime.InferenceSession(DENSE), but=["Relu"])
        assert_on_tvm(onnxruntime.InferenceSession(DENSE))
    finally:
        patch.undo()
    assert "tvm" not in onnxruntime.InferenceSession(DENSE).get_providers()


def test_set_providers_and_subclasses_keep_working():
    class Library(onnxruntime.InferenceSession):
        pass

    with tvm_ep.patch_onnxruntime():
        session = Library(DENSE, providers=[CPU], provider_options=[{}])
        session.set_providers([CPU])
    assert_on_tvm(session)
    assert session.run(None, rows())[0].shape == (3, 8)


def test_a_librarys_own_tvm_options_win():
    with tvm_ep.patch_onnxruntime(exclude_ops="MatMul"):
        providers = [CPU, ("TvmExecutionProvider", {"exclude_ops": "Relu"})]
        assert_on_tvm(onnxruntime.InferenceSession(DENSE, providers=providers), but=["Relu"])


def test_our_own_session_keeps_its_choice():
    with tvm_ep.patch_onnxruntime():
        assert tvm_ep.InferenceSession(DENSE, provider="cpu").get_providers() == [CPU]


def test_a_session_that_saves_its_optimised_model_is_left_alone(tmp_path, caplog):
    options = session_options(optimized_model_filepath=str(tmp_path / "optimised.onnx"))
    with tvm_ep.patch_onnxruntime():
        session = onnxruntime.InferenceSession(DENSE, options, providers=[CPU])
    assert session.get_providers() == [CPU] and (tmp_path / "optimised.onnx").exists()
    assert "not using TVM" in caplog.text


def test_a_bad_option_raises_and_is_not_a_run_on_the_cpu():
    with pytest.raises(tvm_ep.OptionError, match="did you mean 'executor'"):
        tvm_ep.patch_onnxruntime(executer="vm")
    with tvm_ep.patch_onnxruntime(target="haswel"), pytest.raises(tvm_ep.OptionError):
        onnxruntime.InferenceSession(DENSE)
    assert "tvm" not in onnxruntime.InferenceSession(DENSE).get_providers()
