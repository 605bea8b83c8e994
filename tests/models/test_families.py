"""The families of chat models, as onnxruntime-genai's builder makes them."""

import numpy as np
import onnx
import pytest

from benchmarks import families, generation
from tests.support import assert_close, cpu_session, tvm_session

pytestmark = pytest.mark.models
# A token, a batch of prompts, and tokens on either side of the length at which Phi changes tables.
SHAPES = [(1, 1, 128), (2, 37, 0), (1, 2, 4094), (1, 1, 4200)]
OWN_SHAPES = {
    # Rounding sends a few tokens to other experts, which in a short prompt decides the distance.
    "gptoss": [(1, 1, 128), (1, 128, 0), (2, 1, 300)],
    # In a prompt a last bit flips a few levels of the cache, and that grows to 1e-3 of the logits.
    "qwen3_kv8": [(1, 1, 128), (2, 1, 300), (1, 1, 4096)],
}


def without_rounding(path, out):
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in [each for each in node.attribute if each.name == "accuracy_level"]:
            node.attribute.remove(attribute)
    onnx.save(model, out, save_as_external_data=True)
    return str(out)


@pytest.mark.parametrize("family", ["qwen35", "phi4", "llama", "gptoss", "qwen3_kv8"])
def test_one_partition_and_one_compile_give_orts_answers(family, tmp_path):
    name = f"{family}_decode"
    models = (
        without_rounding(families.path(name), tmp_path / "exact.onnx"),
        str(families.path(name)),
    )
    sessions = [make(model) for model in models for make in (cpu_session, tvm_session)]
    for shape in OWN_SHAPES.get(family, SHAPES):
        feeds = families.tokens(name, *shape)
        exact, ours_exact, theirs, ours = (session.run(None, feeds) for session in sessions)
        for got, want in zip(ours_exact, exact, strict=True):
            if want.dtype == np.int8:  # A last bit can flip a level of the cache.
                assert abs(got.astype(int) - want).sum() <= 2
            else:
                assert_close(got, want, tolerance=1e-4)
        assert np.linalg.norm(ours[0] - exact[0]) <= 1.1 * np.linalg.norm(theirs[0] - exact[0])
    report = sessions[-1].report()
    assert (report.partitions, report.compiles + report.cache_hits) == (1, 1)


@pytest.mark.parametrize("family", ["qwen35", "gptoss"])
def test_a_hybrid_and_a_mixture_write_the_greedy_tokens_of_the_cpu_provider(family, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    folder = families.folder(family)
    (tmp_path / "genai_config.json").write_text((folder / "genai_config.json").read_text())
    without_rounding(folder / "model.onnx", tmp_path / "model.onnx")
    theirs, ours = (generation.load(tmp_path, 2, options) for options in (None, {}))
    prompt = np.random.default_rng(0).integers(256, 10000, 40).astype(np.int32)
    expected, actual = (generation.generate(model, prompt, 24, 128)[0] for model in (theirs, ours))
    assert actual == expected
    assert len(set(actual)) > 5
