"""The corners of convolutions, pools and Resize."""

import numpy as np
import pytest

from tests.compiler.channel_orders import ORDERS, channels
from tests.compiler.refusals import assert_refused
from tests.compiler.several_nodes import each
from tests.support import Weight, check, check_node, node_model, parse, random


@pytest.fixture(params=ORDERS)
def in_either_order(request, empty_cache_dir):
    with channels(request.param):
        yield


def images(*sizes, channels=6):
    return [{"x": random(2, channels, *size)} for size in sizes]


def test_convolutions_with_groups_dilation_and_uneven_padding(in_either_order):
    nodes = [
        "Conv<group=3, dilations=[2, 1], strides=[1, 2], pads=[0, 1, 2, 3]>(x, grouped)",
        "Conv<group=6, pads=[1, 1, 1, 1]>(x, doubled)",
        'Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, plain)',
        'Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(x, plain)',
    ]
    weights = {"grouped": (9, 2, 3, 2), "doubled": (12, 1, 3, 3), "plain": (5, 6, 2, 3)}
    model = each("float[n, 6, h, w] x", nodes, **{k: random(*v) for k, v in weights.items()})
    check(model, *images((7, 8), (10, 5)))


def test_transposed_convolutions_with_output_padding_and_automatic_padding(in_either_order):
    nodes = [
        "ConvTranspose<strides=[3, 2], output_padding=[2, 1], pads=[1, 0, 0, 2]>(x, k)",
        "ConvTranspose<strides=[2, 1], dilations=[2, 2]>(x, k)",
        'ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 2]>(x, k)',
    ]
    check(each("float[n, 6, h, w] x", nodes, k=random(6, 5, 3, 3)), *images((4, 5), (1, 2)))


def test_a_kernel_larger_than_the_image_is_refused():
    model, feeds = node_model("Conv", random(1, 2, 5), Weight(random(3, 2, 4)), symbolic=True)
    assert_refused(model, feeds, {"x0": random(1, 2, 3)}, "'conv': the kernel is larger")


def test_pools_with_ceil_mode_and_padding():
    shape = "kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1"
    nodes = [f"MaxPool<{shape}>(x)"]
    nodes += [f"AveragePool<{shape}, count_include_pad={i}>(x)" for i in (0, 1)]
    check(each("float[n, 6, h, w] x", nodes), *images((6, 7), (5, 4)))
    check_node("MaxPool", -abs(random(1, 2, 5, 5)), kernel_shape=[2, 2], pads=[1] * 4, outputs=2)


@pytest.mark.parametrize("opset", [11, 19])
def test_a_pool_larger_than_the_image_leaves_one_window_or_none(opset):
    attributes = {"kernel_shape": [5], "strides": [2], "count_include_pad": 1}
    model, feeds = node_model(
        "AveragePool", random(1, 2, 9), opset=opset, symbolic=True, **attributes
    )
    check(model, feeds, *({"x0": random(1, 2, size)} for size in (4, 3, 2)))


def test_nearest_resize_rounds_ties_by_its_mode():
    modes = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    nodes = [f'Resize<nearest_mode="{mode}">(x, "", scales)' for mode in modes]
    model = each("float[2, 6, 8, 7] x", nodes, scales=np.float32([1, 1, 0.5, 1.7]))
    check(model, *images((8, 7)), exact=True)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_nearest_resize_that_repeats_or_skips(coordinates):
    attribute = f'coordinate_transformation_mode="{coordinates}"'
    nodes = [
        f'Resize<nearest_mode="{mode}", {attribute}>(x, "", {by})'
        for mode in ("round_prefer_floor", "round_prefer_ceil", "floor")
        for by in ("up", "down")
    ]
    scales = {"up": np.float32([1, 1, 3, 2]), "down": np.float32([1, 1, 0.25, 0.5])}
    check(each("float[2, 6, h, w] x", nodes, **scales), *images((9, 37), (4, 2)), exact=True)


def test_linear_and_cubic_resize_in_each_coordinate_mode():
    nodes = [
        f'Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, "", scales)'
        for mode in ("linear", "cubic")
        for coordinates in ("half_pixel", "align_corners", "asymmetric")
    ]
    model = each("float[n, 6, h, w] x", nodes, scales=np.float32([1, 1, 0.75, 2.5]))
    check(model, *images((6, 5), (9, 3)))


@pytest.mark.parametrize(
    "scales", [[1, 1, 0.75, 0.125], [1, 1, 0.125, 0.125], [1, 0.5, 0.125, 1], [1, 1, 2, 0.125]]
)
def test_linear_resize_that_shrinks_steeply(scales):
    nodes = [
        f'Resize<mode="linear", coordinate_transformation_mode="{coordinates}">(x, "", scales)'
        for coordinates in ("half_pixel", "align_corners", "asymmetric")
    ]
    model = each("float[n, 6, h, w] x", nodes, scales=np.float32(scales))
    check(model, *images((40, 150), (9, 11)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_an_axis_that_keeps_its_size_is_not_cropped(mode):
    region = Weight(np.float32([0, 0, 0, 0.5, 1, 1, 1, 1]))
    crop = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize"}
    check_node("Resize", random(1, 1, 2, 4), region, None, [1, 1, 3, 4], **crop)


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 2, 3, 0]])
def test_a_transposed_convolution_of_few_filters(pads, in_either_order):
    x, w = random(2, 9, 5, 7), Weight(random(9, 2, 4, 6))
    check_node("ConvTranspose", x, w, strides=[2, 3], pads=pads, output_padding=[1, 0])


def test_pytorchs_group_normalisation_after_a_convolution():
    model = parse(
        """g (float[n, 8, h, w] x) => (y) {
            image = Conv(x, filters)  shape = Shape(image)  groups = Reshape(image, split)
            normed = InstanceNormalization(groups, scale, bias)  y = Reshape(normed, shape) }""",
        filters=random(12, 8, 1, 1),
        split=[0, 3, -1],
        scale=random(3),
        bias=random(3),
    )
    check(model, {"x": random(2, 8, 5, 7)}, {"x": random(1, 8, 33, 2)})


def test_a_symmetric_coordinate_that_is_almost_whole_is_rounded_as_in_ort():
    attributes = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "floor"}
    for length in (17, 23, 35):
        check_node("Resize", random(3, 5), None, None, [3, length], exact=True, **attributes)


def test_same_padding_that_would_be_negative_is_left_to_ort():
    model = parse(
        """g (float[1, 32, 64, 64] x) => (y) {
            a = Tanh(x)
            y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[1, 1], strides=[4, 4]>(a) }"""
    )
    check(model, {"x": random(1, 32, 64, 64)}, on_cpu=["AveragePool"])


@pytest.mark.parametrize("symbolic", [False, True])
def test_antialiasing_skips_an_axis_that_keeps_its_length(symbolic):
    scales = Weight(np.float32([1.5, 1.25]))
    check_node("Resize", random(5, 3), None, scales, mode="linear", antialias=1, symbolic=symbolic)
