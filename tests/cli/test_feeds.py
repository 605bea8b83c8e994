import numpy as np
import pytest

from tests.support import random
from tvm_ep.cli.feeds import make_feed_sets, make_feeds, parse_shape
from tvm_ep.cli.signature import read_inputs
from tvm_ep.errors import InvalidInputError


@pytest.fixture
def inputs(model):
    return read_inputs(model)


def shapes_of(feeds):
    return [value.shape for value in feeds.values()]


@pytest.mark.parametrize(
    "text",
    ["1x3x224", "1,3,224", "[1 3 224]", "(1, 3, 224,)", " 1 X 3 X 224 ", "1\u00d73\u00d7224"],
)
def test_a_shape_may_be_typed_in_any_usual_way(text):
    assert parse_shape(text) == (1, 3, 224)


def test_empty_brackets_are_a_scalar():
    assert parse_shape("[]") == ()


@pytest.mark.parametrize("shape", ["x=7x32", "skip=7,48", "rows=7"])
def test_a_named_dimension_carries_over_to_the_other_inputs(inputs, shape):
    assert shapes_of(make_feeds(inputs, [shape], None)) == [(7, 32), (7, 48)]


def test_a_name_given_twice_makes_two_sets(inputs):
    sets = make_feed_sets(inputs, ["x=1x32", "x=9x32"], None)
    assert [shapes_of(feeds) for feeds in sets] == [[(1, 32), (1, 48)], [(9, 32), (9, 48)]]


def test_files_and_made_up_inputs_mix(inputs, tmp_path):
    np.save(tmp_path / "a=b.npy", x := random(3, 32))
    feeds = make_feeds(inputs, ["skip=3x48"], [f"x={tmp_path}/a=b.npy"])
    np.testing.assert_array_equal(feeds["x"], x)
    assert (feeds["skip"].shape, feeds["skip"].dtype) == ((3, 48), np.float32)


def test_the_only_input_needs_no_name(inputs, tmp_path):
    np.save(tmp_path / "a.npy", random(3, 32))
    only = {"x": inputs["x"]}
    assert shapes_of(make_feeds(only, None, [f"{tmp_path}/a.npy"])) == [(3, 32)]
    assert shapes_of(make_feeds(only, ["4x32"], None)) == [(4, 32)]


@pytest.mark.parametrize("dtype", ["float64", "float16", ">f4", "int64"])
def test_numbers_of_another_type_are_cast_with_a_warning(inputs, tmp_path, caplog, dtype):
    np.save(tmp_path / "a.npy", x := random(3, 32, dtype=dtype))
    feed = make_feeds({"x": inputs["x"]}, None, [f"{tmp_path}/a.npy"])["x"]
    np.testing.assert_array_equal(feed, x.astype("float32"), strict=True)
    assert "a.npy: cast 'x' from" in caplog.text


def test_a_cast_that_would_change_the_values_is_refused(inputs, tmp_path):
    np.save(tmp_path / "a.npy", np.full((3, 32), 1e300))
    with pytest.raises(InvalidInputError, match="'x' is float64, but must be float32"):
        make_feeds({"x": inputs["x"]}, None, [f"{tmp_path}/a.npy"])
