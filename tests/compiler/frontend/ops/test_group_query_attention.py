import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from benchmarks.closeness import assert_close
from tests.compiler.fuzz.trial import AVX2
from tests.support import Weight, check, cpu_session, node_model, random, run_in_place, tvm_session

SIZE = 16
ANGLES = np.outer(np.arange(160), 100 ** -np.linspace(0, 1, SIZE // 2))


def layer(new, lengths, room, *more, packed=True, heads=(6, 2), dtype="float32", **attributes):
    """A model with free batch and lengths, and feeds for sequences that will have those lengths."""
    batch, (many, few) = len(lengths), heads
    qkv = [random(batch, new, n * SIZE, dtype=dtype) for n in (many, few, few)]
    qkv = [np.concatenate(qkv, 2), None, None] if packed else qkv
    pasts = [random(batch, few, room, SIZE, dtype=dtype) for _ in range(2)]
    tables = [Weight(f(ANGLES).astype(dtype)) for f in (np.cos, np.sin)]
    model, feeds = node_model(
        "GroupQueryAttention",
        *(*qkv, *pasts, np.int32(lengths) - 1, np.int32(max(lengths))),
        *(tables if attributes.get("do_rotary") else [None, None]),
        *more,
        outputs=3,
        symbolic=True,
        domain="com.microsoft",
        num_heads=many,
        kv_num_heads=few,
        **attributes,
    )
    for info in model.graph.input:
        if info.name in ("x0", "x1", "x2"):
            info.type.tensor_type.shape.dim[2].dim_value = feeds[info.name].shape[2]
    return model, feeds


STEPS = [  # the new tokens, each sequence's length after them, and the room in the past
    (1, [1], 0),
    (37, [37, 20], 0),  # a padded prompt
    (5, [5], 64),  # a prompt, which ignores what the cache holds
    (1, [131, 70], 130),  # a cache that grows
    (1, [40, 3], 150),
    (3, [90], 87),
    (30, [120], 150),
]


@pytest.mark.parametrize(
    "form",
    [
        {"do_rotary": 1, "local_window_size": 70},
        {"do_rotary": 1, "rotary_interleaved": 1, "packed": False, "heads": (7, 1), "scale": 0.4},
        {"local_window_size": 9, "softcap": 2.0, "smooth_softmax": 1, "heads": (2, 2)},
        {"causal": 0, "dtype": "float16"},
    ],
    ids=str,
)
def test_one_compile_serves_every_prompt_past_and_batch(form):
    session = check(layer(*STEPS[0], **form)[0], *(layer(*step, **form)[1] for step in STEPS))
    assert session.report().compiles + session.report().cache_hits == 1


def test_a_layer_with_no_new_keys_reads_the_cache_as_it_is():
    def step(*sizes, has_keys=False):
        model, feeds = layer(*sizes, packed=False, do_rotary=1)
        return model, feeds | {name: feeds[name][:, :0] for name in ("x1", "x2") if not has_keys}

    steps = [
        step(1, [9, 4], 9),
        step(3, [7], 20),
        step(5, [5, 2], 5),
        step(2, [9], 7, has_keys=True),
    ]
    report = check(steps[0][0], *(feeds for _, feeds in steps)).report()
    assert report.compiles + report.cache_hits == 1


def test_the_past_counts_also_where_no_present_is_asked_for():
    """ORT then reads beyond the new keys, so its answer with the presents is the reference."""
    model, feeds = layer(2, [9], 7)
    expected = cpu_session(model).run(None, feeds)[0]
    del model.graph.node[0].output[1:], model.graph.output[1:]
    assert_close(tvm_session(model).run(None, feeds)[0], expected)


def test_positions_a_bias_and_sinks():
    def step(new, lengths, room, bias_shape):
        positions = random(len(lengths), new, dtype="int64", low=0, high=100)
        bias, sinks = random(*bias_shape, new, max(lengths)), Weight(np.arange(6, dtype="f") - 2)
        return layer(new, lengths, room, positions, bias, sinks, do_rotary=1)

    steps = [step(20, [20, 20], 0, (1, 6)), step(1, [9, 5], 8, (2, 1)), step(2, [30], 40, (1, 1))]
    check(steps[0][0], *(feeds for _, feeds in steps), target=AVX2)


@pytest.mark.parametrize("new", [1, 20])
def test_a_cache_in_place_has_only_its_new_rows_written_and_its_valid_rows_read(new):
    model, feeds = layer(new, [50], 128, do_rotary=1)
    session = check(model, feeds)
    y, *presents = session.run(None, feeds)
    for name in ("x3", "x4"):
        feeds[name][:, :, 50 - new :] = np.nan
    results = run_in_place(session, feeds, y1="x3", y2="x4")
    assert_close(results["y0"], y, exact=True)
    for name, present in zip(("x3", "x4"), presents, strict=True):
        assert_close(feeds[name][:, :, :50], present[:, :, :50], exact=True)
        assert np.isnan(feeds[name][:, :, 50:]).all()


@pytest.mark.parametrize("form", [{"do_rotary": 1}, {"softcap": 3.0, "dtype": "float16"}], ids=str)
def test_a_sliding_cache_keeps_the_rows_that_ort_keeps(form):
    form, window = form | {"sliding_window_cache": 1, "local_window_size": 20}, 20
    model = layer(1, [1], window, **form)[0]
    session, reference = tvm_session(model), cpu_session(model)
    steps = [
        (1, [1]),
        (7, [7]),
        (70, [70, 70]),
        (1, [21, 9]),
        (1, [27, 100]),
        (3, [29]),
        (30, [99]),
    ]
    for (new, lengths), room in itertools.product(steps, (window, 26)):
        feeds = layer(new, lengths, room, **form)[1]
        y, *presents = reference.run(None, feeds)
        for results in (
            session.run(None, feeds),
            run_in_place(session, feeds, y1="x3", y2="x4").values(),
        ):
            actual, *caches = results
            assert_close(actual, y)
            for sequence, length in enumerate(lengths):
                rows = room - (room - length) % (room - window + 1) if length > room else length
                for cache, present in zip(caches, presents, strict=True):
                    assert_close(cache[sequence, :, :rows], present[sequence, :, :rows])
    assert session.report().compiles + session.report().cache_hits == 1


def test_caches_that_are_bound_crosswise_are_still_right():
    model, feeds = layer(1, [50], 64)
    session = tvm_session(model)
    expected = session.run(None, feeds)
    results = run_in_place(session, feeds, y1="x4", y2="x3")
    for name, value in zip(("y0", "y1", "y2"), expected, strict=True):
        assert_close(results[name], value, exact=True)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"x5": np.int32([-1])}, "seqlens_k holds -1"),
        ({"x5": np.int32([0])}, "seqlens_k holds 0"),
        ({"x5": np.int32([2**31 - 1])}, "seqlens_k holds 2147483647"),
        ({"x6": np.array(1, "int32")}, "total_sequence_length is below"),
        ({"x6": np.array(2**31 - 1, "int32")}, "total_sequence_length exceeds"),
    ],
)
def test_lengths_that_do_not_fit_are_an_error(change, complaint):
    model, feeds = layer(2, [10], 8, do_rotary=1)
    session = tvm_session(model)
    expected = session.run(None, feeds)[0]
    with pytest.raises(InvalidArgument, match=complaint):
        session.run(None, feeds | change)
    assert_close(session.run(None, feeds)[0], expected, exact=True)


