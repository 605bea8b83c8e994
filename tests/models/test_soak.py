"""A long run from several threads stays right, and flat in memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.support import assert_close, cpu_session, parse, random, tvm_session

pytestmark = pytest.mark.models

THREADS, RUNS, ROUNDS = 4, 100_000, 10
VOCABULARY, WIDTH = 100, 64

ATTENTION = f"""g (int64[n] ids, float[m, {WIDTH}] bias) => (float[k, {WIDTH}] y) {{
    embedded = Gather(table, ids)
    x = Add(embedded, bias)
    q = MatMul(x, w)
    keys = Transpose(x)
    scores = MatMul(q, keys)
    weights = Softmax(scores)
    y = MatMul(weights, x)
}}"""


def cases(model):
    """Feeds and their answers. A bias of one row needs a variant, and None is an invalid run."""
    reference = cpu_session(model)
    for length in range(2, 200):
        ids = random(length, dtype="int64", low=0, high=VOCABULARY)
        feeds = {"ids": ids, "bias": random(1 if length % 3 == 0 else length, WIDTH)}
        yield feeds, reference.run(None, feeds)[0]
        if length % 20 == 0:
            yield feeds | {"ids": ids + VOCABULARY}, None
            yield feeds | {"bias": random(length + 1, WIDTH)}, None


def test_a_hundred_thousand_runs_from_four_threads(executor):
    model = parse(ATTENTION, table=random(VOCABULARY, WIDTH), w=random(WIDTH, WIDTH) / WIDTH)
    session, known = tvm_session(model, executor=executor), list(cases(model))
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4

    def work(seed):
        for index in np.random.default_rng(seed).integers(
            len(known), size=RUNS // ROUNDS // THREADS
        ):
            feeds, answer = known[index]
            if answer is None:
                with pytest.raises(InvalidArgument):
                    session.run(None, feeds, quiet)
            else:
                assert_close(session.run(None, feeds)[0], answer)

    memory, compiles = [], []
    with ThreadPoolExecutor(THREADS) as pool:
        for number in range(ROUNDS):
            list(pool.map(work, range(number * THREADS, (number + 1) * THREADS)))
            memory.append(psutil.Process().memory_info().rss)
            compiles.append(session.report().compiles)
    print(f"memory after each round, MB: {[round(size / 1e6, 1) for size in memory]}")
    assert memory[-1] - memory[1] < 4e6
    assert compiles[-1] == compiles[0]
