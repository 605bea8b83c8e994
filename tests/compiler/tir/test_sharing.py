"""Tasks take work as they finish, and the answer does not depend on who took what."""

import threading

import numpy as np
import pytest

from tests.support import check, parse, random


@pytest.mark.parametrize("threads", [3, 40])
def test_busy_threads_give_the_same_bits_every_time(threads):
    model = parse(
        """g (float[n, 256] x) => (y) {
            h = MatMul(x, w)  odds = Softmax(h)  y = LayerNormalization(odds, gain) }""",
        w=random(256, 1000) / 16,
        gain=random(1000),
    )
    feeds = {"x": random(1001, 256)}
    session, results = check(model, feeds, threads=threads), []

    def run():
        results.extend(session.run(None, feeds)[0] for _ in range(3))

    callers = [threading.Thread(target=run) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert len(results) == 9
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
