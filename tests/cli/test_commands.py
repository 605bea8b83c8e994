import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.support import assert_close, cpu_session, parse, random
from tvm_ep.cli import bench


@pytest.fixture
def feeds(tmp_path):
    arrays = {"x": random(5, 32), "skip": random(5, 48)}
    np.savez(tmp_path / "in.npz", **arrays)
    return arrays


@pytest.mark.parametrize("command", ["", "run", "explain", "bench", "compile", "tune", "cache"])
def test_every_command_has_help(tvm_ep, command):
    finished = tvm_ep(*command.split(), "--help")
    assert finished.status == 0
    assert f"Usage: tvm-ep {command}" in finished.out


@pytest.mark.linux
def test_the_installed_script_starts():
    script = Path(sys.executable).with_name("tvm-ep")
    assert subprocess.check_output([script, "--version"], text=True).startswith("tvm-ep ")


def test_run_saves_the_outputs_by_name(tvm_ep, model, feeds, executor):
    finished = tvm_ep("run", model, "-i", "in.npz", "-o", "out.npz", "--executor", executor)
    assert (finished.status, finished.err) == (0, "")
    assert "file: float32 5x48" in finished.out
    assert "1 of 1 nodes are on TVM" in finished.out
    assert_close(np.load("out.npz")["file"], cpu_session(model).run(None, feeds)[0])


def test_explain_gives_the_reason_for_each_fallback(tvm_ep):
    graph = "g (float[9, 32] x) => (int64[2, n] y) { p = MatMul(x, w)  y = NonZero(p) }"
    onnx.save(parse(graph, w=random(32, 48)), "m.onnx")
    report = json.loads(tvm_ep("explain", "m.onnx", "--json").out)
    places = {node["op_type"]: node["provider"] for node in report["nodes"]}
    assert places == {"MatMul": "tvm", "NonZero": "cpu"}
    assert report["fallbacks"][0]["reason"] in tvm_ep("explain", "m.onnx", "--nodes").out


def test_explain_needs_no_shapes(tvm_ep, model):
    finished = tvm_ep("explain", model)
    assert finished.status == 0
    assert "1 of 1 on TVM" in finished.out
    assert "--shape x=1x32" in finished.err


def test_bench_with_no_model_runs_the_built_in_network_wholly_on_tvm(tvm_ep):
    finished = tvm_ep("bench", "--rounds", 1, "--json")
    result = json.loads(finished.out)
    assert finished.status == 0
    assert result["nodes_on_tvm"] == result["nodes"] > 50
    assert result["error"] < 1e-4


def test_bench_lists_kernels_beside_the_peak(tvm_ep, model):
    finished = tvm_ep("bench", model, "-s", "rows=40", "--rounds", 1, "--profile", "--json")
    result = json.loads(finished.out)
    assert min(result["peak"].values()) > 0
    assert sum(kernel["share"] for kernel in result["kernels"]) == pytest.approx(1)
    assert any(k["workload"].startswith("gemm") and k["gflops"] > 0 for k in result["kernels"])


def test_bench_fails_if_the_answers_differ(tvm_ep, model, dense, monkeypatch):
    dense.graph.node[1].op_type = "Sub"
    monkeypatch.setattr(bench.sessions, "on_cpu", lambda *_: cpu_session(dense))
    finished = tvm_ep("bench", model, "-s", "rows=40", "--rounds", 1)
    assert finished.status == 1
    assert "The answers DIFFER" in finished.out


def deep_quantised(gain=1.0, nudge=0.0):
    """Each layer passes on, and adds to, the rounding of those before it."""
    rng, weights, lines = np.random.default_rng(0), {}, []
    for i in range(16):
        weights[f"w{i}"] = rng.standard_normal((64, 64), np.float32) * np.float32(0.24 + nudge)
        lines.append(
            f"q{i} = QuantizeLinear(x{i}, scale)  d{i} = DequantizeLinear(q{i}, scale)"
            f"  m{i} = MatMul(d{i}, w{i})  c{i} = Sin(m{i})  x{i + 1} = Abs(c{i})"
        )
    text = f"g (float[999, 64] x0) => (y) {{ {' '.join(lines)}  y = Mul(x16, gain) }}"
    return parse(text, scale=np.float32(1 / 255), gain=np.float32(gain), **weights)


@pytest.mark.parametrize(("gain", "verdict"), [(1, "agree"), (1.5, "DIFFER")])
def test_bench_tells_the_noise_of_a_quantised_model_from_a_fault(
    tvm_ep, monkeypatch, gain, verdict
):
    onnx.save(deep_quantised(), "deep.onnx")
    on_tvm, ours = bench.sessions.on_tvm, deep_quantised(gain, nudge=1e-7).SerializeToString()
    monkeypatch.setattr(bench.sessions, "on_tvm", lambda _, *rest: on_tvm(ours, *rest))
    finished = tvm_ep("bench", "deep.onnx", "--rounds", 1)
    assert f"The answers {verdict}" in finished.out
    assert "ORT differs from itself" in finished.out


@pytest.mark.parametrize(
    ("workload", "run_ms", "is_suggested"),
    [("gemm float32", 10, True), ("gemm float32", 40, False), ("loops float32", 10, False)],
)
def test_bench_suggests_less_precision_if_products_take_most_of_the_whole_run(
    capsys, workload, run_ms, is_suggested
):
    bench._suggest_precision([SimpleNamespace(workload=workload, milliseconds=9)], run_ms)
    assert ("matmul_precision=high" in capsys.readouterr().out) == is_suggested


def test_compile_writes_models_that_run(tvm_ep, model, dense, feeds):
    onnx.save(dense, "twin.onnx")
    assert tvm_ep("compile", model, "twin.onnx", "-o", "deploy").status == 0
    assert sorted(path.suffix for path in Path("deploy").iterdir()) == [".bin", ".onnx", ".onnx"]
    arguments = ["-i", "in.npz", "-o", "out.npz", "-O", "trust_context=true"]
    assert tvm_ep("run", "deploy/twin_ctx.onnx", *arguments).status == 0
    assert_close(np.load("out.npz")["file"], cpu_session(model).run(None, feeds)[0])


def test_cache_shows_and_clears_its_entries(tvm_ep, model, empty_cache_dir):
    tvm_ep("run", model, "-s", "rows=2")
    filled = tvm_ep("cache", "info").out
    assert str(empty_cache_dir) in filled
    assert ": 0 entries" not in filled
    assert tvm_ep("cache", "clear").status == 0
    assert ": 0 entries" in tvm_ep("cache", "info").out
