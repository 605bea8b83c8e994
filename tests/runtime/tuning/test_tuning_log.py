import dataclasses
import json
from pathlib import Path

import pytest

from tvm_ep.errors import OptionError
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.tuning.knobs import SPACES
from tvm_ep.runtime.tuning.tuning_log import Record, knobs_for

KNOB, VALUES = next(iter(SPACES["gemm"].items()))
FIRST = Record("gemm first", {KNOB: VALUES[0]}, "znver4", cpu.host().model)
SECOND = dataclasses.replace(FIRST, workload="gemm second", knobs={KNOB: VALUES[-1]})
BOTH = {FIRST.workload: FIRST.knobs, SECOND.workload: SECOND.knobs}


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    folder = tmp_path / "shipped"
    folder.mkdir()
    monkeypatch.setattr(tuning_log, "shipped_folder", lambda: folder)
    return folder


@pytest.fixture
def log(tmp_path):
    def write(content):
        path = tmp_path / "log.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def altered(**fields):
    return json.dumps(json.loads(SECOND.to_line()) | fields) + "\n"


@pytest.mark.parametrize(
    "save",
    [
        lambda a, b: a + b,
        lambda a, b: f"\ufeff{a}\ufeff{b}",
        lambda a, b: (a + b).replace("\n", "\r\n"),
        lambda a, b: f"\n{a}  \n\n{b}\n",
        lambda a, b: a.strip() + b.strip(),
        lambda a, b: (a + b).encode("utf-16"),
    ],
    ids=["plain", "byte-order marks", "CRLF", "blank lines", "no newlines", "UTF-16"],
)
def test_a_log_reads_the_same_however_it_was_saved(log, save, caplog):
    assert knobs_for(log(save(FIRST.to_line(), SECOND.to_line())), "") == BOTH
    assert not caplog.records


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (SECOND.to_line()[:40], "cut off"),
        ("[" * 100_000, "not JSON"),
        ("7", "not a tuning record"),
        (altered(version=3), "version 3"),
        (altered(knobs={KNOB: -7}), f"{KNOB} is -7"),
        (altered(knobs={KNOB: "__import__('os')"}), "not one of"),
        (altered(knobs={"colour": 1}), "no knob 'colour'"),
        (altered(knobs=[1]), "'knobs'"),
        (altered(workload="teleport 3"), "no kernel family 'teleport'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_skipped_with_its_number_and_the_cause(log, caplog, line, cause):
    assert knobs_for(log(FIRST.to_line() + line), "") == {FIRST.workload: FIRST.knobs}
    assert "log.jsonl, line 2" in caplog.text
    assert cause in caplog.text


def test_a_later_record_wins_and_a_given_log_goes_before_the_shipped_ones(log, shipped):
    (shipped / "cpu.jsonl").write_text(FIRST.to_line() + altered(knobs={}))
    assert knobs_for(None, "") == BOTH | {SECOND.workload: {}}
    assert knobs_for(log(altered(knobs={KNOB: VALUES[0]}) + SECOND.to_line()), "") == BOTH


@pytest.mark.parametrize("target", ["znver4", "llvm -mcpu=znver4", '{"mcpu": "znver4"}'])
def test_a_named_target_takes_the_records_of_that_cpu_from_any_host(log, target):
    assert knobs_for(log(altered(host="elsewhere")), target) == {SECOND.workload: SECOND.knobs}


def test_a_log_for_another_cpu_warns(log, caplog):
    assert knobs_for(log(altered(cpu="neoverse-n1", host="0x41-0xd0c")), "") == {}
    assert "another CPU (neoverse-n1 0x41-0xd0c)" in caplog.text


def test_a_shipped_log_for_another_cpu_is_passed_over_quietly(shipped, caplog):
    (shipped / "cpu.jsonl").write_text(altered(host="elsewhere"))
    assert knobs_for(None, "") == {}
    assert not caplog.records


@pytest.mark.parametrize(
    ("line", "maker"),
    [
        ('{"input": ["llvm", "dense.x86"], "config": {}, "result": [], "version": 0.2}', "AutoTVM"),
        ('{"i": [[], []], "r": [[0.1], 0, 1.0, 1], "v": "v0.6"}', "Ansor"),
        ('[0, [[[], []], [0.1], {"kind": "llvm"}, []]]', "MetaSchedule"),
    ],
)
def test_a_log_of_another_tuner_is_named_as_such(log, line, maker):
    with pytest.raises(OptionError, match=f"{maker}.*tvm-ep tune"):
        knobs_for(log(line), "")


def test_a_missing_or_binary_file_is_an_error_that_names_it(log, tmp_path):
    with pytest.raises(OptionError, match=r"absent\.jsonl"):
        knobs_for(tmp_path / "absent.jsonl", "")
    with pytest.raises(OptionError, match=r"log\.jsonl is a binary file"):
        knobs_for(log(b"\x08\x07\0\0"), "")


GEMM = "gemm float32 n=80 k=64"
HALF = f"{GEMM} weights=float16"


def lines(*records):
    """Of (workload, threads, version), each with its number as the value of a knob."""
    return "".join(
        altered(workload=workload, knobs={"vectors": number}, threads=threads, version=version)
        for number, (workload, threads, version) in enumerate(records, 1)
    )


@pytest.mark.parametrize(
    ("records", "key", "winner"),
    [
        ([(GEMM, 1, 1), (GEMM, 2, 1)], GEMM, 1),
        ([(GEMM, 1, 2), (GEMM, 2, 2), (GEMM, 4, 1)], GEMM, 1),
        ([(GEMM, 2, 1), (GEMM, 4, 1), (GEMM, 8, 2)], GEMM, 2),
        ([(GEMM, 1, 2), (HALF, 1, 2)], GEMM, 1),
        ([(HALF, 1, 2), (GEMM, 1, 2), (GEMM, 1, 1)], HALF, 1),
        ([(GEMM, 1, 1), (GEMM, 2, 1)], HALF, 2),
        ([(GEMM, 2, 1)], f"{GEMM} medium", 1),
        ([(GEMM, 1, 2)], HALF, None),
    ],
)
def test_an_exact_match_wins_and_else_version_1_applies(log, records, key, winner):
    assert knobs_for(log(lines(*records)), "", threads=1).get(key, {}).get("vectors") == winner


def test_a_record_for_other_threads_lends_its_tiles_but_not_its_split(log):
    path = log(altered(threads=4, knobs={"vectors": 2, "task_size": 40}))
    assert knobs_for(path, "", threads=2) == {SECOND.workload: {"vectors": 2}}


def test_a_layer_is_kept_wide_on_any_cpu(log):
    record = Record("layer fc1", {"precision": 0}, "neoverse-n1", "elsewhere", threads=64)
    assert knobs_for(log(record.to_line()), "haswell", threads=1) == {"layer fc1": {"precision": 0}}


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_stored_log_of_version_1_applies_whole(threads, caplog):
    path = Path(__file__).with_name("logs") / "v1.jsonl"
    stored = {
        line["workload"]: line["knobs"] for line in map(json.loads, path.read_text().splitlines())
    }
    assert stored.items() <= knobs_for(path, "znver3", threads).items()
    assert len(stored) == 5 and not caplog.records
