"""What the generated code needs from outside, and the CPUs that it can be generated for."""

import numpy as np
import pytest

from tests.compiler.every_kernel import every_kernel
from tests.compiler.fuzz.trial import TARGETS
from tests.provider.models import run_python
from tests.support import check, parse, tvm_session
from tvm_ep.compiler.pipeline import PartitionSource, compile_program
from tvm_ep.compiler.settings import Settings
from tvm_ep.runtime.host import c_library

_AARCH64_RETURN = bytes.fromhex("c0035fd6")


@pytest.mark.parametrize("target", sorted(set(TARGETS)))
def test_every_kernel_runs_for_each_target_that_this_cpu_has(target):
    check(*every_kernel(), target=target)


def test_no_kernel_allocates_or_calls_a_slow_library_function(executor, monkeypatch):
    asked = []
    monkeypatch.setattr(c_library, "find_import", lambda name: asked.append(name.decode()) or 1)
    compile_program([PartitionSource(every_kernel()[0])], Settings(executor=executor))
    assert "queue_kernel" in asked
    assert set(asked) <= {"queue_kernel", "has_run_ended", "memcpy", "memmove", "memset"}


def test_every_kernel_compiles_and_links_for_aarch64_with_no_toolchain(monkeypatch):
    monkeypatch.setenv("PATH", "")
    target = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
    program = compile_program([PartitionSource(every_kernel()[0])], Settings(target=target))
    assert program.architecture == "aarch64"
    assert program.image.count(_AARCH64_RETURN) >= len({c.symbol for c in program.entries[0].calls})


@pytest.mark.linux
def test_a_limit_on_the_size_of_files_is_an_error_and_not_the_end_of_the_process(empty_cache_dir):
    script = """
        import resource
        from tests.provider.models import dense, rows
        from tests.support import check
        for limit in (1024, 1 << 20):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                print(check(dense(), rows(), executor="vm").report().compiles)
            except Exception as error:
                print("ulimit -f" in str(error))
    """
    assert run_python(script).split() == ["True", "1"]


@pytest.mark.skipif("haswell" not in TARGETS, reason="needs AVX2")
def test_denormal_weights_are_flushed_for_intel_and_the_callers_mode_stays():
    model = parse("g (float[n, 8] x) => (y) { y = MatMul(x, w) }", w=np.full((8, 8), 1e-40, "f"))
    session = tvm_session(model, target="haswell", threads=1)
    assert not session.run(None, {"x": np.ones((3, 8), "f")})[0].any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("target", ["znver4", "alderlake"])
def test_every_kernel_compiles_for_cpus_that_this_one_may_not_be(target):
    program = compile_program([PartitionSource(every_kernel()[0])], Settings(target=target))
    assert {"avx512f", "avxvnni"} & set(program.cpu_features)
