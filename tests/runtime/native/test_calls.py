"""Calls between generated code and C. On Windows each crosses from one convention to the other."""

import platform
import re
import subprocess

import pytest

from tests.compiler.every_kernel import every_kernel
from tests.support import check, parse, random
from tvm_ep.compiler.cpu.target import resolve_target
from tvm_ep.compiler.pipeline import PartitionSource, compile_program
from tvm_ep.compiler.program.objects import building_library
from tvm_ep.compiler.settings import Settings
from tvm_ep.compiler.tir.code import CodeWriter

PROBED = r"call .*\n.*sub +%rax,%rsp"


def test_a_kernel_of_each_family_runs():
    check(*every_kernel())


def test_weights_of_4_bits_are_multiplied_by_one_row_and_by_many():
    product = "com.microsoft.MatMulNBits<K=128, N=64, bits=4, block_size=32>(x, w, scales)"
    weights = {"w": random(64, 4, 16, dtype="uint8", high=256), "scales": random(256)}
    model = parse(f"g (float[n, 128] x) => (y) {{ y = {product} }}", **weights)
    check(model, {"x": random(1, 128)}, {"x": random(70, 128)})


def test_the_c_librarys_functions_get_their_arguments(executor):
    text = """g (double[n] x, double[n] z) => (double[n] y, double[n] rest) <double ten = {10}> {
        s = Sin(x)  c = Cos(x)  t = Tanh(s)  p = Pow(z, c)  e = Pow(ten, t)
        y = Sum(s, p, e)  rest = Mod<fmod=1>(x, z)
    }"""
    feeds = {"x": random(9, dtype="f8"), "z": random(9, dtype="f8", low=0.5, high=2)}
    check(parse(text), feeds, executor=executor)


def test_a_profile_reads_the_clock_and_tasks_run_on_the_pool(executor):
    model = parse("g (float[n, 128] x) => (y) { y = MatMul(x, w) }", w=random(128, 128))
    session = check(model, {"x": random(500, 128)}, executor=executor, profile=True)
    assert all(1000 < call.nanoseconds < 60e9 for call in session.report().calls)


def disassembled(image, folder):
    (folder / "code").write_bytes(image[8 : 8 + int.from_bytes(image[:8], "little")])
    command = ["objdump", "-D", "-bbinary", "-mi386:x86-64", "--no-show-raw-insn", "code"]
    return subprocess.check_output(command, cwd=folder, text=True)


# Windows needs what these two tests check, and Wine would not show a lack of it.
needs_objdump = pytest.mark.skipif(platform.machine() != "x86_64", reason="objdump reads x86 code")


@pytest.mark.linux
@needs_objdump
def test_x86_code_has_no_large_unprobed_frame_and_keeps_nothing_below_the_stack(tmp_path):
    image = compile_program([PartitionSource(every_kernel()[0])], Settings()).image
    text = disassembled(image, tmp_path)
    frames = [int(size, 16) for size in re.findall(r"sub +\$0x(\w+),%rsp", text)]
    assert frames and max(frames) < 4096
    assert len(re.findall(PROBED, text)) == text.count("%rax,%rsp")
    assert not re.search(r"-0x\w+\(%rsp", text)


@pytest.mark.linux
@needs_objdump
def test_x86_code_probes_a_large_frame(tmp_path):
    target = resolve_target("haswell")
    with building_library(target) as objects:
        code = CodeWriter(0, target)
        code.call_symbol("callee", code.on_stack("int64", 4096).address)
        objects.add_glue([code.finish("caller")])
        objects.add_glue([CodeWriter(1, target).finish("callee")])
        image, _ = objects.link(lambda done, total: None)
    assert len(re.findall(PROBED, disassembled(image, tmp_path))) == 1
