"""When an output counts as right, for the tests and for a folder of cases."""

import numpy as np


def assert_close(got, want, *, exact=False, tolerance=None, name=""):
    """Shapes, types, integers, and the places of NaN and infinity must be equal.

    A float may be off by 1e-4 of itself plus 1e-5 of the largest value (1e-2 of each in float16).
    `tolerance` replaces both factors.
    """
    got, want = np.asarray(got), np.asarray(want)
    if want.dtype.kind in "OU":
        got, want = got.astype(object), want.astype(object)
    kinds = f"{name}: got {got.dtype}{list(got.shape)}, wanted {want.dtype}{list(want.shape)}"
    assert (got.shape, got.dtype) == (want.shape, want.dtype), kinds
    if exact or want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, err_msg=name)
        return
    relative, of_largest = (1e-2, 1e-2) if want.dtype == np.float16 else (1e-4, 1e-5)
    if tolerance is not None:
        relative = of_largest = tolerance
    got, want = got.astype(np.float64), want.astype(np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=relative, atol=of_largest * largest, err_msg=name)
