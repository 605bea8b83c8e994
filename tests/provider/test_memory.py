"""A session holds about as much memory as its weights take, and no copy just in case."""

import gc
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import assert_close, check, cpu_session, parse, random, tvm_session
from tvm_ep.runtime.weights import store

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
    store.return_free_memory()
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
def test_a_table_in_external_data_stays_mapped(tmp_path, freeze_weights):
    model = parse(LOOKUP, odd=random(1025, dtype="uint8"), table=(table := random(32768, 512)))
    held, peak = held_and_peak(saved(model, tmp_path, True), IDS, freeze_weights=freeze_weights)
    assert max(held, peak) < 0.2 * table.nbytes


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


@pytest.mark.parametrize("external", [False, True])
def test_a_tied_embedding_is_held_once(tmp_path, external):
    table = random(8192, 512)
    held, _ = held_and_peak(saved(parse(TIED, table=table), tmp_path, external), IDS)
    assert held < 1.4 * table.nbytes


def test_a_large_weight_grows_little_for_winograd_and_still_serves_variants(tmp_path):
    model = parse(WIDE, w=(w := random(256, 256, 3, 3) / 50))
    x = random(1, 256, 28, 28)
    x[0, 3, 4, 5] = np.inf  # its tiles are computed directly, from the weights in the file
    runs = [{"x": x, "a": random(4), "b": random(size)} for size in (4, 1)]
    session = check(saved(model, tmp_path, False), *runs, tolerance=1e-3)
    partition = session._provider.partitions[0]
    assert len(partition.variants) == 2 and partition.compiled.weights["w"].file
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
