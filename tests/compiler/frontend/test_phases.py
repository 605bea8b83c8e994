"""A Fourier transform whose phase is taken stays with ORT, and any other runs on TVM."""

import numpy as np
import pytest

from tests.support import check, parse, random
from tvm_ep.compiler.frontend.phases import transforms_before_a_phase

TRANSFORMS = {"STFT": 'STFT(x, hop, "", length)', "DFT": "DFT<onesided=1>(x, length)"}
WEIGHTS = {"hop": 5, "length": 20, "first": 0, "second": 1, "zero": np.float32(0)}
ATAN2 = """ratio = Div(imag, real) angle = Atan(ratio) up = Greater(imag, zero)
    left = Less(real, zero) other = Neg(pi) turn = Where(up, pi, other)
    shifted = Add(angle, turn) y = Where(left, shifted, angle)"""
POWER = "a = Mul(real, real) b = Mul(imag, imag) power = Add(a, b)"


def model_of(transform, rest):
    parts = "real = Gather<axis=-1>(bins, first) imag = Gather<axis=-1>(bins, second)"
    text = f"g (float[1, n, 1] x) => (y) {{ bins = {TRANSFORMS[transform]} {parts} {rest} }}"
    return parse(text, pi=np.float32(np.pi), **WEIGHTS)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_phase_of_a_negative_mean_has_orts_sign(transform):
    x = random(1, 200, 1) * np.float32(0.003) - np.float32(0.03)
    length = 200 if transform == "STFT" else 20
    check(model_of(transform, ATAN2), {"x": x[:, :length]}, on_cpu=[transform])


def test_a_transform_of_which_only_the_power_is_compared_runs_on_tvm():
    model = model_of("STFT", f"{POWER} loud = Greater(power, zero) y = Where(loud, power, zero)")
    check(model, {"x": random(1, 50, 1)}, on_cpu=[], tolerance=1e-3)


@pytest.mark.parametrize(
    "rest",
    [
        "y = Sign(imag)",
        "cross = Mul(real, imag) y = GreaterOrEqual(cross, zero)",
        f"{POWER} size = Sqrt(power) cosine = Div(real, size) y = Acos(cosine)",
        """y = If<then_branch = a () => (p) { p = Atan(imag) },
            else_branch = b () => (q) { q = Neg(real) }>(x)""",
    ],
)
def test_other_spellings_of_a_phase_are_found(rest):
    assert transforms_before_a_phase(model_of("STFT", rest).graph) == {0}
