"""Variants: what happens when a run fits none of the code that a partition has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.provider.models import broadcast
from tests.support import assert_close, check, cpu_session, parse, random, tvm_session
from tvm_ep.build.builder import Builder
from tvm_ep.compiler import pipeline
from tvm_ep.runtime.program.program import MOST_VARIANTS


def pair(first, second):
    return {"x": random(first, 8), "z": random(second, 8)}


def test_a_failed_guard_compiles_one_variant_which_is_cached(executor, empty_cache_dir):
    runs = [pair(3, 3), pair(4, 1), pair(5, 5), pair(9, 1)]
    assert check(broadcast(), *runs, executor=executor).report().compiles == 2
    warm = check(broadcast(), *runs, executor=executor).report()
    assert (warm.compiles, warm.cache_hits) == (0, 2)


def test_a_cached_variant_for_other_inputs_is_passed_over():
    check(broadcast(), pair(4, 1))
    session = check(broadcast(), pair(1, 4), pair(4, 1), pair(2, 2))
    assert session.report().compiles + session.report().cache_hits == 3


def test_threads_that_miss_together_load_one_variant():
    session, feeds = tvm_session(broadcast()), pair(6, 1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: session.run(None, feeds)[0], range(8)))
    for result in results:
        assert_close(result, cpu_session(broadcast()).run(None, feeds)[0])
    assert session.report().compiles + session.report().cache_hits == 2


def test_invalid_shapes_raise_and_reach_the_compiler_once(monkeypatch):
    session = tvm_session(broadcast())
    with pytest.raises(InvalidArgument, match=r"x: \[3, 8\], z: \[4, 8\]"):
        session.run(None, pair(3, 4))
    monkeypatch.setattr(pipeline, "compile_program", None)
    with pytest.raises(InvalidArgument, match=r"x: \[3, 8\], z: \[4, 8\]"):
        session.run(None, pair(3, 4))
    assert session.run(None, pair(3, 3))[0].shape == (3, 8)


def test_a_tensor_whose_rank_is_not_as_declared_gets_a_variant():
    model = parse("g (float[n, m] x) => (float[] y) <float[k] s> { s = Squeeze(x) y = Neg(s) }")
    runs = [{"x": random(*shape)} for shape in ((3, 1), (2, 3), (1, 1), (1, 4))]
    check(model, *runs, on_cpu=["Squeeze"], exclude_ops="Squeeze")


def test_a_shape_that_is_an_input_needs_no_compile_for_new_values():
    model = parse("g (float[n] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s) y = Neg(r) }")
    runs = [{"x": random(12), "s": np.array(shape)} for shape in ([3, 4], [2, 6], [6, 2])]
    report = check(model, *runs).report()
    assert report.compiles + report.cache_hits == 1


def test_past_the_limit_the_variant_that_ran_longest_ago_is_evicted(monkeypatch, caplog):
    """Every count of rows gets a variant of its own, as if the code depended on it."""

    def variant(self, model, settings, label, example):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(example["x"])
        labels.append(label)
        return self.program([model], settings), True

    labels, model = [], parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    monkeypatch.setattr(Builder, "variant", variant)
    session = tvm_session(model, input_names="x", input_shapes="[1]", threads=1)

    def run(count):
        x = np.arange(count, dtype=np.float32)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)

    for count in range(2, MOST_VARIANTS + 4):
        run(count)
        run(2)
    assert len(session._provider.partitions[0].variants) == MOST_VARIANTS
    assert caplog.text.count(f"more than {MOST_VARIANTS} variants") == 1
    labels.clear()
    for count in (1, 2, MOST_VARIANTS + 3, 3):
        run(count)
    assert len(labels) == 1

    with ThreadPoolExecutor(4) as pool:  # runs go on while others evict
        list(pool.map(run, [*range(1, MOST_VARIANTS + 4), *[2, 5] * 50]))
