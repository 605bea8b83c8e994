"""The polynomials stay within their error bounds, over the whole range of float32."""

import math

import numpy as np
import pytest

from tests.compiler.fuzz.trial import TARGETS
from tests.support import parse, tvm_session

_erf = np.vectorize(math.erf, otypes=[float])
_SMALLEST = float(np.finfo("float32").tiny)

# The exact function, and the largest relative error. Results below `floor` count as that large.
FUNCTIONS = {
    "Exp": (np.exp, 2e-7, _SMALLEST),
    "Log": (np.log, 3e-7, _SMALLEST),
    "Tanh": (np.tanh, 5e-7, _SMALLEST),
    "Erf": (_erf, 5e-7, _SMALLEST),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3e-7, 1e-30),
    "Softplus": (lambda x: np.logaddexp(x, 0), 4e-7, 1e-30),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 3e-7, _SMALLEST),
    "Atan": (np.arctan, 3e-7, _SMALLEST),
    "Asin": (np.arcsin, 3e-7, _SMALLEST),
    "Acos": (np.arccos, 3e-7, _SMALLEST),
    "Sin": (np.sin, 3e-7, 1e-3),
    "Cos": (np.cos, 3e-7, 1e-3),
}


def arguments():
    """Every 16,001st float, more where the functions bend, and the special values."""
    sweep = np.arange(0, 2**32, 16_001).astype("uint32").view("float32")
    special = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.4, -103.9, -104.1]
    return np.concatenate([sweep, np.linspace(-12, 12, 200_001), special], dtype="float32")


def largest_errors(x, target):
    nodes = " ".join(f"y{name} = {name}(x)" for name in FUNCTIONS)
    outputs = ", ".join(f"float[n] y{name}" for name in FUNCTIONS)
    session = tvm_session(parse(f"g (float[n] x) => ({outputs}) {{ {nodes} }}"), target=target)
    errors = {}
    for name, got in zip(FUNCTIONS, session.run(None, {"x": x}), strict=True):
        exact, _, floor = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            want = exact(x.astype("float64"))
            rounded = want.astype("float32")
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
        errors[name] = (abs(got[finite] - want[finite]) / abs(want[finite]).clip(floor)).max()
    return errors


@pytest.mark.parametrize("target", sorted(set(TARGETS)))
def test_each_function_is_within_its_bound(target):
    errors = largest_errors(arguments(), target)
    assert {name: e for name, e in errors.items() if not e <= FUNCTIONS[name][1]} == {}


@pytest.mark.parametrize("target", sorted(set(TARGETS)))
def test_exp_of_float64_is_within_two_units_of_the_last_place(target):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 709.78, 709.79, -745.1, -745.2, 1e-300]
    x = np.concatenate([np.linspace(-750, 715, 100_001), special])
    session = tvm_session(parse("g (double[n] x) => (y) { y = Exp(x) }"), target=target)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], np.exp(x), 4.5e-16, 5e-324)
