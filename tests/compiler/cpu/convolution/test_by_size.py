"""A convolution with free sizes takes, in each run, the kernel that suits them."""

import pytest

from tests.support import check, parse, random


def strategies_that_ran(session):
    return [call.strategy for call in session.report().calls if call.nanoseconds]


@pytest.mark.parametrize(
    "tail",
    ["y = Identity(c)", "s = Sigmoid(c)  y = Mul(c, s)", "r = Relu(c)  y = GlobalMaxPool(r)"],
)
def test_a_small_image_has_its_channels_last_and_a_large_one_planes(tail, executor):
    model = parse(
        f"""g (float[n, 64, height, width] x) => (y) {{
            c = Conv<group=64, strides=[2, 2], pads=[1, 1, 1, 1]>(x, w, b)  {tail} }}""",
        w=random(64, 1, 3, 3),
        b=random(64),
    )
    for side, taken, other in [(9, "depthwise", "planes"), (90, "planes", "depthwise")]:
        feeds = {"x": random(2, 64, side, side + 1)}
        session = check(model, feeds, profile=True, executor=executor)
        ran = strategies_that_ran(session)
        assert taken in ran and other not in ran
    (planes,) = (call for call in session.report().calls if call.strategy == "planes")
    assert len(planes.nodes) > 1 or "Identity" in tail
