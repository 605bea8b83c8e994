"""A session holds about as much memory as its weights take, and no copy just in case."""

import ctypes
import gc
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from tests.support import assert_close, check, cpu_session, parse, random, tvm_session

LOOKUP = "g (int64[n] ids) => (float[n, 512] y) { rows = Gather(table, ids) y = Tanh(rows) }"
TIED = """g (int64[n] ids) => (float[n, 8192] y) {
    rows = Gather(table, ids)
    y = Gemm <transB = 1> (rows, table)
}"""
WIDE = """g (float[1, 256, 28, 28] x, float[n] a, float[m] b) => (float[?, ?, ?, ?] y, float[?] c) {
    y = Conv <pads = [1, 1, 1, 1]> (x, w)
    c = Add(a, b)
}"""
IDS = {"ids": np.array([5, 8191])}


def resident(field="VmRSS"):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def saved(model, folder, external):
    path = folder / "model.onnx"
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location="model.data")
    return path


def held_and_peak(path, feeds, **options):
    check(path, feeds, tolerance=1e-3)  # compiles
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    session = tvm_session(path, **options)
    session.run(None, feeds)
    return resident() - before, resident("VmHWM") - before


@pytest.mark.parametrize("freeze_weights", [True, False])
@pytest.mark.linux
def test_a_table_in_external_data_stays_mapped(tmp_path, freeze_weights):
    model = parse(LOOKUP, odd=random(1025, dtype="uint8"), table=(table := random(32768, 512)))
    held, peak = held_and_peak(saved(model, tmp_path, True), IDS, freeze_weights=freeze_weights)
    assert max(held, peak) < 0.2 * table.nbytes


@pytest.mark.linux
def test_a_table_of_4_bit_codes_stays_mapped_too(tmp_path):
    text = "g (int64[n] ids) => (y) { y = com.microsoft.GatherBlockQuantized(table, ids, scales) }"
    model, codes = (
        parse(text, scales=random(8192, 64)),
        np.tile(np.arange(256, dtype="u1"), 1 << 17),
    )
    kind = onnx.TensorProto.INT4
    model.graph.initializer.add(
        name="table", data_type=kind, dims=[8192] * 2, raw_data=codes.data.tobytes()
    )
    assert max(held_and_peak(saved(model, tmp_path, True), IDS)) < 0.4 * codes.nbytes


@pytest.mark.linux
def test_a_tied_embedding_in_external_data_is_held_once(tmp_path):
    table = random(8192, 512)
    held, _ = held_and_peak(saved(parse(TIED, table=table), tmp_path, True), IDS)
    assert held < 1.4 * table.nbytes


def products():
    """Models whose weights are packed in each of the ways that can be undone, with options."""
    x = "g (float[n, 512] x, float[m, 512] z) => (y) { s = Add(x, z) "
    n_bits = "y = com.microsoft.MatMulNBits<K=512, N=512, bits=4, block_size=32>(s, w, scales) }"
    codes, scales = random(512, 16, 16, dtype="uint8", high=256), random(512 * 16)
    yield parse(x + n_bits, w=codes, scales=scales), {}
    yield parse(x + "y = MatMul(s, w) }", w=random(512, 512)), {}
    blocked = "w = DequantizeLinear<axis=0, block_size=32>(q, scales) y = MatMul(s, w) }"
    model = parse(x + blocked, scales=random(16, 512))
    model.graph.initializer.add(
        name="q", data_type=onnx.TensorProto.INT4, dims=[512, 512], raw_data=codes.tobytes()
    )
    yield model, {}
    yield parse(x + "y = MatMul(s, w) }", w=random(512, 512)), {"weight_dtype": "float16"}


def test_packed_weights_are_the_only_copy_and_still_serve_variants():
    runs = [{"x": random(4, 512), "z": random(rows, 512)} for rows in (4, 1)]
    for model, options in products():
        size = sum(len(weight.raw_data) for weight in model.graph.initializer)
        assert tvm_session(model, **options).report().weight_bytes <= 1.05 * size
        session = check(model, *runs, tolerance=2e-2, **options)
        assert len(session._provider.partitions[0].variants) == 2


def test_no_weight_is_written_to_a_file():
    model = parse(TIED, table=(table := random(8192, 512)))
    before = psutil.Process().io_counters().write_chars
    check(model, IDS, tolerance=1e-3)
    assert psutil.Process().io_counters().write_chars - before < table.nbytes / 10


def test_a_large_weight_grows_little_for_winograd_and_still_serves_variants(tmp_path):
    model = parse(WIDE, w=(w := random(256, 256, 3, 3) / 50))
    x = random(1, 256, 28, 28)
    x[0, 3, 4, 5] = np.inf  # its tiles are computed directly
    runs = [{"x": x, "a": random(4), "b": random(size)} for size in (4, 1)]
    session = check(saved(model, tmp_path, False), *runs, tolerance=1e-3)
    partition = session._provider.partitions[0]
    assert len(partition.variants) == 2
    largest = max(array.nbytes for array in partition.variants[0].weights)
    assert w.nbytes < largest < 2.5 * w.nbytes


def test_external_data_may_be_deleted_once_the_session_exists(tmp_path):
    model = parse(WIDE.replace("256", "32"), w=random(32, 32, 3, 3))
    feeds = {"x": random(1, 32, 28, 28), "a": random(4), "b": random(1)}
    path, data = saved(model, tmp_path, True), tmp_path / "model.data"
    session = tvm_session(path)
    data.unlink()
    assert_close(
        session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0], tolerance=1e-3
    )
