"""What a session takes from the cache, and what makes it compile again."""

import json
import os

import numpy as np
import pytest

from tests.provider.models import dense, mixed, rows, run_python, start_python
from tests.support import check, parse, tvm_session
from tvm_ep.build import builder
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.storage import cache
from tvm_ep.runtime.tuning import tuning_log


def test_a_warm_start_imports_no_compiler():
    for executor in ("graph", "vm"):
        tvm_session(mixed(), fallback=True, executor=executor)
    script = """
        import sys
        from tests.provider.models import mixed, rows
        from tests.support import check
        for executor in ("graph", "vm"):
            check(mixed(), rows(), on_cpu=["Binarizer"], executor=executor)
        print(*(name for name in sys.modules if name.startswith(("tvm.", "tvm_ep.compiler."))))
    """
    light = {"frontend", "frontend.nesting", "frontend.list_loops", "settings"}
    imported = run_python(script, env=os.environ | {"PATH": ""}).split()
    assert set(imported) == {f"tvm_ep.compiler.{name}" for name in light}


def test_the_compiler_can_be_imported_after_a_warm_start():
    """Its import takes a backtrace, which opens each loaded library again by its path."""
    tvm_session(dense())
    script = """
        import tempfile
        from tests.provider.models import dense
        from tests.support import tvm_session
        session = tvm_session(dense())
        empty_files = [tempfile.TemporaryFile() for _ in range(8)]
        import tvm
        print(session.report().compiles)
    """
    assert run_python(script) == "0"


def test_all_that_shapes_the_code_is_in_the_key(empty_cache_dir, monkeypatch):
    def compiles(scale=2.0, **options):
        model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = Mul(x, k) }", k=np.float32(scale))
        return check(model, rows(), **options).report().compiles

    assert [compiles(), compiles(), compiles(set_output_zero_copy=False, threads=1)] == [1, 0, 0]
    assert compiles(scale=3.0) == 1
    assert compiles(executor="vm") == 1
    monkeypatch.setattr(tuning_log, "knobs_for", lambda *_: {"another workload": {}})
    assert compiles() == 1
    monkeypatch.setattr(builder, "toolchain", lambda: "TVM 99")
    assert compiles() == 1
    host = cpu.host()
    monkeypatch.setattr(cpu, "host", lambda: cpu.Cpu(host.architecture, "other", host.features))
    assert compiles() == 1


def test_a_damaged_entry_is_rebuilt(empty_cache_dir, caplog):
    check(dense(), rows())
    for entry in empty_cache_dir.rglob("*.tvmep"):
        entry.write_bytes(entry.read_bytes()[:-20])
    assert check(dense(), rows()).report().compiles == 1
    assert "rebuilding the cache entry" in caplog.text
    assert check(dense(), rows()).report().compiles == 0


def test_an_unusable_cache_folder_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    check(dense(), rows(), cache_dir=tmp_path / "file" / "cache")
    assert caplog.text.count("cannot use the cache folder") == 1


def test_a_tuning_log_that_matches_no_kernel_is_reported(tmp_path, caplog):
    record = tuning_log.Record("gemm of another model", {}, "any", cpu.host().model)
    (log := tmp_path / "log.jsonl").write_text(record.to_line())
    check(dense(), rows(), tuning_file_path=log)
    assert "matches no kernel" in caplog.text


WORKER = """
    import json, sys, time
    from tests.provider.models import dense, rows
    from tests.support import check
    from tvm_ep.runtime.storage.archive import ArchiveWriter

    write = ArchiveWriter.write
    def stall(self, file, root=None):
        write(self, file, root)
        if file.tell() > 5000:  # the program, not the claims
            file.truncate(5000)
            print("writing", flush=True)
            time.sleep(600)

    if sys.argv[1] == "victim":
        ArchiveWriter.write = stall
    else:
        print("started", flush=True)
    print(json.dumps(check(dense(), rows()).report().compiles))
"""


@pytest.mark.usefixtures("empty_cache_dir")
def test_four_processes_compile_at_once_and_one_is_killed():
    victim = start_python(WORKER, "victim")
    try:
        assert victim.stdout.readline() == "writing\n"  # it holds the lock, and half an entry
        others = [start_python(WORKER, "other") for _ in range(3)]
        assert all(other.stdout.readline() == "started\n" for other in others)
    finally:
        victim.kill()
        victim.communicate()
    results = [other.communicate(timeout=300) for other in others]
    assert sorted(json.loads(output or "null") for output, _ in results) == [0, 0, 1], results
    assert cache.info().entries == 2
    assert check(dense(), rows()).report().compiles == 0
