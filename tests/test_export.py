import numpy as np
import onnx
import pytest

from tests.support import assert_close, cpu_session, random, tvm_session
from tvm_ep.export import n_step_gru

STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 6


def weights(layers, directions=1):
    widths = [FEATURES] * directions + [directions * HIDDEN] * (layers - 1) * directions
    ws = [[random(HIDDEN, n) / 2 for n in [width] * 3 + [HIDDEN] * 3] for width in widths]
    return ws, [[random(HIDDEN) for _ in range(6)] for _ in widths]


def step(w, b, x, h):
    reset = 1 / (1 + np.exp(-(w[0] @ x + b[0] + w[3] @ h + b[3])))
    update = 1 / (1 + np.exp(-(w[1] @ x + b[1] + w[4] @ h + b[4])))
    candidate = np.tanh(w[2] @ x + b[2] + reset * (w[5] @ h + b[5]))
    return (1 - update) * candidate + update * h


def equations(ws, bs, directions, xs, hx=None, lengths=(STEPS,) * BATCH):
    hy = np.zeros((len(ws), BATCH, HIDDEN), np.float32) if hx is None else hx.copy()
    for first in range(0, len(ws), directions):
        ys = np.zeros((STEPS, BATCH, directions, HIDDEN), np.float32)
        for direction, row in np.ndindex(directions, BATCH):
            entry = first + direction
            for t in range(lengths[row])[:: -1 if direction else 1]:
                state = step(ws[entry], bs[entry], xs[t, row], hy[entry, row])
                hy[entry, row] = ys[t, row, direction] = state
        xs = ys.reshape(STEPS, BATCH, -1)
    return hy, xs


def check_export(open_session, layers, directions, initial_state, sequence_lengths):
    ws, bs = weights(layers, directions)
    model = n_step_gru(
        ws,
        bs,
        bidirectional=directions == 2,
        initial_state=initial_state,
        sequence_lengths=sequence_lengths,
    )
    onnx.checker.check_model(model, full_check=True)
    feeds = {"xs": random(STEPS, BATCH, FEATURES)}
    if initial_state:
        feeds["hx"] = random(layers * directions, BATCH, HIDDEN)
    if sequence_lengths:
        feeds["lengths"] = np.array([2, STEPS, 1], np.int32)
    results = open_session(model).run(["hy", "ys"], feeds)
    for got, want in zip(results, equations(ws, bs, directions, **feeds), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("sequence_lengths", [False, True])
@pytest.mark.parametrize("initial_state", [False, True])
@pytest.mark.parametrize(("layers", "directions"), [(1, 1), (3, 1), (1, 2), (3, 2)])
def test_the_model_computes_the_equations(layers, directions, initial_state, sequence_lengths):
    check_export(cpu_session, layers, directions, initial_state, sequence_lengths)


@pytest.mark.parametrize("form", [(1, 1, False, False), (2, 2, True, True)], ids=["plain", "full"])
def test_the_model_runs_wholly_on_tvm(form, executor):
    check_export(lambda model: tvm_session(model, executor=executor), *form)


def test_a_matrix_of_the_wrong_shape_is_named_with_its_layer():
    ws, bs = weights(2, directions=2)
    ws[3][1] = random(HIDDEN, HIDDEN)
    with pytest.raises(
        ValueError, match=r"layer 1, backward: ws\[3\]\[1\] .*update.*not \(6, 12\)"
    ):
        n_step_gru(ws, bs, bidirectional=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ws, bs: bs[1].__setitem__(5, random(HIDDEN, 1)), r"layer 1: bs\[1\]\[5\]"),
        (lambda ws, bs: ws[0].__setitem__(0, random(HIDDEN)), r"layer 0: ws\[0\]\[0\]"),
        (lambda ws, bs: ws[1].__setitem__(2, [[1], [2, 3]]), r"ws\[1\]\[2\].*not an array"),
        (lambda ws, bs: ws[1].pop(), r"layer 1: ws\[1\] has 5 arrays"),
        (lambda ws, bs: bs.pop(), "have 2 and 1 entries"),
    ],
)
def test_other_malformed_weights_are_named(spoil, message):
    ws, bs = weights(2)
    spoil(ws, bs)
    with pytest.raises(ValueError, match=message):
        n_step_gru(ws, bs)


def test_both_directions_need_two_entries_for_each_layer():
    with pytest.raises(ValueError, match="two entries for each layer"):
        n_step_gru(*weights(3), bidirectional=True)
