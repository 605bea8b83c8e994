"""Inputs that are not Gaussian, and a bound on each result from the terms that it sums.

Gaussian inputs and a tolerance of the largest output hide an error that is huge beside a small
result. So draw each of `DISTRIBUTIONS`, and hold each element to its own bound:

model, feeds = node_model("MatMul", draw("fill", 9, 40), Weight(draw("whole", 40, 8)))
check_terms(model, feeds)
"""

import copy

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support import cpu_session, next_generator, tvm_session

RELATIVE_TO_TERMS = 2e-5
"""How far a float32 sum of products may err, as a share of the sum of its terms' magnitudes."""
_EXACT_BELOW = 2**24
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def _patches(rng, shape, share):
    """True in one box, which spans about `share` of each axis, and at a few other places."""
    chosen = np.array(rng.random(shape) < 0.002)
    box = []
    for axis, size in enumerate(shape):
        spans_all = axis < len(shape) - 2  # A hole in an image is in every channel.
        length = size if spans_all else max(1, round(size * share))
        start = rng.integers(0, max(size - length, 0) + 1)
        box.append(slice(start, start + length))
    chosen[tuple(box)] = True
    return chosen


def _normal(rng, shape):
    return rng.standard_normal(shape)


def _mask(rng, shape):
    return np.where(_patches(rng, shape, 0.6), 0.0, 1.0)


def _holes(rng, shape):
    return np.where(_patches(rng, shape, 0.6), 0.0, rng.standard_normal(shape))


def _sparse(rng, shape):
    return np.where(rng.random(shape) < 0.05, rng.standard_normal(shape), 0.0)


def _whole(rng, shape):
    return rng.integers(-9, 10, shape)


def _fill(rng, shape):
    value = rng.choice([1e20, -1e9, -9999.0])
    return np.where(_patches(rng, shape, 0.2), value, rng.standard_normal(shape))


def _large_mean(rng, shape):
    return rng.choice([-300.0, 1e3, 1e4]) + rng.standard_normal(shape)


def _outlier_channels(rng, shape):
    """Channels are the last axis of a matrix or of tokens, and the second of an image."""
    values = rng.standard_normal(shape)
    if np.size(values) and shape:
        channels = np.moveaxis(values, 1 if len(shape) > 3 else -1, 0)
        channels[rng.integers(0, len(channels), 1 + len(channels) // 64)] *= 1e4
    return values


def _signed_zeros(rng, shape):
    return rng.choice([0.0, -0.0, 0.0, -0.0, 1.0, -1.0], shape)


DISTRIBUTIONS = {
    "normal": _normal,
    "mask": _mask,
    "holes": _holes,
    "sparse": _sparse,
    "whole": _whole,
    "fill": _fill,
    "large_mean": _large_mean,
    "outlier_channels": _outlier_channels,
    "signed_zeros": _signed_zeros,
}


def draw(distribution, *shape, dtype="float32", rng=None):
    """An array from one of `DISTRIBUTIONS`. Without `rng`, a test gets the same on every run."""
    return np.asarray(DISTRIBUTIONS[distribution](rng or next_generator(), shape)).astype(dtype)


def in_float64(model, feeds, change=lambda values: values):
    """The outputs by ONNX's reference, with `change` applied to each float input and weight."""

    def widen(values):
        return change(values.astype(np.float64)) if values.dtype.kind == "f" else values

    model = copy.deepcopy(model)
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(widen(numpy_helper.to_array(weight)), weight.name))
    for info in model.graph.input:
        if feeds[info.name].dtype.kind == "f":
            info.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return ReferenceEvaluator(model).run(None, {name: widen(x) for name, x in feeds.items()})


def assert_within_terms(
    got, exact, magnitudes, *, peer=None, whole=False, relative=RELATIVE_TO_TERMS, name=""
):
    """Each element errs by at most `relative` of its `magnitudes`, or by twice the `peer`'s error.

    `magnitudes` holds, for each element, the sum of the magnitudes of its terms. If the terms are
    `whole` numbers, an element whose magnitudes sum to less than 2^24 must be exact.
    """
    assert got.shape == exact.shape, f"{name}: shape {got.shape}, and not {exact.shape}"
    allowed = relative * magnitudes + np.where(magnitudes > 0, _SMALLEST_NORMAL, 0)
    if peer is not None:
        allowed = np.fmax(allowed, 2 * np.abs(peer - exact))
    if whole:
        allowed = np.where(magnitudes < _EXACT_BELOW, 0, allowed)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (got == exact.astype(got.dtype)) | (np.isnan(got) & np.isnan(exact))
        wrong = ~same & ~(np.abs(got - exact) <= allowed)
    if wrong.any():
        at = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} elements break their bound. At {at} it is "
            f"{got[at]!r} and not {exact[at]!r}, where {allowed[at]:.3g} is allowed"
        )


def check_terms(model, *runs, relative=RELATIVE_TO_TERMS, **provider_options):
    """Runs a model of sums and products on TVM, and holds each element to its own terms' bound.

    The model must not subtract or negate, so that it sums its terms' magnitudes when it is given
    its inputs' magnitudes. Returns the TVM session.
    """
    assert runs, "check_terms() needs at least one dict of feeds"
    reference, session = cpu_session(model), tvm_session(model, **provider_options)
    weights = [numpy_helper.to_array(weight) for weight in model.graph.initializer]
    for feeds in runs:
        whole = all((x == np.round(x)).all() for x in (*weights, *feeds.values()))
        results = zip(
            model.graph.output,
            session.run(None, feeds),
            in_float64(model, feeds),
            in_float64(model, feeds, np.abs),
            reference.run(None, feeds),
            strict=True,
        )
        for output, got, exact, magnitudes, peer in results:
            assert_within_terms(
                got, exact, magnitudes, peer=peer, whole=whole, relative=relative, name=output.name
            )
    return session
