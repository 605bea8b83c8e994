"""Calls between generated code and C. On Windows each crosses from one convention to the other."""

import platform
import re
import subprocess

import pytest

from tests.compiler.every_kernel import every_kernel
from tests.support import check, parse, random
from tvm_ep.compiler.pipeline import PartitionSource, compile_program
from tvm_ep.compiler.settings import Settings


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


@pytest.mark.linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="objdump reads this machine's code")
def test_x86_code_probes_large_frames_and_keeps_nothing_below_the_stack(tmp_path):
    """Windows needs both, and Wine would not show a lack of either."""
    image = compile_program([PartitionSource(every_kernel()[0])], Settings()).image
    (tmp_path / "code").write_bytes(image[8 : 8 + int.from_bytes(image[:8], "little")])
    command = ["objdump", "-D", "-bbinary", "-mi386:x86-64", "--no-show-raw-insn", "code"]
    text = subprocess.check_output(command, cwd=tmp_path, text=True)
    frames = [int(size, 16) for size in re.findall(r"sub +\$0x(\w+),%rsp", text)]
    assert frames and max(frames) < 4096
    assert len(re.findall(r"call .*\n.*sub +%rax,%rsp", text)) == text.count("%rax,%rsp") > 0
    assert not re.search(r"-0x\w+\(%rsp", text)
