"""A `Program`'s code, loaded into this process."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import tvm_ffi
import tvm_ffi.libinfo

from tvm_ep.errors import OptionError
from tvm_ep.runtime import cpu
from tvm_ep.runtime.program import Entry, Program

_CPU_DEVICE, _POOLED_ALLOCATOR = 1, 2  # in the VM's numbering
_CLOSE_ON_EXEC = 1

_serial_numbers = itertools.count(1)
_libc = ctypes.CDLL(None, use_errno=True)


def refusal(architecture: str, features: Iterable[str]) -> str | None:
    """Why this CPU cannot run such code, if it cannot."""
    lacking = cpu.host().lacks(architecture, features)
    return f"the code needs {', '.join(lacking)}, which this CPU lacks" if lacking else None


def require_runnable(architecture: str, features: Iterable[str]) -> None:
    if reason := refusal(architecture, features):
        raise OptionError(
            f"cannot run the chosen target here: {reason}; leave target unset to compile for "
            "this CPU, or use `tvm-ep compile --target` to make a model for the other"
        )


class Library:
    """It must outlive the functions that it hands out, and is unloaded after them."""

    def __init__(self, program: Program, parallel_launch: int) -> None:
        """`parallel_launch` is the address of the function that runs parallel loops."""
        require_runnable(program.architecture, program.cpu_features)
        self._executable: Any = None
        self._machines: list[tvm_ffi.Module] = []  # a VM's functions do not keep it alive
        if program.bytecode:
            load_bytecode = _runtime_function("ffi.Module.load_from_bytes.relax.VMExecutable")
            self._executable = load_bytecode(program.bytecode)
        self._module = _load(program.library, parallel_launch)
        if self._executable is not None:
            self._executable.import_module(self._module)

    def plan(self, entry: Entry) -> tvm_ffi.Function:
        return self._module[f"{entry.symbol}_plan"]

    def main(self, entry: Entry) -> tvm_ffi.Function:
        """A function for one run at a time: a VM is not thread-safe, so each call makes another."""
        if self._executable is None:
            return self._module[f"{entry.symbol}_main"]
        machine = self._executable["vm_load_executable"]()
        machine["vm_initialization"](_CPU_DEVICE, 0, _POOLED_ALLOCATOR)
        self._machines.append(machine)
        return machine[f"{entry.symbol}_main"]


def _load(code: bytes, parallel_launch: int) -> tvm_ffi.Module:
    """From memory, so that no folder has to be writable or to allow execution."""
    descriptor = _libc.memfd_create(b"tvm_ep", _CLOSE_ON_EXEC)  # conda's `os` module lacks it
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "a file in memory")
    with open(descriptor, "wb") as file, _passing_path(descriptor) as path:
        file.write(code)
        file.flush()
        module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
        symbols = ctypes.CDLL(path)
    if hasattr(symbols, "__TVMBackendParallelLaunch"):
        ctypes.c_void_p.in_dll(symbols, "__TVMBackendParallelLaunch").value = parallel_launch
    _libc.dlclose(ctypes.c_void_p(symbols._handle))  # ctypes never would; `module` holds it open
    return module


@contextlib.contextmanager
def _passing_path(descriptor: int) -> Iterator[str]:
    """A path to the descriptor that was never used before, and that leads nowhere afterwards.

    Descriptors are reused. dlopen answers a path that it knows with the library it already has. And
    a backtrace, such as tvm-ffi takes for any error, maps whatever file is then at that path.
    """
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_serial_numbers):b}")
    folder = os.open("/proc/self/fd", os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{detour}{descriptor}"
    finally:
        os.close(folder)


@functools.cache
def _runtime_function(name: str) -> tvm_ffi.Function:
    """TVM's runtime library is 3 MB; `import tvm` would load the compiler too."""
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
    return tvm_ffi.get_global_func(name)
