"""Targets are read in every form, and a bad one is refused before LLVM sees it."""

import pytest

from tests.support import parse, tvm_session
from tvm_ep.compiler.cpu.target import resolve_target
from tvm_ep.errors import OptionError
from tvm_ep.runtime import cpu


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
