"""Winograd's transforms are taken where they are accurate, and nowhere else."""

import numpy as np
import pytest

from tests.compiler.channel_orders import channels
from tests.compiler.fuzz.trial import AVX2
from tests.numerics import DISTRIBUTIONS, check_terms, draw
from tests.support import Weight, check, node_model, random, strategies, tvm_session

# An image's shape, a filter's, and the attributes.
_LAYERS = {
    "4x4 of 3x3": ((2, 32, 22, 25), (40, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    "2x2 of 5x5": ((1, 48, 19, 16), (64, 48, 5, 5), {"pads": [2, 0, 1, 2]}),
    "dilated 4 of 5": ((3, 64, 130), (32, 64, 5), {"pads": [6, 6], "dilations": [3]}),
    "grouped": ((1, 64, 24, 24), (64, 32, 3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
}


def _check(w, *images, attributes, **options):
    model, _ = node_model("Conv", images[0], Weight(w), **attributes)
    with channels("last"):
        session = check_terms(model, *({"x0": x} for x in images), **options)
    assert "winograd" in strategies(session)


def _awkward_images(shape):
    slope = np.exp(np.linspace(0, 60, shape[-1], dtype="float32"))
    one_channel = random(*shape)
    one_channel[:, 3] *= np.where(random(*one_channel[:, 3].shape) > 0.5, 1e6, 1)
    scaled = (random(*shape) * scale for scale in (slope, slope**0.3, 1e-25, 1e25))
    return [*(draw(name, *shape) for name in DISTRIBUTIONS), one_channel, *scaled]


@pytest.mark.parametrize("layer", _LAYERS)
def test_each_result_is_within_its_own_terms(layer):
    image, filters, attributes = _LAYERS[layer]
    _check(random(*filters), *_awkward_images(image), attributes=attributes)


def _with_zero_taps(w):
    w[:, :, 0] = 0
    return w


def _with_one_plain_filter(w):
    w[5] = 0
    w[5, 7, 1, 1] = 0.3
    return w


def _with_an_ignored_channel(w):
    w[::2, 3] *= 1e-7
    return w


def _with_opposite_channels(w):
    w[:, 1::2] = -w[:, ::2]
    return w


@pytest.mark.parametrize(
    "change",
    [
        np.sign,
        np.ones_like,
        np.abs,
        pytest.param(lambda w: np.round(w * 1000), id="whole"),
        pytest.param(lambda w: w * 1e-25, id="tiny"),
        _with_zero_taps,
        _with_one_plain_filter,
        _with_an_ignored_channel,
        _with_opposite_channels,
    ],
)
def test_weights_with_a_structure(change):
    image, filters, attributes = _LAYERS["4x4 of 3x3"]
    _check(change(random(*filters)), *_awkward_images(image), attributes=attributes)


def test_fractions_that_make_whole_terms_are_summed_exactly():
    x, w = draw("whole", 1, 32, 24, 24), np.sign(random(32, 32, 3, 3)) * 3
    model, _ = node_model("Conv", x, Weight(w / 64), pads=[1] * 4)
    with channels("last"):
        (y,) = tvm_session(model).run(None, {"x0": x * 64})
    np.testing.assert_array_equal(y, np.round(y))


def test_ordinary_tiles_are_transformed_beside_a_hole():
    """The direct convolution gives a window the same bits wherever it lies. A tile does not."""
    x = random(1, 64, 32, 33)
    x[:, :, 19:] = 0
    model, _ = node_model("Conv", x[..., 1:], Weight(random(64, 64, 3, 3)))
    with channels("last"):
        session = tvm_session(model)
    left, right = (session.run(None, {"x0": x[..., i : i + 32].copy()})[0] for i in (0, 1))
    is_same = left[0, :, :, 1:] == right[0, :, :, :-1]
    assert is_same[:, :16].mean() < 0.5
    assert not left[0, :, 19:].any()
    assert is_same[:, 16:].all()


@pytest.mark.parametrize("target", ["", AVX2])
def test_threads_change_no_bit_and_the_batch_only_the_last_ones(target):
    x = draw("holes", 3, 32, 301)
    model, _ = node_model("Conv", x, Weight(random(64, 32, 3)), symbolic=True)
    with channels("last"):
        one, three = (tvm_session(model, threads=threads, target=target) for threads in (1, 3))
    (whole,) = one.run(None, {"x0": x})
    np.testing.assert_array_equal(three.run(None, {"x0": x})[0], whole)
    # The batch decides how many tiles a block has, and a short block sums in another order.
    (alone,) = one.run(None, {"x0": x[1:2]})
    np.testing.assert_array_equal(alone == 0, whole[1:2] == 0)
    np.testing.assert_allclose(alone, whole[1:2], rtol=0, atol=1e-6 * abs(whole).max())


def test_nan_and_infinity_stay_in_their_windows():
    image, filters, attributes = _LAYERS["grouped"]
    x = random(*image)
    x[0, 0, 5, 5], x[0, -1, 12, 17] = np.nan, np.inf
    _check(random(*filters), x, attributes=attributes)


@pytest.mark.parametrize("target", ["", "haswell"])
def test_a_huge_channel_with_tiny_weights_keeps_the_ceiling_of_high(target):
    x, w = random(1, 128, 16, 16), random(128, 128, 3, 3)
    x[:, 9] *= 1e4
    w[:, 9] *= 1e-4
    model, feeds = node_model("Conv", x, Weight(w))
    with channels("last"):
        session = check(model, feeds, tolerance=1e-3, matmul_precision="high", target=target)
    assert "winograd" in strategies(session)
