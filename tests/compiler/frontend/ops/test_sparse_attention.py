"""Attention over blocks, against a NumPy model and against ORT, which needs its cache in place."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.support import (
    Weight,
    assert_close,
    cpu_session,
    node_model,
    random,
    run_in_place,
    tvm_session,
)

HEADS, GROUPS, SIZE, BLOCK, ROOM = 4, 2, 16, 16, 64
LAYOUTS = np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 1]], np.tri(4)], bool)


def layer(new, lengths):
    starts = np.pad(LAYOUTS.sum(2).cumsum(1), [(0, 0), (1, 0)]).astype("int32")
    listed = [np.nonzero(layout)[1] for layout in LAYOUTS]
    columns = np.int32([np.pad(each, (0, 10 - len(each)), constant_values=-1) for each in listed])
    model, feeds = node_model(
        "SparseAttention",
        *(random(len(lengths), new, heads * SIZE) for heads in (HEADS, GROUPS, GROUPS)),
        *(random(len(lengths), GROUPS, ROOM, SIZE) for _ in range(2)),
        *(Weight(starts), Weight(columns), np.int32(max(lengths)), np.int32(lengths)),
        **{"num_heads": HEADS, "kv_num_heads": GROUPS, "sparse_block_size": BLOCK},
        outputs=3,
        domain="com.microsoft",
    )
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        for dim, name in zip(dims, ["batch", "new"] if len(dims) == 3 else ["batch"], strict=False):
            dim.dim_param = name
    return model, feeds


def by_numpy(queries, keys, values, length):
    """One sequence's result, from its caches after the run."""
    positions, seen = np.arange(length - len(queries), length)[:, None], np.arange(length)
    is_open = LAYOUTS[np.arange(HEADS) % 2][:, positions // BLOCK, seen // BLOCK] & (
        seen <= positions
    )
    keys, values = (x[:, :length].repeat(HEADS // GROUPS, 0) for x in (keys, values))
    scores = np.einsum("qhd,hkd->hqk", queries.reshape(-1, HEADS, SIZE), keys) / np.sqrt(SIZE)
    weights = np.exp(scores) * is_open
    y = np.einsum("hqk,hkd->qhd", weights / weights.sum(2, keepdims=True), values)
    return y.reshape(queries.shape).astype("float32")


def test_a_prompt_and_tokens_see_only_their_open_blocks():
    model, _ = layer(1, [1])
    ours, theirs = tvm_session(model), cpu_session(model)
    for new, lengths in ((53, [53]), (1, [64, 37]), (1, [3])):
        feeds = layer(new, lengths)[1]
        copies = {name: value.copy() for name, value in feeds.items()}
        y = run_in_place(ours, feeds, y1="x3", y2="x4")["y0"]
        # ORT is right only for the longest sequence, which is the first.
        assert_close(y[0], run_in_place(theirs, copies, y1="x3", y2="x4")["y0"][0])
        for n, length in enumerate(lengths):
            assert_close(y[n], by_numpy(feeds["x0"][n], copies["x3"][n], copies["x4"][n], length))
    with pytest.raises(InvalidArgument, match="shorter than the sequence"):
        ours.run(None, layer(1, [65])[1])
    assert ours.report().compiles + ours.report().cache_hits == 1
