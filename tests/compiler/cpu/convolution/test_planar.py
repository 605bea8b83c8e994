"""Convolutions that keep their channels in planes, and which ones do."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.channel_orders import ORDERS, channels
from tests.compiler.fuzz.scale import compiles
from tests.numerics import check_terms
from tests.support import Weight, check, check_node, node_model, parse, random, strategies


def kernels_with_channels_last(session):
    return [name for name in strategies(session) if name in ("packed", "winograd", "depthwise")]


@compiles(8)
@given(seed=st.integers(0, 2**32))
def test_any_convolution_is_right_in_planes(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, is_transposed, groups = pick(1, 2, 2, 2, 3), pick(False, False, True), pick(1, 1, 3)
    depth, filters = pick(1, 2, 5, 40), pick(1, 2, 7, 13)
    strides = [pick(1, 1, 2, 3) for _ in range(rank)]
    kernel = [pick(0, 1, 2) + (stride if is_transposed else 1) for stride in strides]
    dilations = [1 if is_transposed else pick(1, 1, 2) for _ in range(rank)]
    sides = [*[pick(6, 9), pick(6, 9, 33)][: rank - 1], pick(6, 16, 37, 600 if rank < 3 else 20)]
    first = (groups * depth, filters) if is_transposed else (groups * filters, depth)
    w = random(*first, *kernel)
    model, feeds = node_model(
        "ConvTranspose" if is_transposed else "Conv",
        random(pick(1, 2), groups * depth, *sides),
        Weight(w),
        group=groups,
        strides=strides,
        dilations=dilations,
        pads=[pick(0, 1, 2) for _ in range(2 * rank)],
        symbolic=pick(False, True),
    )
    with channels("in planes"):
        assert not kernels_with_channels_last(check(model, feeds, threads=3))


def test_weights_that_are_inputs_are_read_where_they_are():
    session = check_node("Conv", random(1, 64, 7, 7), random(50, 64, 3, 3), pads=[1] * 4)
    assert len(session.report().calls) == 1


def test_a_nan_stays_in_the_windows_of_a_transposed_convolution():
    x = random(1, 4, 20, 40)
    x[0, 1, 7, 9] = np.nan
    session = check_node("ConvTranspose", x, Weight(random(4, 1, 3, 3)), strides=[2, 2])
    assert not kernels_with_channels_last(session)


def test_a_network_keeps_its_channels_last_and_turns_its_output_once():
    model = parse(
        """g (float[1, 64, 16, 16] x) => (y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w)  b = Relu(a)  c = Conv<pads=[1, 1, 1, 1]>(b, w)
            y = Add(c, x) }""",
        w=random(64, 64, 3, 3) / 24,
    )
    session = check(model, {"x": random(1, 64, 16, 16)})
    assert len(kernels_with_channels_last(session)) == 2
    assert len(session.report().calls) == 4


def test_one_pointwise_filter_is_a_plain_reduction():
    x, w = random(2, 200, 9, 37), random(1, 200, 1, 1)
    with channels("in planes"):
        session = check_node("Conv", x, Weight(w), Weight(random(1)), symbolic=True)
    assert not {"planes", "packed"} & set(strategies(session))


def test_grouped_filters_that_are_an_input_are_transposed_in_planes():
    with channels("in planes"):
        check_node("ConvTranspose", random(1, 2, 7, 5), random(2, 2, 4, 3), group=2, strides=[3, 2])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("image", "filters", "group"),
    [
        ((700, 5, 6), (1, 700, 3, 3), 1),
        ((700, 4, 9), (7, 700, 3, 3), 1),
        ((4, 33, 33), (4, 1, 31, 31), 4),
    ],
)
def test_a_long_sum_of_equal_terms_does_not_drift(image, filters, group, order):
    x, w = np.full((1, *image), 0.1, "float32"), Weight(np.full(filters, 0.7, "float32"))
    model, feeds = node_model("Conv", x, w, group=group)
    with channels(order):
        check_terms(model, feeds, {"x0": random(*x.shape)})
