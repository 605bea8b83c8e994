"""Taps that lie in the padding are left out, which changes no answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.channel_orders import channels
from tests.compiler.fuzz.scale import compiles
from tests.support import Weight, check, check_node, node_model, parse, random, run_node, strategies
from tvm_ep.compiler.cpu.convolution import transposed


@pytest.mark.parametrize("precision", ["highest", "high"])
@channels("last")
def test_a_dilation_about_as_wide_as_the_image(precision):
    text = """g (float[n, 64, height, width] x) => (y) {
        y = Conv<dilations=[12, 12], pads=[12, 12, 9, 12]>(x, w) }"""
    runs = ({"x": random(2, 64, *sides)} for sides in [(4, 1), (13, 30), (33, 20)])
    tolerance = 1e-3 if precision == "high" else None
    model = parse(text, w=random(70, 64, 3, 3))
    assert "skipped taps" in strategies(
        check(model, *runs, tolerance=tolerance, matmul_precision=precision)
    )


@pytest.mark.parametrize("stride", [1, 2])
@channels("last")
def test_a_depthwise_filter_wider_than_the_image_never_meets_the_padding(stride):
    """An infinite weight would make NaN of the padding's zeros."""
    x, w = random(2, 20, 5, 6), random(20, 1, 21, 21)
    attributes = {"pads": [10] * 4, "group": 20, "strides": [stride] * 2}
    (expected,) = check_node("Conv", x, Weight(w), **attributes).run(None, {"x0": x})
    w[:, :, 0], w[:, :, :, -1] = np.inf, np.inf
    (y,) = run_node("Conv", x, Weight(w), **attributes)
    np.testing.assert_array_equal(y, expected)


@channels("last")
def test_a_transposed_convolution_of_one_pixel_is_one_plain_product():
    x, w = random(3, 64, 1, 1), Weight(random(64, 24, 7, 7))
    calls = check_node("ConvTranspose", x, w, options={"profile": True}).report().calls
    assert sum(call.flops for call in calls) == 2 * 3 * w.value.size


@compiles(6)
@given(seed=st.integers(0, 2**32))
@channels("last")
def test_any_transposed_convolution_is_right_when_spread(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3, 2).tolist()
    sides, kernel, strides, dilations = rng.integers(1, [[6], [6], [4], [3]], (4, rank)).tolist()
    w = random(groups * 5, 18, *kernel)
    model, feeds = node_model(
        "ConvTranspose",
        random(2, groups * 5, *sides),
        w if rng.random() < 0.5 else Weight(w),
        group=groups,
        strides=strides,
        dilations=dilations,
        pads=[int(rng.integers((taps + 1) // 2)) for taps in kernel * 2],
        output_padding=[int(rng.integers(stride)) for stride in strides],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transposed, "costs_of", lambda *_: (2, 1))
        check(model, feeds)
