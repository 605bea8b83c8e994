import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.support import Weight, check, check_node, node_model, random, tvm_session

ORT = {"domain": "com.microsoft"}
BATCH, LENGTH, HEADS, WIDTH = 2, 21, 3, 24


def flags(*shape):
    return random(*shape, dtype="int32", low=0, high=2)


def projection(columns=3 * WIDTH):
    return random(BATCH, LENGTH, 10), Weight(random(10, columns) / 3), Weight(random(columns))


def test_attention_with_every_form_of_mask_index():
    model, feeds = node_model(
        "Attention", *projection(), np.int32([21, 4]), num_heads=HEADS, symbolic=True, **ORT
    )
    masks = [21, 4], [0, 99], [20, 9, 3, 0], [5, 6, 0, 21, 42, 0, 5, 11]
    check(model, *(feeds | {"x3": np.int32(mask)} for mask in masks))
    with pytest.raises(InvalidArgument, match="mask_index holds -1"):
        tvm_session(model).run(None, feeds | {"x3": np.int32([3, -1])})


def test_attention_with_a_past_and_padding_on_the_left():
    past, mask = random(2, BATCH, HEADS, 5, WIDTH // HEADS), flags(BATCH, 5 + LENGTH)
    mask[0, :9] = 0
    form = {"num_heads": HEADS, "unidirectional": 1, "mask_filter_value": -3.4028234e38}
    check_node("Attention", *projection(), mask, past, outputs=2, **form, **ORT)


def test_attention_with_a_bias_and_values_of_another_size():
    mask, bias = flags(BATCH, LENGTH, LENGTH), random(1, HEADS, LENGTH, LENGTH)
    form = {"num_heads": HEADS, "qkv_hidden_sizes": [WIDTH, WIDTH, 9], "scale": 0.3}
    check_node("Attention", *projection(2 * WIDTH + 9), mask, None, bias, **form, **ORT)


@pytest.mark.parametrize(("dtype", "columns"), [("int8", (3 * WIDTH,)), ("uint8", ())])
def test_quantised_attention(dtype, columns):
    x = random(BATCH, LENGTH, 12, dtype="uint8", high=256)
    weights, zero = (Weight(random(*shape, dtype=dtype)) for shape in ((12, 3 * WIDTH), columns))
    scales = np.float32(0.01), Weight(random(*columns, low=0.02, high=0.04))
    operands = x, weights, Weight(random(3 * WIDTH)), *scales, np.int32([21, 7]), np.uint8(120)
    check_node("QAttention", *operands, zero, num_heads=HEADS, **ORT)


def test_multi_head_attention_through_a_prompt_and_a_token():
    def step(new, past):
        qkv = [random(BATCH, new, WIDTH) for _ in range(3)]
        pasts = [random(BATCH, HEADS, past, WIDTH // HEADS) for _ in range(2)]
        masks = flags(BATCH, past + new), random(BATCH, 1, new, past + new)
        operands = *qkv, Weight(np.linspace(-1, 1, 3 * WIDTH, dtype="f")), *masks, *pasts
        form = {"num_heads": HEADS, "unidirectional": 1, "mask_filter_value": -3.0}
        return node_model("MultiHeadAttention", *operands, outputs=3, symbolic=True, **form, **ORT)

    model, feeds = step(LENGTH, 0)
    for info in model.graph.input[:3]:
        info.type.tensor_type.shape.dim[2].dim_value = WIDTH
    check(model, feeds, step(1, LENGTH)[1], step(3, 40)[1])


def test_multi_head_attention_to_another_sequence():
    q, bias = random(BATCH, 2, WIDTH), Weight(random(3 * WIDTH))
    keys, values = (random(BATCH, HEADS, 50, WIDTH // HEADS) for _ in range(2))
    check_node("MultiHeadAttention", q, keys, values, bias, num_heads=HEADS, **ORT)
    keys, values = random(BATCH, 50, WIDTH), random(BATCH, 50, 9)
    check_node("MultiHeadAttention", q, keys, values, num_heads=HEADS, unidirectional=1, **ORT)


@pytest.mark.parametrize(
    ("shape", "positions", "form"),
    [
        ((2, 5, 48), [3], {}),
        ((2, 3, 5, 16), None, {"interleaved": 1}),
        ((2, 5, 48), None, {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, form):
    positions = random(2, 5, dtype="int64", low=0) if positions is None else np.array(positions)
    tables = Weight(random(10, 8)), Weight(random(10, 8))
    check_node("RotaryEmbedding", random(*shape), positions, *tables, **form, **ORT)


def test_embed_layer_normalization():
    ids, segments = random(2, 7, dtype="int32", low=0), flags(2, 7)
    words, places, kinds = (Weight(random(rows, 20)) for rows in (10, 12, 2))
    norm = Weight(random(20)), Weight(random(20))
    operands = ids, segments, words, places, kinds, *norm, flags(2, 7) * 2 - flags(2, 7)
    session = check_node("EmbedLayerNormalization", *operands, outputs=3, **ORT)
    with pytest.raises(InvalidArgument, match="index -1 is out of range"):
        session.run(None, {"x0": ids * 0 - 1, "x1": segments, "x7": segments})
    operands = ids, None, words, places, None, *norm, None, ids[:1]
    check_node("EmbedLayerNormalization", *operands, outputs=2, **ORT)
