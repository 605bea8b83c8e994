"""Targets are read in every form, and a bad one is refused before LLVM sees it."""

import pytest

from tests.support import parse, tvm_session
from tvm_ep.compiler.cpu.target import resolve_target, target_for
from tvm_ep.errors import OptionError
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.tuning.tuning_log import cpu_name


@pytest.mark.parametrize(
    "text", ["haswell", "llvm -mcpu=haswell", '{"kind": "llvm", "mcpu": "haswell"}']
)
def test_a_cpu_may_be_named_in_any_form(text):
    target = resolve_target(text)
    assert (target.architecture, target.name, target.vector_bytes) == ("x86_64", "haswell", 32)


@pytest.mark.parametrize(
    ("text", "vector_bytes", "registers"),
    [("x86-64", 16, 16), ("skylake-avx512", 64, 32), ("neoverse-n1", 16, 32)],
)
def test_vectors_and_registers_follow_from_the_cpu(text, vector_bytes, registers):
    target = resolve_target(text)
    assert (target.vector_bytes, target.registers) == (vector_bytes, registers)


@pytest.mark.parametrize(
    ("text", "kilobytes"), [("haswell", 256), ("znver3", 512), ("sapphirerapids", 2048)]
)
def test_the_size_of_the_cache_follows_from_the_cpu_and_not_from_its_vectors(text, kilobytes):
    assert resolve_target(text).cache_bytes == kilobytes * 1024


def test_the_host_needs_no_feature_that_it_lacks():
    assert resolve_target("").features <= cpu.host().features


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("haswel", "did you mean 'haswell'"),
        ("pentium4", "unknown CPU"),
        ("cuda", "unknown CPU"),
        ("llvm -mcpu", "cannot be read"),
        ("{broken", "cannot be read"),
        ('{"kind": "cuda"}', "only kind 'llvm'"),
        ("llvm -mtriple=riscv64-linux-gnu", "only x86_64 and aarch64"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "unknown CPU"),
        ("llvm -mcpu=haswell -mattr=avx9", "unknown mattr"),
    ],
)
def test_a_bad_target_is_an_error_that_says_why(text, message):
    with pytest.raises(OptionError, match=message):
        resolve_target(text)


def test_a_target_that_this_cpu_cannot_run_is_refused():
    foreign = "neoverse-n1" if cpu.host().architecture == "x86_64" else "haswell"
    model = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    with pytest.raises(Exception, match=r"aarch64|x86_64"):
        tvm_session(model, fallback=True, target=foreign)


@pytest.mark.parametrize(
    "text",
    [
        "Haswell",
        " LLVM  -mcpu=HASWELL ",
        "llvm -keys=cpu -link-params=0 -mcpu=haswell -num-cores 4 -system-lib",
        '{"kind":"llvm","tag":"","keys":["cpu"],"mtriple":"x86_64-pc-linux-gnu","mcpu":"haswell"}',
    ],
)
def test_a_target_may_be_typed_as_people_and_tvm_print_it(text):
    assert resolve_target(text) == resolve_target("haswell")
    assert cpu_name(text) == "haswell"


@pytest.mark.parametrize("text", ["cpu", "CPU", "llvm", "llvm -keys=cpu ", "llvm -mcpu=native"])
def test_this_cpu_has_several_names(text):
    assert resolve_target(text) == resolve_target("")
    assert cpu_name(text) == ""


@pytest.mark.parametrize(
    "text",
    ["apple-m1", "cobalt-100", "llvm -device=arm_cpu -mtriple=arm64-linux -mattr=+v8.2a,+dotprod"],
)
def test_llvms_other_names_for_arm_cpus_work(text):
    target = resolve_target(text)
    assert target.architecture == "aarch64" and "dotprod" in target.features


@pytest.mark.parametrize(
    ("llvm_name", "like", "scheduled_for"),
    [
        ("generic", "haswell", "x86-64-v3"),
        ("generic", "cascadelake", "x86-64-v4"),
        ("k8", "haswell", "x86-64-v3"),
        ("pentium4", "nehalem", "x86-64-v2"),
        ("from-the-future", "x86-64", "x86-64"),
        ("diamondrapids", "haswell", "diamondrapids"),
        ("znver4", "nehalem", "znver4"),
        ("apple-m1", "neoverse-n1", "apple-m1"),
        ("apple-m4", "cortex-a53", "apple-m4"),
        ("generic", "neoverse-v2", "generic"),
    ],
)
def test_code_for_a_host_follows_its_features_whatever_llvm_calls_it(
    llvm_name, like, scheduled_for, capfd
):
    from tvm.target import codegen

    real = resolve_target(like)
    target = target_for(cpu.Cpu(real.architecture, "made up", real.features), llvm_name)
    assert (target.name, target.features) == (scheduled_for, real.features)
    enabled = set(map(str, codegen.llvm_get_cpu_features(target.to_tvm())))
    assert enabled.isdisjoint({"ndd", "nf", "ccmp", "push2pop2", "movrs", "sme", "rcpc", "lse"})
    assert not capfd.readouterr().err


def test_a_feature_is_dropped_if_the_cpu_hides_one_that_it_builds_on():
    reported = resolve_target("cascadelake").features - {"fma"}
    target = target_for(cpu.Cpu("x86_64", "made up", reported), "cascadelake")
    assert target.features <= reported and target.vector_bytes == 32
