"""Recurrent layers: their options, their memory and long sequences."""

import numpy as np
import pytest

from tests.compiler.refusals import assert_refused
from tests.support import Weight, check, check_node, node_model, parse, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op_type, features, units, directions=1):
    width = GATES[op_type] * units
    shapes = (width, features), (width, units), (2 * width,)
    return [Weight(random(directions, *shape, low=-0.3, high=0.3)) for shape in shapes]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("GRU", {"linear_before_reset": 0, "clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {}),
        ("RNN", {"activations": ["Tanh", "Relu"]}),
    ],
)
def test_both_directions_over_ragged_sequences(op_type, attributes, executor):
    operands = [random(6, 3, 5), *weights(op_type, 5, 19, 2), np.int32([6, 1, 4]), random(2, 3, 19)]
    operands += [random(2, 3, 19), Weight(random(2, 57))] if op_type == "LSTM" else []
    node = {"hidden_size": 19, "direction": "bidirectional", "outputs": 2 + (op_type == "LSTM")}
    check_node(
        op_type, *operands, symbolic=True, options={"executor": executor}, **node, **attributes
    )


def test_saturated_gates_stay_finite():
    check_node("GRU", 500 * random(4, 2, 5), *weights("GRU", 5, 7), hidden_size=7)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_sequence_length_that_cannot_be_is_refused(length, executor):
    operands = random(4, 2, 5), *weights("GRU", 5, 7), np.int32([4, 2])
    model, feeds = node_model("GRU", *operands, hidden_size=7)
    message = f"GRU node 'gru': sequence_lens holds {length}"
    assert_refused(model, feeds, {"x4": np.int32([4, length])}, message, executor=executor)


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_ten_thousand_steps_need_no_recompile_and_do_not_drift(op_type, empty_cache_dir):
    operands = random(3, 1, 8), *weights(op_type, 8, 32)
    model, feeds = node_model(op_type, *operands, hidden_size=32, symbolic=True)
    assert check(model, feeds, {"x0": random(10_000, 1, 8)}).report().compiles == 1


def stack(layers):
    lines = [
        f"y{i} = GRU<hidden_size=16>(x{i}, w{i}, r{i})  x{i + 1} = Squeeze(y{i}, axis)"
        for i in range(layers)
    ]
    matrices = {f"{name}{i}": random(1, 48, 16) / 4 for name in "wr" for i in range(layers)}
    text = f"g (float[t, n, 16] x0) => (x{layers}) {{ {' '.join(lines)} }}"
    return parse(text, axis=np.array([1]), **matrices)


def test_eight_layers_need_no_more_memory_than_two(executor):
    feeds = {"x0": random(20, 4, 16)}
    two, eight = (check(stack(n), feeds, executor=executor).report() for n in (2, 8))
    assert 0 < eight.layer_scope_bytes <= two.layer_scope_bytes
    assert eight.arena_bytes < eight.bytes_without_reuse / 2
