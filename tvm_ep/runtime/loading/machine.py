"""Running a program's bytecode on TVM's Relax VM."""

import ctypes
import functools
from collections.abc import Mapping

import tvm_ffi
import tvm_ffi.libinfo

from tvm_ep.runtime.host.lock import ProcessLock, forks_held_off
from tvm_ep.runtime.program.program import VM_BUILTINS

_CPU_DEVICE, _POOLED_ALLOCATOR = 1, 2  # in the VM's numbering

_registering = ProcessLock()


class VirtualMachine:
    """For one run at a time, since a VM is not thread-safe."""

    def __init__(self, bytecode: bytes, addresses: Mapping[str, int], function: str) -> None:
        # A VM finds its builtins by global names as it starts, and each program has its own.
        with _registering, forks_held_off():
            self._executable = _load_bytecode()(bytecode)
            self._module = self._executable["vm_load_executable"]()
            for name in VM_BUILTINS:
                builtin = tvm_ffi.Function.__from_extern_c__(addresses[name])
                tvm_ffi.register_global_func(name, builtin, override=True)
            self._module["vm_initialization"](_CPU_DEVICE, 0, _POOLED_ALLOCATOR)
            self._function = self._module[function]  # it does not keep the VM alive
        self.function_handle: int = self._function.__chandle__()


@functools.cache
def caller() -> int:
    """The address of the C function that calls a `function_handle`."""
    _load_bytecode()
    library = tvm_ffi.libinfo.load_lib_ctypes("apache-tvm-ffi", "tvm_ffi", "RTLD_GLOBAL")
    return ctypes.cast(library.TVMFFIFunctionCall, ctypes.c_void_p).value or 0


@functools.cache
@forks_held_off()
def _load_bytecode() -> tvm_ffi.Function:
    """TVM's runtime library is 3 MB; `import tvm` would load the compiler too."""
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
    return tvm_ffi.get_global_func("ffi.Module.load_from_bytes.relax.VMExecutable")
