"""A tiny model, tuned for real."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import check, cpu_session, parse, random, tvm_session
from tvm_ep.cli import main
from tvm_ep.errors import TvmEpError
from tvm_ep.measure.accuracy import relative_error
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.tuning_log import Record
from tvm_ep.tuning.bench import WHOLE_MODEL, Bench, Job


@pytest.fixture
def model():
    return parse(
        "g (float[m, 200] x) => (float[m, 192] y) { y = MatMul(x, w) }", w=random(200, 192)
    )


def gemm_of(session):
    (call,) = (call for call in session.report().calls if call.strategy == "packed")
    return call


@pytest.mark.linux
def test_the_command_writes_a_log_that_ctrl_c_keeps_and_that_changes_the_code(model, tmp_path):
    path, log, feeds = tmp_path / "m.onnx", tmp_path / "log.jsonl", {"x": random(96, 200)}
    onnx.save(model, path)
    default = gemm_of(tvm_session(model))
    script = Path(sys.executable).with_name("tvm-ep")
    command = [script, "tune", path, "--shape", "x=[96 200]", "--threads", "1", "--output", log]

    def hear_ctrl_c():  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    ) as process:
        while process.poll() is None and not (
            log.exists() and len(tuning_log.read(log)[0].tried) > 2
        ):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        table, _ = process.communicate()
    assert process.returncode == 130
    assert default.workload in table

    # Whether a candidate won depends on the machine, so each that was tried is put in its place.
    (record,) = tuning_log.read(log)
    assert (record.workload, record.host) == (default.workload, cpu.host().model)
    symbols = set()
    for knobs in record.tried:
        log.write_text(Record(record.workload, knobs, record.cpu, record.host).to_line())
        session = check(model, feeds, tuning_file_path=log)
        assert session.report().tuned_kernels == 1
        symbols.add(gemm_of(session).symbol)
    assert symbols - {default.symbol}


def test_a_candidate_with_other_answers_is_refused(model, tmp_path):
    job = Job(model.SerializeToString(), [{"x": random(9, 200)}], 1, {}, {}, tmp_path)
    bench = Bench(job)
    bench.expected[0][0][3, 5] += 1
    with pytest.raises(TvmEpError, match="outputs differ"):
        bench.build({})


def test_a_log_that_matches_no_kernel_warns(model, tmp_path, caplog):
    log = tmp_path / "log.jsonl"
    log.write_text(Record("gemm of another model", {}, "any", cpu.host().model).to_line())
    assert tvm_session(model, tuning_file_path=log).report().tuned_kernels == 0
    assert "matches no kernel" in caplog.text


def test_weight_formats_and_precisions_have_workloads_of_their_own(model):
    options = {}, {"weight_dtype": "float16"}, {"matmul_precision": "high"}
    assert len({gemm_of(tvm_session(model, **each)).workload for each in options}) == 3


def test_a_record_leaves_a_partition_to_ort_unless_fallback_is_forbidden(model, tmp_path):
    feeds, log = {"x": random(9, 200)}, tmp_path / "log.jsonl"
    bench = Bench(Job(model.SerializeToString(), [feeds], 1, {}, {}, tmp_path))
    (partition,) = bench.describe().partition_shares
    bench.build({partition: {"on_ort": 1}})
    assert "tuning log" in bench.candidate.report().fallbacks[0].reason
    assert bench.measure(rounds=1)[WHOLE_MODEL].speedup > 0
    log.write_text(Record(partition, {"on_ort": 1}, "any", cpu.host().model).to_line())
    check(model, feeds, tuning_file_path=log)


def test_the_command_keeps_the_layer_wide_that_magnifies_rounding(tmp_path, capsys):
    model = parse(
        """g (float[256, 256] x) => (y) {
            shifted = Add(x, offset)  touchy = MatMul(shifted, centred)
            bent = Tanh(touchy)  y = MatMul(bent, w) }""",
        offset=np.float32(300),
        centred=((v := random(256, 512)) - v.mean(0)) / 16,
        w=random(512, 512),
    )
    onnx.save(model, path := tmp_path / "m.onnx")
    log, options = tmp_path / "log.jsonl", {"matmul_precision": "medium"}
    arguments = "-O matmul_precision=medium --max-error 1e-2 --minutes 0.05 -t 1"
    with pytest.raises(SystemExit, match="0"):
        main(["tune", str(path), "-o", str(log), *arguments.split()])
    printed = capsys.readouterr()
    assert "only on random inputs" in printed.err
    assert ["highest", "touchy"] in map(str.split, printed.out.splitlines())

    feeds = {"x": random(256, 256)}
    exact = cpu_session(model).run(None, feeds)
    untuned, tuned = (tvm_session(model, **options, tuning_file_path=each) for each in (None, log))
    assert relative_error(tuned.run(None, feeds), exact) < 1e-2
    assert relative_error(untuned.run(None, feeds), exact) > 1e-2
