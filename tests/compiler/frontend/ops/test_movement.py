"""Shapes that are special, that do not fit, or that come from data."""

import numpy as np
import pytest

from tests.compiler.refusals import assert_refused
from tests.compiler.several_nodes import each
from tests.support import check, check_node, node_model, parse, random

HIGHEST, LOWEST = 2**63 - 1, -(2**63)
X = np.arange(12, dtype="float32").reshape(3, 4)


def test_reshape_copies_a_zero_and_infers_a_minus_one():
    model = parse("g (float[n, m, 2] x, int64[2] to) => (y) { y = Reshape(x, to) }")
    runs = [((3, 4), [0, -1]), ((0, 4), [-1, 2]), ((0, 4), [-1, 0]), ((3, 4), [-1, 8])]
    feeds = [{"x": random(*shape, 2), "to": np.array(to)} for shape, to in runs]
    session = check(model, *feeds)
    check_node("Reshape", random(0, 4), [4, 0], allowzero=1, symbolic=True)
    (y,) = session.run(None, {"x": random(0, 4, 2), "to": np.array([0, -1])})
    assert y.shape == (0, 8)  # ORT refuses an empty batch here


def test_slice_clamps_any_bounds_in_both_directions():
    nodes = ["Slice(x, start, end)", "Slice(x, start, end, axis, back)"]
    model = each("float[n] x, int64[1] start, int64[1] end", nodes, axis=[0], back=[-2])
    bounds = (LOWEST, -9, -2, 0, 3, 2**31 - 1, HIGHEST)
    feeds = [{"start": np.array([a]), "end": np.array([b])} for a in bounds for b in bounds]
    check(model, *(run | {"x": X.ravel()[:n]} for run in feeds for n in (7, 0)), exact=True)


def test_pad_in_every_mode_and_an_uneven_split():
    nodes = [f'Pad<mode="{mode}">(x, pads)' for mode in ("constant", "edge", "reflect", "wrap")]
    check(each("float[n, m] x", nodes, pads=[2, 0, 1, 3]), {"x": X}, exact=True)
    check_node("Split", random(7), outputs=3, num_outputs=3, symbolic=True)


def test_concat_ignores_the_other_sizes_of_an_empty_piece():
    model, feeds = node_model("Concat", random(3, 2), random(3, 4), symbolic=True, axis=1)
    check(model, feeds, feeds | {"x0": random(1, 0)}, feeds | {"x1": random(0, 0)})


def test_a_size_that_is_negative_for_short_inputs_is_not_taken_for_a_minus_one():
    model = parse(
        """g (float[n, 6] x) => (y) {
            length = Shape<end=1>(x)  shorter = Sub(length, margin)  cut = Slice(x, zero, shorter)
            flipped = Concat<axis=0>(rest, shorter)  y = Reshape(cut, flipped) }""",
        margin=[400],
        zero=[0],
        rest=[-1],
    )
    check(model, {"x": random(405, 6)})


def test_squeeze_keeps_the_other_axes_of_size_one():
    check_node("Squeeze", random(1, 1, 3, 1), [1], symbolic=True)


@pytest.mark.parametrize(
    ("op_type", "good", "bad"),
    [
        ("Reshape", [2, 6], [5, -1]),
        ("Reshape", [2, 6], [2**62 + 3, 4]),  # the product wraps around to 12
        ("Expand", [1, 1, 3, 4], [2**32, 2**32, 3, 4]),
        ("Expand", [3, 4], [LOWEST, 4]),
        ("Tile", [1, 2], [1, 2**62]),
        ("Pad", [0, 1, 0, 1], [0, HIGHEST, 0, HIGHEST]),
        ("Pad", [0, 1, 0, 1], [0, -3, 0, -3]),
    ],
)
def test_sizes_from_data_that_cannot_be_are_refused(op_type, good, bad, executor):
    model, feeds = node_model(op_type, X, np.array(good))
    message = f"{op_type} node '{op_type.lower()}'"
    assert_refused(model, feeds, {"x1": np.array(bad)}, message, executor=executor)


@pytest.mark.parametrize("bad", [(LOWEST, HIGHEST, 1), (0, 5, 0), (0, 5, LOWEST)])
def test_a_range_that_cannot_be_is_refused(bad):
    model, feeds = node_model("Range", *map(np.array, (1, 9, 2)))
    assert_refused(model, feeds, dict(zip(feeds, map(np.array, bad), strict=True)), "'range'")


@pytest.mark.parametrize("op_type", ["MatMul", "Add", "Concat"])
def test_sizes_that_do_not_fit_name_their_node(op_type, executor):
    attributes = {"axis": 1} if op_type == "Concat" else {}
    model, feeds = node_model(op_type, random(4, 4), random(4, 4), symbolic=True, **attributes)
    message = f"{op_type} node '{op_type.lower()}'.*differ"
    assert_refused(model, feeds, {"x1": random(3, 4)}, message, executor=executor)
