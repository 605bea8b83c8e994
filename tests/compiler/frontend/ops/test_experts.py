import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.compiler.fuzz.trial import AVX2
from tests.compiler.mixtures import ACTIVATIONS, Mixture
from tests.support import assert_close, check, parse, random, tvm_session


def check_mixture(mixture, *runs, rounds=False, **options):
    """Against ORT and against the NumPy model. A rounded activation may be a level away."""
    tolerance = 2e-3 if rounds else 1e-5
    session = check(mixture.model, *runs, tolerance=tolerance, **options)
    for feeds in runs:
        (y,) = session.run(None, feeds)
        assert_close(y, mixture.expected(feeds, rounds), tolerance=tolerance)
    return session


@pytest.mark.parametrize(
    ("form", "rounds"),
    [
        ({"width": 35, "inner": 21}, False),
        ({"normalize_routing_weights": 1, "has_biases": False, "k": 5}, False),
        ({"bits": 4, "block": 32}, False),
        ({"bits": 4, "block": 16, "has_zeros": True, "accuracy_level": 4, "inner": 48}, True),
        (
            {"bits": 4, "width": 34, "inner": 22, "has_zeros": True, "accuracy_level": 4, "k": 1},
            False,
        ),
        ({"bits": 8, "block": 32}, True),
        ({"bits": 2, "block": 16, "has_mix": True}, False),
    ],
)
def test_any_number_of_tokens_even_if_an_expert_gets_none(form, rounds):
    mixture = Mixture(**form)
    runs = [mixture.feeds(tokens) for tokens in (1, 7, 400)]
    for feeds in runs:
        feeds["logits"][:, 3] = -50
    session = check_mixture(mixture, *runs, rounds=rounds)
    assert [call.strategy for call in session.report().calls].count("grouped by expert") == 3
    assert session.run(None, mixture.feeds(0))[0].shape == (0, mixture.width)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_without_a_gate(activation):
    mixture = Mixture(width=16, inner=16, activation=activation)
    check_mixture(mixture, mixture.feeds(9), target=AVX2)


@pytest.mark.parametrize("bits", [0, 4])
def test_a_tie_goes_to_the_later_expert(bits):
    mixture = Mixture(experts=40, width=16, inner=16, k=3, bits=bits)
    feeds = mixture.feeds(20)
    feeds["logits"] = random(20, 40, dtype="int32", low=0, high=3).astype("float32")
    feeds["logits"][0] = 0
    check_mixture(mixture, feeds)


def test_an_expert_that_is_not_chosen_or_has_no_share_has_no_effect():
    mixture = Mixture(width=16, inner=16, bits=4, has_mix=True, normalize_routing_weights=1)
    bias = next(each for each in mixture.model.graph.initializer if each.name == "b2")
    values = mixture.weights["b2"].copy()
    values[:2] = np.nan
    bias.CopyFrom(numpy_helper.from_array(values, "b2"))
    feeds = mixture.feeds(30)
    feeds["logits"][:, 0], feeds["mix"][:, 1] = -50, 0
    feeds["mix"][:10, 2] *= -1
    feeds["mix"][10] = 0
    assert np.isfinite(check(mixture.model, feeds).run(None, feeds)[0]).all()


def test_a_batch_of_sequences():
    weights = {"w1": random(4, 24, 16), "w2": random(4, 16, 24)}
    text = """g (float[b, s, 16] x, float[t, 4] logits) => (y) {
        y = com.microsoft.MoE<k=2>(x, logits, w1, "", w2) }"""
    check(parse(text, **weights), {"x": random(2, 3, 16), "logits": random(6, 4)})


def test_logits_for_other_tokens_are_refused_and_the_session_goes_on():
    mixture = Mixture(width=16, inner=16)
    session, feeds = tvm_session(mixture.model), mixture.feeds(4)
    with pytest.raises(Exception, match="router_probs"):
        session.run(None, feeds | {"logits": feeds["logits"][:3]})
    assert_close(session.run(None, feeds)[0], mixture.expected(feeds))


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"k": 6}, "k is 6"),
        ({"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ({"bits": 4, "block": 32}, None),
    ],
)
def test_a_form_that_cannot_run_is_left_to_ort_with_its_reason(form, reason):
    mixture = Mixture(**form)
    if reason is None:
        next(a for a in mixture.model.graph.node[0].attribute if a.name == "block_size").i = 16
    (node,) = tvm_session(mixture.model, fallback=True).report().nodes
    assert node.provider != "tvm"
    assert (reason or "fc1_scales") in node.reason


@pytest.mark.parametrize("bits", [0, 4])
def test_float16(bits):
    mixture = Mixture(width=32, inner=32, bits=bits, block=bits * 8)
    for weight in mixture.model.graph.initializer:
        if (values := numpy_helper.to_array(weight)).dtype == np.float32:
            weight.CopyFrom(numpy_helper.from_array(values.astype("float16"), weight.name))
    for info in mixture.model.graph.input:
        info.type.tensor_type.elem_type = TensorProto.FLOAT16
    feeds = {name: x.astype("float16") for name, x in mixture.feeds(9).items()}
    check(mixture.model, feeds, tolerance=3e-3)
