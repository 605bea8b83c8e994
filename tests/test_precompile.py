import shutil

import numpy as np
import onnx
import pytest

import tvm_ep
from tests.provider.exporting import TRUSTED, files, load, used_stored_code
from tests.provider.models import UNSUPPORTED, dense, matrix, mixed
from tests.support import assert_close, cpu_session, parse, random
from tvm_ep.precompile import compile_models


def save(folder, **models):
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    return [folder / f"{name}.onnx" for name in models]


@pytest.mark.parametrize("embed", [False, True])
def test_models_become_context_models_that_share_a_file(tmp_path, embed):
    written = compile_models(save(tmp_path, a=dense(), b=mixed()), tmp_path / "out", embed=embed)
    names = ["a_ctx.onnx", "b_ctx.onnx"] + ["a_tvm.bin"] * (not embed)
    assert [path.name for path in written] == names and files(tmp_path / "out") == sorted(names)
    assert used_stored_code(load(written[0], dense(), **TRUSTED))
    assert used_stored_code(load(written[1], mixed(), on_cpu=["Binarizer"], **TRUSTED))


def test_a_rebuild_replaces_the_files_but_a_failed_one_changes_nothing(tmp_path):
    out = tmp_path / "out"
    compile_models(save(tmp_path, a=dense()), out)
    compile_models(save(tmp_path, a=dense(matrix(1))), out)
    declined = parse(f"g (float[n, 8] x) => (float[n, 8] y) {{ y = {UNSUPPORTED}(x) }}")
    with pytest.raises(tvm_ep.TvmEpError, match=r"no node of .*b\.onnx runs on TVM"):
        compile_models(save(tmp_path, a=dense(matrix(2)), b=declined), out)
    assert files(out) == ["a_ctx.onnx", "a_tvm.bin"]
    load(out / "a_ctx.onnx", dense(matrix(1)), **TRUSTED)


def test_two_models_of_one_name_are_refused(tmp_path):
    with pytest.raises(tvm_ep.OptionError, match=r"both become model_ctx\.onnx"):
        compile_models(["a/model.onnx", "b/model.onnx"], tmp_path)


def test_compiling_one_model_of_a_group_again_keeps_the_others_working(tmp_path):
    out = tmp_path / "out"
    compile_models(save(tmp_path, a=dense(), b=dense(matrix(1))), out)
    for seed in (2, 3):
        written = compile_models(save(tmp_path, a=dense(matrix(seed))), out)
    assert [path.name for path in written] == ["a_ctx.onnx", "a_tvm_2.bin"]
    load(out / "a_ctx.onnx", dense(matrix(3)), **TRUSTED)
    load(out / "b_ctx.onnx", dense(matrix(1)), **TRUSTED)


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
def test_a_context_that_was_kept_under_another_name_keeps_its_file(tmp_path, keep):
    path, _ = compile_models(save(tmp_path, a=dense()), tmp_path)
    keep(path, tmp_path / "a.backup")
    compile_models(save(tmp_path, a=dense(matrix(1))), tmp_path)
    load(tmp_path / "a.backup", dense(), **TRUSTED)
    load(path, dense(matrix(1)), **TRUSTED)


def test_the_nodes_that_cannot_be_stored_are_named(tmp_path, caplog):
    model = parse("""g (float[n, 8] x) => (float[?, 8] y) <int64 trips = {3}> {
        a = Neg(x)
        y = Loop(trips, , a) <body = b (int64 i, bool c, float[?, 8] s) => (bool d, float[?, 8] t) {
            d = Identity(c)
            [step] t = Concat<axis=0>(s, x)
        }>
    }""")
    compile_models(save(tmp_path, a=model), tmp_path)
    assert "a.onnx: the context model has no code" in caplog.text and "'step'" in caplog.text


def test_an_ordinary_model_with_an_outputs_name_is_not_overwritten(tmp_path):
    models = save(tmp_path, a=dense(), a_ctx=mixed())
    with pytest.raises(tvm_ep.OptionError, match=r"a_ctx\.onnx is not a context model"):
        compile_models(models[:1], tmp_path)
    assert onnx.load(models[1]) == mixed()


GROWING = """y = Loop(trips, yes, {0}) <body = b (int64 i, bool c, float[?, 8] s)
                                            => (bool d, float[?, 8] t) {{
    d = Cast<to=9>(yes)  own = Constant<value = float[8, 8] {{{1}}}>()
    k = MatMul(s, w)  m = MatMul(k, own)  t = Concat<axis=0>(m, x) }}>"""

EIGHTHS = ", ".join(["0.125"] * 64)


def growing(nodes):
    constants = {"trips": np.int64(2), "yes": np.array(True), "w": matrix()}
    return parse(f"g (float[n, 8] x) => (float[?, 8] y) {{ {nodes} }}", **constants)


def test_a_loop_that_stays_with_ort_may_read_constants_of_the_main_graph(tmp_path):
    looping = growing("a = Tanh(x) " + GROWING.format("a", EIGHTHS))
    first, second, _ = compile_models(save(tmp_path, a=dense(), b=looping), tmp_path)
    load(first, dense(), **TRUSTED)
    session = tvm_ep.InferenceSession(second, provider_options=TRUSTED)
    feeds = {"x": random(3, 8)}
    assert_close(session.run(None, feeds)[0], cpu_session(looping).run(None, feeds)[0])


def test_the_true_cause_is_given_if_all_our_nodes_are_in_such_a_loop(tmp_path):
    with pytest.raises(tvm_ep.TvmEpError, match=r"inside the Loop .* change their shapes"):
        compile_models(save(tmp_path, a=growing(GROWING.format("x", EIGHTHS))), tmp_path)
