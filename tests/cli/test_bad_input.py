"""Each mistake gets one line that names it, and a non-zero exit."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import parse, random


@pytest.fixture(autouse=True)
def files(tvm_ep, dense):
    onnx.save(dense, "m.onnx")
    Path("empty.onnx").touch()
    Path("notes.txt").write_text("Not a model.\n")
    Path("cut.onnx").write_bytes(dense.SerializeToString()[:3000])
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("autotvm.log").write_text('{"input": [], "config": {}, "result": []}\n')
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=99), "future.onnx")
    lookup = "g (int64[1] i) => (float[1, 4] y) { [lookup] y = Gather(w, i) }"
    onnx.save(parse(lookup, w=random(3, 4)), "lookup.onnx")
    onnx.save(dense, "split.onnx", save_as_external_data=True, location="lost.bin")
    Path("lost.bin").unlink()
    np.save("x.npy", random(2, 32))
    np.save("bytes.npy", random(2, 32, dtype="uint8"))
    np.save("seven.npy", np.array([7]))
    np.save("pickled.npy", np.array([{}]))
    np.savez("misnamed.npz", x=random(2, 32), skips=random(2, 48))


def assert_one_line(finished, *words):
    assert finished.status == 1
    (line,) = finished.err.splitlines()
    assert line.startswith("error: ")
    assert all(word in line for word in words), line
    assert ".cc:" not in line


@pytest.mark.parametrize("command", ["run", "explain", "bench", "tune", "compile -o out"])
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("absent.onnx", "No such file"),
        (".", "Is a directory"),
        ("empty.onnx", "is empty"),
        ("notes.txt", "not an ONNX model"),
        ("cut.onnx", "cut short"),
        ("pointer.onnx", "Git LFS"),
        ("split.onnx", "lost.bin"),
        ("future.onnx", "99"),
    ],
)
def test_a_file_that_is_no_usable_model(tvm_ep, command, file, cause):
    assert_one_line(tvm_ep(*command.split(), file), file, cause)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run m.onnx", "'x' needs a shape (rows x 32); give one, as in --shape x=1x32"),
        ("tune m.onnx", "'x' needs a shape"),
        ("run m.onnx -s skp=2x48", "did you mean 'skip'?"),
        ("run m.onnx -s 2x32", "put NAME= before it; the inputs are 'x', 'skip'"),
        ("run m.onnx -s x=2x33", "'x' is 2 x 33, but must be"),
        ("run m.onnx -s x=32", "'x' is 32, but must be"),
        ("run m.onnx -s x=-1x32", "'-1x32' is not a shape"),
        ("run m.onnx -s rows=2x2", "'rows' is a dimension"),
        ("run m.onnx -s rows=2 -s rows=3", "given twice"),
        ("run m.onnx -s rows=999999999999999999", "'x' is too large"),
        ("run m.onnx -i misnamed.npz", "misnamed.npz: the model has no input 'skips'"),
        ("run m.onnx -i x=bytes.npy", "'x' is uint8, but must be float32"),
        ("run m.onnx -i x=x.npy", "no values for 'skip'"),
        ("run m.onnx -i absent.npz", "absent.npz: No such file"),
        ("run m.onnx -i notes.txt", "notes.txt is not an .npy or .npz file"),
        ("run m.onnx -i x=pickled.npy", "pickled.npy is not an .npy or .npz file"),
        ("run m.onnx -s rows=2 -o nowhere/out.npz", "a folder that exists"),
        ("run m.onnx -s rows=2 -O exector=vm", "did you mean 'executor'?"),
        ("run m.onnx -s rows=2 -O vm", "KEY=VALUE"),
        ("run m.onnx -s rows=2 --executor jit", "graph or vm"),
        ("run m.onnx -s rows=2 --target haswel", "did you mean 'haswell'?"),
        ("run m.onnx -s rows=2 --tuning-file absent.jsonl", "absent.jsonl"),
        ("bench m.onnx -s rows=2 --tuning-file autotvm.log", "AutoTVM"),
        ("run lookup.onnx -i seven.npy", "lookup"),
        ("tune m.onnx -s rows=2 --minutes 0", "minutes must be more than 0"),
        ("tune m.onnx -s rows=2 -o autotvm.log", "AutoTVM"),
        ("tune m.onnx -s rows=2 -o nowhere/log.jsonl", "cannot write nowhere/log.jsonl"),
    ],
)
def test_a_bad_argument(tvm_ep, arguments, message):
    assert_one_line(tvm_ep(*shlex.split(arguments)), message)


@pytest.mark.parametrize("victim", ["m.onnx", "notes.txt"])
def test_tune_does_not_write_over_another_kind_of_file(tvm_ep, victim):
    before = Path(victim).read_bytes()
    finished = tvm_ep("tune", "m.onnx", "-s", "rows=2", "-o", victim)
    assert finished.status == 1
    assert "not a tuning log" in finished.err
    assert Path(victim).read_bytes() == before
