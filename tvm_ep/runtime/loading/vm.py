"""Running a program's bytecode on TVM's Relax VM."""

import ctypes
import functools

import tvm_ffi
import tvm_ffi.libinfo

from tvm_ep.runtime.host import c_library
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.program.program import VM_BUILTINS

_CPU_DEVICE, _POOLED_ALLOCATOR = 1, 2  # in the VM's numbering


class VirtualMachine:
    """One of the bytecode's functions, for one run at a time, since a VM is not thread-safe."""

    def __init__(self, bytecode: bytes, function: str) -> None:
        with forks_held_off():
            load_bytecode, caller = _start_runtime()
            self._executable = load_bytecode(bytecode)
            self._module = self._executable["vm_load_executable"]()
            self._module["vm_initialization"](_CPU_DEVICE, 0, _POOLED_ALLOCATOR)
            self._function = self._module[function]  # it does not keep the VM alive
        self.addresses: tuple[int, int] = self._function.__chandle__(), caller  # C's `Vm`


@functools.cache
def _start_runtime() -> tuple[tvm_ffi.Function, int]:
    """TVM's loader of bytecode, and the address of the C function that calls into a VM.

    Only TVM's runtime library is loaded, which is 3 MB; `import tvm` would load the compiler too.
    """
    ffi = tvm_ffi.libinfo.load_lib_ctypes("apache-tvm-ffi", "tvm_ffi", "RTLD_GLOBAL")
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
    for name in VM_BUILTINS:
        builtin = tvm_ffi.Function.__from_extern_c__(c_library.address_of(name))
        tvm_ffi.register_global_func(name, builtin, override=True)
    caller = ctypes.cast(ffi.TVMFFIFunctionCall, ctypes.c_void_p).value or 0
    return tvm_ffi.get_global_func("ffi.Module.load_from_bytes.relax.VMExecutable"), caller
