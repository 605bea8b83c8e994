"""Padded pools of planes, whose windows slide along the vectors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.fuzz.scale import compiles
from tests.support import check, check_node, node_model, random, strategies


@compiles(8)
@given(seed=st.integers(0, 2**32))
def test_any_padded_pool_is_right(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, op = pick(1, 2, 2, 2, 3), pick("MaxPool", "AveragePool")
    kernel = [pick(2, 3, 3, 5) for _ in range(rank)]
    sides = [*[pick(5, 19), pick(5, 9)][: rank - 1], pick(5, 16, 37, 130)]
    strides = [pick(1, 1, 2, 3) for _ in range(rank)]
    pads = [int(rng.integers(size)) for size in kernel * 2]
    model, feeds = node_model(
        op,
        random(pick(1, 2), pick(1, 3), *sides),
        kernel_shape=kernel,
        strides=strides,
        pads=pads,
        symbolic=pick(False, True),
        **({"count_include_pad": pick(0, 1)} if op == "AveragePool" else {}),
    )
    session = check(model, feeds, exact=op == "MaxPool", threads=3)
    if any(pads) and strides[-1] <= kernel[-1]:
        assert "sliding window" in strategies(session)


def test_padding_is_below_every_byte():
    x = random(1, 3, 20, 70, dtype="int8", low=-128, high=-100)
    session = check_node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, exact=True)
    assert strategies(session) == ["sliding window"]
