"""What the generated code needs from outside, and the CPUs that it can be generated for."""

import struct
import subprocess

import numpy as np
import pytest

from tests.compiler.fuzz.trial import TARGETS
from tests.support import check, parse, random, tvm_session
from tvm_ep.compiler.pipeline import PartitionSource, compile_program
from tvm_ep.compiler.program import objects
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import CompileError
from tvm_ep.runtime import cpu

_ELF_AARCH64 = 183


def every_kernel():
    """A model with a kernel of each family, and its inputs."""
    model = parse(
        """g (float[n, 32, 14, 14] image, float[n, s, 24] text, int64[s] ids, uint8[n, 9] codes)
              => (float[] pooled, float[] mixed, float[] states, int32[] counts, int64[] best) {
            wide = Conv<pads=[1, 1, 1, 1]>(image, filters)
            each = Conv<group=32, strides=[2, 2]>(wide, depthwise)
            pooled = MaxPool<kernel_shape=[2, 2]>(each)
            rows = Gather(table, ids)  sum = Add(text, rows)
            normed = LayerNormalization(sum, gain)  q = MatMul(normed, w)
            k = Transpose<perm=[0, 2, 1]>(normed)  scores = MatMul(q, k)
            weights = Softmax(scores)  values = MatMul(weights, text)  mixed = Gelu(values)
            states = GRU<hidden_size=8>(text, w_gates, r_gates)
            counts = MatMulInteger(codes, bytes)
            odds = Softmax(text)  top, best = TopK(odds, three) }""",
        filters=random(32, 32, 3, 3),
        depthwise=random(32, 1, 3, 3),
        table=random(10, 24),
        gain=random(24),
        w=random(24, 24) / 20,
        w_gates=random(1, 24, 24),
        r_gates=random(1, 24, 8),
        bytes=random(9, 20, dtype="int8", low=-64, high=64),  # ORT may saturate beyond
        three=np.array([3]),
    )
    feeds = {
        "image": random(2, 32, 14, 14),
        "text": random(2, 7, 24),
        "ids": random(7, dtype="int64"),
        "codes": random(2, 9, dtype="uint8", high=256),
    }
    return model, feeds


@pytest.mark.parametrize("target", sorted(set(TARGETS)))
def test_every_kernel_runs_for_each_target_that_this_cpu_has(target):
    check(*every_kernel(), target=target)


def test_no_kernel_allocates(executor, tmp_path):
    program = compile_program([PartitionSource(every_kernel()[0])], Settings(executor=executor))
    (library := tmp_path / "program.so").write_bytes(program.library)
    listing = subprocess.check_output(["nm", "-D", library], text=True)
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    assert any(name.endswith("_plan") for _, name in symbols)
    # TVM reaches its own allocator through a pointer that the library defines.
    assert not [name for _, name in symbols if "alloc" in name.lower()]
    imported = {name.partition("@")[0] for kind, name in symbols if kind == "U"}
    assert imported <= {"memcpy", "memmove", "memset"}


def test_every_kernel_compiles_for_aarch64(monkeypatch):
    """Up to the object files, since linking them takes a cross toolchain."""
    machines = []

    def link(paths, library, target):
        machines.extend(struct.unpack_from("<H", path.read_bytes(), 18)[0] for path in paths)
        return b""

    monkeypatch.setattr(objects, "linker", lambda target: [])
    monkeypatch.setattr(objects, "_link", link)
    target = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
    program = compile_program([PartitionSource(every_kernel()[0])], Settings(target=target))
    assert program.architecture == "aarch64"
    assert set(machines) == {_ELF_AARCH64}
    assert len(machines) > len({call.symbol for call in program.entries[0].calls})


RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


def test_a_missing_toolchain_is_an_error_with_its_remedy(monkeypatch, empty_cache_dir):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(Exception, match=r"no C toolchain.*no-such-compiler.*Install gcc"):
        tvm_session(parse(RELU), fallback=True)


def test_a_toolchain_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(CompileError, match=r"toolchain \(false\) could not link"):
        compile_program([PartitionSource(parse(RELU))], Settings())


@pytest.mark.skipif("haswell" not in TARGETS, reason="needs AVX2")
def test_denormal_weights_are_flushed_for_intel_and_the_callers_mode_stays():
    model = parse("g (float[n, 8] x) => (y) { y = MatMul(x, w) }", w=np.full((8, 8), 1e-40, "f"))
    session = tvm_session(model, target="haswell", threads=1)
    assert not session.run(None, {"x": np.ones((3, 8), "f")})[0].any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.skipif(cpu.host().architecture != "x86_64", reason="links for x86")
@pytest.mark.parametrize("target", ["skylake-avx512", "znver4", "alderlake"])
def test_every_kernel_compiles_for_cpus_that_this_one_may_not_be(target):
    program = compile_program([PartitionSource(every_kernel()[0])], Settings(target=target))
    assert {"avx512f", "avxvnni"} & set(program.cpu_features)
