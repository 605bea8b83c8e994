"""Fourier transforms, against ORT and, more tightly, against NumPy."""

import numpy as np
import pytest

from tests.compiler.refusals import assert_refused
from tests.support import Weight, check, check_node, node_model, parse, random, tvm_session

LOOSE = 1e-3  # ORT's own transforms round this much


def number(value):
    return Weight(np.int64(value))


@pytest.mark.parametrize(
    ("shape", "length", "axis", "attributes"),
    [
        ((2, 20, 1), None, 1, {"onesided": 1}),
        ((2, 7, 3, 2), 10, 1, {"inverse": 1}),
        ((1, 3, 9, 1), 4, -2, {}),
        ((2, 6, 2), None, 1, {"inverse": 1, "onesided": 1}),
        ((2, 6, 2), 11, 1, {"inverse": 1, "onesided": 1}),
    ],
)
def test_dft(shape, length, axis, attributes):
    operands = [None if each is None else number(each) for each in (length, axis)]
    check_node("DFT", random(*shape), *operands, tolerance=LOOSE, **attributes)


def test_dft_before_opset_20_runs_along_axis_1():
    check_node("DFT", random(2, 5, 3, 1), opset=17, tolerance=LOOSE)
    check_node("DFT", random(2, 5, 3, 2, dtype="float64"), opset=17, axis=2, tolerance=1e-5)


@pytest.mark.parametrize("length", [67, 400, 8192])
def test_a_long_transform_is_as_accurate_as_float32_allows(length):
    model, feeds = node_model("DFT", x := random(3, length, 2))
    (y,) = tvm_session(model).run(None, feeds)
    expected = np.fft.fft(x.astype("float64").view(complex), axis=1).view("float64")
    assert abs(y - expected).max() < 1e-6 * abs(expected).max()


@pytest.mark.parametrize(
    ("dims", "operands"),
    [("b, n", "window"), ("b, n, 1", '"", length'), ("b, n, 1", "window, length")],
)
def test_one_stft_serves_any_signal_that_fills_a_frame(dims, operands, empty_cache_dir):
    text = f"g (float[{dims}] x) => (y) {{ y = STFT(x, step, {operands}) }}"
    model = parse(text, step=np.int64(5), window=random(20), length=np.int64(20))
    last = [1] * (dims.count(",") - 1)
    runs = [{"x": random(*shape, *last)} for shape in ((1, 20), (3, 24), (2, 101))]
    assert check(model, *runs, tolerance=LOOSE).report().compiles == 1
    assert_refused(model, runs[0], {"x": random(1, 19, *last)}, "longer than", tolerance=LOOSE)


def test_stft_of_a_complex_signal():
    x, window = random(2, 40, 2), random(16)
    model, feeds = node_model("STFT", x, number(8), Weight(window), onesided=0)
    frames = np.lib.stride_tricks.sliding_window_view(x.view("complex64")[..., 0], 16, 1)[:, ::8]
    expected = np.fft.fft(frames * window)
    (y,) = tvm_session(model).run(None, feeds)
    np.testing.assert_allclose(y.view("complex64")[..., 0], expected, atol=1e-4)
    check(model, feeds, tolerance=LOOSE)
