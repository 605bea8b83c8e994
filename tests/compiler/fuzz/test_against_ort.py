"""Random operators and graphs give the answers of ORT's CPU provider, and run wholly on TVM."""

import functools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.channel_orders import ORDERS, channels
from tests.compiler.fuzz import trial
from tests.compiler.fuzz.graphs import random_graph
from tests.compiler.fuzz.operators import FAMILIES, single_operator
from tests.compiler.fuzz.scale import compiles

seeds = st.integers(0, 2**32)


def assert_like_ort(rng, make, count):
    pieces, options = trial.draw_pieces(rng, make, count), trial.draw_options(rng)
    assert pieces, "the generator made nothing that both providers run"
    with channels(order := rng.choice(ORDERS)):
        found = trial.failures(pieces, **options)
    assert not found, "\n\n".join(f"{options} {order}\n{piece}\n{error}" for piece, error in found)


@pytest.mark.parametrize("family", FAMILIES)
@compiles(2)
@given(seed=seeds)
def test_single_operators(family, seed):
    rng = np.random.default_rng([seed, zlib.crc32(family.encode())])
    assert_like_ort(rng, functools.partial(single_operator, family=family), count=5)


@compiles(6)
@given(seed=seeds)
def test_small_graphs(seed):
    assert_like_ort(np.random.default_rng(seed), random_graph, count=2)


@compiles(3)
@given(seed=seeds)
def test_sizes_that_the_model_did_not_expect_are_computed_or_refused(seed):
    rng = np.random.default_rng(seed)
    (piece,) = trial.draw_pieces(rng, random_graph, 1, symbolic=True)
    trial.check_other_sizes(rng, piece, **trial.draw_options(rng))
