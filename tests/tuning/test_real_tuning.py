"""A tiny model, tuned for real."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

from tests.support import check, parse, random, tvm_session
from tvm_ep.errors import TvmEpError
from tvm_ep.runtime import cpu, tuning_log
from tvm_ep.runtime.tuning_log import Record
from tvm_ep.tuning import trials


@pytest.fixture
def model():
    return parse(
        "g (float[m, 200] x) => (float[m, 192] y) { y = MatMul(x, w) }", w=random(200, 192)
    )


def gemm_of(session):
    (call,) = (call for call in session.report().calls if call.workload)
    return call


def test_the_command_writes_a_log_that_ctrl_c_keeps_and_that_changes_the_code(model, tmp_path):
    path, log, feeds = tmp_path / "m.onnx", tmp_path / "log.jsonl", {"x": random(96, 200)}
    onnx.save(model, path)
    default = gemm_of(tvm_session(model))
    script = Path(sys.executable).with_name("tvm-ep")
    command = [script, "tune", path, "--shape", "x=[96 200]", "--threads", "1", "--output", log]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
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
    job = trials.Job(model.SerializeToString(), [{"x": random(9, 200)}], 1, {}, {}, tmp_path)
    bench = trials._Bench(job)
    bench.expected[0][0][3, 5] += 1
    with pytest.raises(TvmEpError, match="outputs differ"):
        bench.build({})


def test_a_log_that_matches_no_kernel_warns(model, tmp_path, caplog):
    log = tmp_path / "log.jsonl"
    log.write_text(Record("gemm of another model", {}, "any", cpu.host().model).to_line())
    assert tvm_session(model, tuning_file_path=log).report().tuned_kernels == 0
    assert "matches no kernel" in caplog.text
