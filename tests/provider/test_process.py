"""Processes that are not ours alone: with a second copy of ORT, or with no executable memory."""

import platform

import onnx
import pytest

from tests.provider.exporting import export
from tests.provider.models import dense, run_python

pytestmark = pytest.mark.linux

SECOND_ORT = """
import _ctypes, ctypes, gc, os, pathlib, sys
import onnxruntime, tvm_ep
from tests.provider.models import broadcast
from tests.support import check, random

CREATE_ENV, CREATE_SESSION, CREATE_OPTIONS, RELEASE_ENV, RELEASE_SESSION = 3, 7, 10, 92, 95
REGISTER, UNREGISTER, GET_DEVICES, APPEND_PROVIDER = 301, 302, 303, 304
feeds = {"x": random(4, 8), "z": random(4, 8)}
first = check(broadcast(), feeds)

folder = pathlib.Path(onnxruntime.__file__).parent / "capi"
library = ctypes.CDLL(str(next(folder.glob("libonnxruntime.so*"))))
table = library.OrtGetApiBase.restype = ctypes.POINTER(ctypes.c_void_p)
api = ctypes.CFUNCTYPE(table, ctypes.c_uint32)(library.OrtGetApiBase()[0])(24)

def call(slot, *values):
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(values))(api[slot])(*values)

def get(slot, *values):
    assert not call(slot, *values, ctypes.byref(result := ctypes.c_void_p()))
    return result.value

env, options = get(CREATE_ENV, 3, b"other"), get(CREATE_OPTIONS)
assert not call(REGISTER, env, b"plugin", tvm_ep.get_library_path().encode())
count = get(GET_DEVICES, env, ctypes.byref(devices := ctypes.c_void_p()))
assert not call(APPEND_PROVIDER, options, env, devices.value + 8 * (count - 1), 1, None, None, 0)
entries = lambda: len(list(pathlib.Path(os.environ["TVM_EP_CACHE_DIR"]).rglob("*.tvmep")))
before, second = entries(), get(CREATE_SESSION, env, sys.argv[1].encode(), options)
assert entries() > before  # it compiled
first.run(None, feeds)
call(RELEASE_SESSION, second)
assert not call(UNREGISTER, env, b"plugin")
call(RELEASE_ENV, env)
_ctypes.dlclose(library._handle)
gc.collect()

first.run(None, feeds | {"z": random(1, 8)})
check(broadcast(), feeds)
print(first.report().compiles)
"""

HARDENED = """
import ctypes, struct, sys
import numpy, onnxruntime, tvm_ep
from tests.provider.exporting import TRUSTED, load
from tests.provider.models import dense, rows
from tests.support import assert_close, check, cpu_session, tvm_session

def forbid(*calls):
    '''As systemd does: each call fails if its third argument has all of these bits.'''
    LOAD, AND, IF_EQUAL, RETURN, REFUSE, ALLOW = 0x20, 0x54, 0x15, 6, 0x50001, 0x7FFF0000
    lines = []
    for number, bits in calls:
        lines += [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 4, number), (LOAD, 0, 0, 32), (AND, 0, 0, bits)]
        lines += [(IF_EQUAL, 0, 1, bits), (RETURN, 0, 0, REFUSE)]
    rules = b"".join(struct.pack("HBBI", *line) for line in [*lines, (RETURN, 0, 0, ALLOW)])
    program = struct.pack("HP", len(lines) + 1, ctypes.cast(rules, ctypes.c_void_p).value)
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0 and prctl(22, 2, program, 0, 0) == 0

MMAP, MPROTECT, MEMFD_CREATE, WRITE, EXECUTE = 9, 10, 319, 2, 4
forbid((MMAP, WRITE | EXECUTE), (MPROTECT, EXECUTE))
check(dense(), rows())
check(dense(), rows(), executor="vm")
load(sys.argv[1], dense(), **TRUSTED)

forbid((MEMFD_CREATE, 0))
session, feeds = tvm_session(dense(), fallback=True), rows()
assert_close(session.run(None, feeds)[0], cpu_session(dense()).run(None, feeds)[0])
print({node.reason for node in session.report().nodes}.pop())
for create in (
    lambda: tvm_session(dense()),
    lambda: tvm_ep.InferenceSession(sys.argv[1]),
    lambda: tvm_ep.InferenceSession(sys.argv[1], provider_options=TRUSTED),
):
    try:
        create()
    except Exception as error:
        print(error)
"""


def test_a_second_copy_of_ort_compiles_and_leaves_the_first_alone(tmp_path, empty_cache_dir):
    onnx.save(dense(), tmp_path / "m.onnx")
    assert run_python(SECOND_ORT, tmp_path / "m.onnx") == "2"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86's call numbers")
def test_without_executable_memory_the_code_is_mapped_or_else_ort_runs_the_model(tmp_path):
    lines = run_python(HARDENED, export(dense(), tmp_path / "m.onnx")).splitlines()
    assert len(lines) == 4 and all("MemoryDenyWriteExecute" in line for line in lines)
