"""A node that is claimed at a free size refuses no inputs that ORT's own kernel takes."""

import contextlib

import numpy as np
import pytest

from tests.compiler.frontend.other_sizes import refusals, runs_on_ort, with_free_sizes
from tests.support import check, check_node, node_model, random
from tvm_ep.measure.worker import Worker, WorkerLostError

ORT = {"domain": "com.microsoft"}


def ones(*shapes, dtype="float32"):
    return [np.ones(shape, dtype) for shape in shapes]


NODES = {
    "MatMulNBits": (
        [*ones((2, 32)), *ones((4, 2, 8), dtype="uint8"), *ones((4, 2))],
        {"K": 32, "N": 4, "block_size": 16, **ORT},
    ),
    "GatherBlockQuantized": (
        [*ones((3, 16), dtype="uint8"), np.int64([0, 1]), *ones((3, 2))],
        {"block_size": 16, **ORT},
    ),
    "GroupQueryAttention": (
        [*ones((1, 2, 16), *[(1, 2, 8)] * 2, *[(1, 1, 5, 8)] * 2), np.int32([4]), np.int32(5)],
        {"num_heads": 2, "kv_num_heads": 1, "outputs": 3, **ORT},
    ),
    "RotaryEmbedding": (
        [*ones((1, 3, 32)), *ones((1, 3), dtype="int64"), *ones((9, 4), (9, 4))],
        {"num_heads": 2, "rotary_embedding_dim": 8, **ORT},
    ),
    "SkipLayerNormalization": (ones((2, 3, 4), (2, 3, 4), (4,)), ORT),
    "MatMulIntegerToFloat": (
        [*ones((2, 4), (4, 3), dtype="uint8"), *ones((3,), (1,)), None, None, *ones((3,))],
        ORT,
    ),
    "DequantizeLinear": ([*ones((2, 3), dtype="uint8"), *ones((3,))], {}),
    "QuantizeLinear": ([*ones((2, 3), (3,)), *ones((3,), dtype="uint8")], {}),
    "GatherND": ([*ones((2, 3)), *ones((2, 1), dtype="int64")], {"batch_dims": 1}),
    "GroupNormalization": (ones((2, 4, 3), (4,), (4,)), {"num_groups": 2}),
    "Hardmax": (ones((2, 3)), {}),
}


@pytest.fixture(scope="module")
def worker():
    with Worker() as process:
        yield process


@pytest.mark.parametrize("op_type", NODES)
def test_what_we_refuse_at_another_size_ort_refuses_too(op_type, worker):
    operands, attributes = NODES[op_type]
    model, feeds = node_model(op_type, *operands, **attributes)
    assert worker.call(runs_on_ort, model, feeds, timeout_s=60)
    ours_alone = []
    for example, complaint in refusals(model, feeds):
        with contextlib.suppress(WorkerLostError):
            if worker.call(runs_on_ort, model, example, timeout_s=60):
                ours_alone.append((complaint, [value.shape for value in example.values()]))
    assert not ours_alone


@pytest.mark.parametrize("batches", [1, 4])
def test_gather_nd_deals_its_tuples_out_to_another_number_of_batches(batches):
    indices = random(2, 6, 1, dtype="int64", low=0, high=5)
    check_node("GatherND", random(batches, 5, 3), indices, batch_dims=1, exact=True)


def test_a_scale_of_a_free_size_may_be_a_single_number():
    operands = random(2, 3, dtype="uint8"), random(1), random(1, dtype="uint8")
    model, feeds = node_model("DequantizeLinear", *operands)
    check(with_free_sizes(model, feeds, [("x1", 0), ("x2", 0)]), feeds, exact=True)
