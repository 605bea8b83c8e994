"""The benchmark models give ORT's answers. Each is downloaded or exported on first use."""

import numpy as np
import pytest

from benchmarks import placement, results, zoo
from benchmarks.zoo.inputs import kv_names
from tvm_ep.measure import sessions
from tvm_ep.measure.accuracy import relative_error, rms_error

pytestmark = pytest.mark.models

WHOLLY_ON_TVM = {"minilm", "resnet50", "gru", "lstm"}


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_model_is_right_at_both_shapes_and_runs_on_tvm(name, executor):
    path, options = zoo.path(name), {"executor": executor}
    reference, session = sessions.on_cpu(path), sessions.on_tvm(path, 2, options)
    for alt in (False, True):
        feeds = zoo.feeds(name, alt)
        got, want = session.run(None, feeds), reference.run(None, feeds)
        if twin := zoo.MODELS[name].twin:
            exact = sessions.on_cpu(zoo.path(twin)).run(None, feeds)
            assert rms_error(got, exact) <= results.TWIN_LIMIT * rms_error(want, exact)
        else:
            assert relative_error(got, want) <= zoo.MODELS[name].tolerance
    if session.report().fallbacks:
        assert name not in WHOLLY_ON_TVM, str(session.report())
        assert placement.share_on_tvm(path, zoo.feeds(name), options) >= 0.9


def generate(session, logits, cache, count):
    """Greedy decoding, one token a run."""
    tokens = []
    for _ in range(count):
        tokens.append(int(logits[0, -1].argmax()))
        past = cache[0].shape[2]
        feeds = dict(zip(kv_names("past_key_values"), cache, strict=True))
        feeds["input_ids"] = np.array([tokens[-1:]])
        feeds["position_ids"] = np.array([[past]])
        feeds["attention_mask"] = np.ones((1, past + 1), np.int64)
        logits, *cache = session.run(None, feeds)
    return tokens


def test_gpt2_picks_the_same_64_tokens_as_ort_with_no_recompile(executor):
    prompt = np.array([[464, 3139, 286, 4881, 318, 257, 1748, 810]])
    feeds = {
        "input_ids": prompt,
        "attention_mask": np.ones_like(prompt),
        "position_ids": np.arange(prompt.size)[None],
    }
    logits, *cache = sessions.on_cpu(zoo.path("gpt2_prefill")).run(None, feeds)
    want = generate(sessions.on_cpu(zoo.path("gpt2_decode")), logits, cache, 64)

    session = sessions.on_tvm(zoo.path("gpt2_decode"), 2, {"executor": executor})
    before = session.report()
    assert generate(session, logits, cache, 64) == want
    after = session.report()
    assert (after.compiles, after.cache_hits) == (before.compiles, before.cache_hits)
    assert {node.provider for node in after.nodes if node.op_type in ("MatMul", "Gemm")} == {"tvm"}
