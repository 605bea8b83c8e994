"""Transformed convolutions of bytes are exact, up to the largest sums that they accept."""

import numpy as np
import pytest

from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.support import (
    Weight,
    cpu_session,
    node_model,
    random,
    tvm_session,
    with_unsigned_weights,
)
from tvm_ep.compiler.cpu.convolution import winograd


def transformed(monkeypatch, x, w, zeros, target, **attributes):
    """Checks the sums, and returns the outputs of a tile along the last axis, or None if direct."""
    used, convolve = [None], winograd.convolve
    monkeypatch.setattr(
        winograd, "convolve", lambda *x: used.append(x[4][-1].outputs) or convolve(*x)
    )
    operands = Weight(w), Weight(np.uint8(zeros[0])), Weight(np.int8(zeros[1]))
    model, feeds = node_model("ConvInteger", x, *operands, **attributes)
    (got,) = tvm_session(model, target=target).run(None, feeds)
    (want,) = cpu_session(with_unsigned_weights(model)).run(None, feeds)
    np.testing.assert_array_equal(got, want)
    return used[-1]


@pytest.mark.parametrize(("channels", "outputs"), [(224, 4), (228, 2)])
def test_the_largest_sums_are_exact(channels, outputs, monkeypatch, empty_cache_dir):
    signs = np.array([1, 0, 0, 0, 1, 1] * 4)  # of the input transform's heaviest row
    x = np.empty((3, channels, 24, 24), "uint8")
    x[0], x[1], x[2] = 0, 255, 255 * (signs[:, None] == signs)
    w = random(48, channels, 3, 3, dtype="int8", low=-128, high=128)
    w[0], w[1] = -128, 127
    assert transformed(monkeypatch, x, w, (0, 0), AVX2) == outputs


@pytest.mark.parametrize(
    ("image", "kernel", "target", "attributes"),
    [
        ((19, 22), (3, 3), SSE2, {"pads": [1, 0, 2, 1]}),
        ((21, 18), (3, 3), AVX2, {"pads": [2] * 4, "dilations": [2, 2], "group": 2}),
        ((101,), (3,), AVX2, {"pads": [1, 1], "symbolic": True}),
    ],
)
def test_borders_hold_the_zero_point(
    image, kernel, target, attributes, monkeypatch, empty_cache_dir
):
    groups = attributes.get("group", 1)
    x = random(2, 101 * groups, *image, dtype="uint8", high=256)
    w = random(123 * groups, 101, *kernel, dtype="int8", low=-128, high=128)
    assert transformed(monkeypatch, x, w, (77, -3), target, **attributes)