def in_8_bits(step, scales, **form):
    """As `layer`, with a cache of int8."""
    kind = "PER_TENSOR" if scales[0].size == 1 else "PER_CHANNEL"
    form |= {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": 8}
    model, feeds = layer(*step, None, None, None, *map(Weight, scales), **form)
    for info in model.graph.input:
        if info.name in ("x3", "x4"):
            info.type.tensor_type.elem_type = TensorProto.INT8
            feeds[info.name] = random(*feeds[info.name].shape, dtype="int8", low=-128, high=128)
    return model, feeds


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((1,), {"do_rotary": 1}),
        ((2, 1, SIZE), {"local_window_size": 9, "softcap": 2.0, "packed": False}),
    ],
)
def test_a_cache_of_8_bits_gives_orts_answers(shape, form):
    scales = [random(*shape, low=0.01, high=0.03) for _ in range(2)]
    runs = [in_8_bits(step, scales, **form) for step in STEPS]
    session = check(runs[0][0], *(feeds for _, feeds in runs))
    assert session.report().compiles + session.report().cache_hits == 1


def test_a_cache_of_8_bits_in_place_against_numpy():
    scales = [random(1, 1, SIZE, low=0.01, high=0.02) for _ in range(2)]
    model, feeds = in_8_bits((3, [45], 50), scales, packed=False, heads=(1, 1))
    caches = [feeds[name][0, 0].copy() for name in ("x3", "x4")]
    for cache, name, scale in zip(caches, ("x1", "x2"), scales, strict=True):
        cache[42:45] = np.clip(np.rint(feeds[name][0] / scale[0]), -128, 127)
    keys, values = (cache[:45] * scale[0] for cache, scale in zip(caches, scales, strict=True))
    weights = np.exp(feeds["x0"][0] @ keys.T / SIZE**0.5) * np.tri(3, 45, 42, "float32")
    results = run_in_place(tvm_session(model), feeds, y1="x3", y2="x4")
    assert_close(results["y0"][0], weights / weights.sum(1, keepdims=True) @ values)
    for name, cache in zip(("x3", "x4"), caches, strict=True):
        assert_close(feeds[name][0, 0], cache, exact=True)


def test_scales_of_the_wrong_size_are_named():
    model, _ = in_8_bits(STEPS[0], [random(3, 1, SIZE, low=0.01)] * 2)
    for info in model.graph.input[1:3]:
        info.type.tensor_type.shape.dim[1].dim_value = 2
    (node,) = tvm_session(model, fallback=True).report().nodes
    assert node.provider != "tvm"
    assert "k_scale" in node.reason


def test_a_sliding_cache_of_8_bits_with_a_sink():
    scales = [random(1, low=0.01, high=0.03) for _ in range(2)]
    form = {"sliding_window_cache": 1, "local_window_size": 20, "smooth_softmax": 1}
    runs = [in_8_bits(step, scales, **form) for step in ((1, [27], 26), (30, [30], 26))]
    session, reference = tvm_session(runs[0][0]), cpu_session(runs[0][0])
    for _, feeds in runs:
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0])
