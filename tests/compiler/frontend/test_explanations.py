"""Ordinary inputs need no variant, and one that is needed says why."""

import numpy as np
import pytest

from tests.support import check, parse, random
from tvm_ep.compiler.frontend.explanations import broken_assumption
from tvm_ep.compiler.settings import Settings


@pytest.mark.parametrize(("start", "end"), [(-1, 2**63 - 1), (0, 1), (-2, -1)])
def test_one_row_of_a_free_height_is_broadcast(start, end, empty_cache_dir):
    text = "g (float[b, h, 5] x) => (y) { row = Slice(x, start, end, axes) y = Div(x, row) }"
    model = parse(text, start=[start], end=[end], axes=[1])
    runs = [{"x": random(2, height, 5)} for height in (25, 2, 64)]
    assert check(model, *runs).report().compiles == 1


def test_a_variant_logs_one_warning_with_its_assumption(empty_cache_dir, caplog):
    model = parse("g (float[n, 4] x, float[m, 4] z) => (y) { y = Add(x, z) }")
    check(model, *({"x": random(n, 4), "z": random(m, 4)} for n, m in ((3, 3), (3, 1), (5, 1))))
    (message,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert "'z'.shape[0] == 'x'.shape[0]" in message
    assert "input_shapes" in message


def test_an_assumption_about_a_value_names_its_input():
    model = parse("g (float[n] x, int64[1] shape) => (y) { y = Reshape(x, shape) }")
    example = {"x": random(3), "shape": np.int64([-1])}
    assert "'shape'[0]" in broken_assumption(model, Settings(), example)
