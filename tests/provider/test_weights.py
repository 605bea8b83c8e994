"""Whose values a session uses, and how many copies of them the process holds."""

import gc
import weakref

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import tvm_ep
from tests.provider.models import (
    both_ways,
    branches,
    broadcast,
    dense,
    matrix,
    rows,
    session_options,
)
from tests.support import (
    Weight,
    assert_close,
    assert_on_tvm,
    check,
    check_node,
    parse,
    random,
    tvm_session,
)
from tvm_ep.compiler.frontend.signature import ANY


def packed(session):
    return session._provider.partitions[0].variants[0].weights


def check_override(model, runs, *, options=None, on_cpu=(), provider_options=None, **overrides):
    options = options or session_options()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(v) for name, v in overrides.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    source = model.SerializeToString()
    session = tvm_ep.InferenceSession(source, options, provider_options=provider_options)
    overridden = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    original = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    for feeds in runs:
        assert_close(session.run(None, feeds)[0], overridden.run(None, feeds)[0])
    assert not np.array_equal(session.run(None, runs[0])[0], original.run(None, runs[0])[0])
    assert_on_tvm(session, but=on_cpu)
    return session.report()


@pytest.mark.parametrize("kind", [onnxruntime.SessionOptions, tvm_ep.SessionOptions])
def test_add_initializer_is_used_and_needs_no_compile(kind, executor):
    tvm_session(dense(), executor=executor)
    report = check_override(
        dense(), [rows()], options=kind(), provider_options={"executor": executor}, w=matrix(7)
    )
    assert report.compiles == 0


def test_an_overridden_scalar_is_not_compiled_in():
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = Mul(x, k) }", k=np.float32([2]))
    check_override(model, [rows()], k=np.float32([5]))


@pytest.mark.parametrize("value", [np.int8([5]), np.zeros(8, np.int32), np.zeros(3, np.float32)])
def test_an_override_of_the_wrong_type_or_shape_is_refused(value):
    original = np.ones(1 if value.size == 1 else 8, np.float32)
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = Mul(x, k) }", k=original)
    with pytest.raises(InvalidArgument, match=r"'k'.*the model has"):
        check_override(model, [rows()], k=value)


def test_an_overridden_weight_serves_later_variants():
    runs = [{"x": random(4, 8), "z": random(other, 8)} for other in (4, 1)]
    check_override(broadcast(), runs, w=matrix(7))


def test_overrides_reach_into_the_branches_of_an_if():
    check_override(branches(), both_ways(), w=random(8))
    check_override(branches(), both_ways(), on_cpu=["If"], k=random(8))


def test_unfrozen_weights_are_read_at_the_first_run(executor):
    session = tvm_session(broadcast(), freeze_weights=False, executor=executor)
    assert session.report().weight_bytes == 0
    runs = [{"x": random(4, 8), "z": random(other, 8)} for other in (4, 1)]
    assert check(broadcast(), *runs, freeze_weights=False, executor=executor).report().weight_bytes
    check(branches(), *both_ways(), freeze_weights=False)


def test_a_fine_tuned_model_reuses_the_code_but_not_the_weights():
    base = check(dense(matrix(1)), rows())
    tuned = check(dense(matrix(2)), rows())
    assert tuned.report().compiles == 0
    assert packed(base)[0] is not packed(tuned)[0]


def test_equal_weights_are_shared_and_freed_with_the_last_session():
    renamed = parse(
        "g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, other) y = Relu(a) }", other=matrix(3)
    )
    first, second = tvm_session(dense(matrix(3))), tvm_session(renamed)
    assert packed(first)[0] is packed(second)[0]
    weight = weakref.ref(packed(first)[0])
    del first
    assert weight() is not None
    del second
    assert weight() is None  # at once, without the garbage collector


def test_the_process_holds_one_copy_for_any_number_of_sessions(tmp_path):
    weight = matrix(width=3200)  # large enough that malloc gives it back when freed
    onnx.save(dense(weight), path := tmp_path / "large.onnx")
    tvm_session(path)  # compiles

    def memory():
        gc.collect()
        return psutil.Process().memory_info().rss / weight.nbytes

    start = memory()
    sessions = [tvm_session(path)]
    one = memory()
    sessions += [tvm_session(path), tvm_session(path)]
    three = memory()
    sessions.clear()
    assert one - start == pytest.approx(1, abs=0.2)  # ours, and not ORT's as well
    assert three - one < 0.2
    assert memory() - start < 0.2


@pytest.mark.parametrize("dtype", ANY)
def test_a_weight_of_any_type_arrives_whole(dtype):
    x, weight = random(2, 300, dtype=dtype), Weight(random(3, 300, dtype=dtype))
    check_node("Concat", x, weight, axis=0, exact=True)
