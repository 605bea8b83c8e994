"""Variants: what happens when a run fits none of the code that a partition has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.provider.models import broadcast
from tests.support import assert_close, check, cpu_session, parse, random, tvm_session
from tvm_ep.compiler import pipeline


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
