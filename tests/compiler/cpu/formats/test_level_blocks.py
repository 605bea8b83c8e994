"""Scales are held in float16 wherever that loses nothing, and nowhere else."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.compiler.blocked_weights import n_bits
from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.support import assert_close, random, tvm_session
from tvm_ep.compiler.cpu.formats.level_blocks import LevelBlocks
from tvm_ep.runtime.weights import unpacking


@pytest.fixture
def packed(monkeypatch, empty_cache_dir):
    """The type of the footer, and the recipe, of each matrix that is packed."""
    found, pack = [], LevelBlocks.pack_levels

    def spy(self, weights, width):
        panels = pack(self, weights, width)
        found.append((self.footer, panels.recipe))
        return panels

    monkeypatch.setattr(LevelBlocks, "pack_levels", spy)
    return found


@pytest.mark.parametrize(
    ("zeros", "level", "target", "footer"),
    [
        ("none", 4, "", "float16"),
        ("codes", 4, AVX2, "float16"),
        ("codes", 0, "", "float16"),
        ("float", 0, "", "float32"),
        *([("none", 4, SSE2, "float32")] if SSE2 else []),
    ],
)
def test_exact_scales_shrink_and_can_be_recovered(zeros, level, target, footer, packed):
    model, expected = n_bits(96, 40, 4, 32, zeros, level, "float16")
    session = tvm_session(model, target=target)
    for a in (random(1, 96), random(20, 96)):
        assert_close(session.run(None, {"x0": a})[0], expected(a), tolerance=1e-5)
    ((found, recipe),) = packed
    assert found == footer
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    for name in ("x1", "x2"):
        recovered = unpacking.recover(name, recipe, recipe.make(weights))
        np.testing.assert_array_equal(recovered, weights[name])


@pytest.mark.parametrize("last", [1 + 2.0**-11, 2.0**-25, 1e5, np.nan])
def test_one_inexact_scale_keeps_all_in_float32_even_after_an_exact_twin(last, packed):
    model, _ = n_bits(96, 40, 4, 32, "none", 0, "float16")
    tvm_session(model)
    stored = next(each for each in model.graph.initializer if each.name == "x2")
    scales = numpy_helper.to_array(stored).copy()
    scales[-1, -1] = last
    stored.CopyFrom(numpy_helper.from_array(scales, "x2"))
    tvm_session(model)
    assert [footer for footer, _ in packed] == ["float16", "float32"]
