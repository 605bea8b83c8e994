"""A `Program`'s code, loaded into this process."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.runtime.host import c_library, cpu, interruptions
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.program.program import Entry, Program
from tvm_ep.runtime.storage.digest import require_tvm

if TYPE_CHECKING:
    from tvm_ep.runtime.loading.machine import VirtualMachine

_PROBLEM_BYTES = 1024  # as in native/stored.h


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
    """Its code is unloaded with it."""

    def __init__(self, program: Program) -> None:
        require_runnable(program.architecture, program.cpu_features)
        self.program = program
        self.image = (ctypes.c_size_t * 2)()  # an `Image`: the code's address and its size
        problem = ctypes.create_string_buffer(_PROBLEM_BYTES)
        if not c_library.load_image(program.image, len(program.image), self.image, problem):
            raise TvmEpError(f"cannot load the program: {problem.value.decode(errors='replace')}")
        weakref.finalize(self, c_library.unload_image, self.image).atexit = False

        self.machine_caller = 0
        if program.bytecode:
            require_tvm("the VM")
            with forks_held_off(), interruptions.postponed():
                from tvm_ep.runtime.loading import machine

                self.machine_caller = machine.caller()

    def new_machine(self, entry: Entry) -> "VirtualMachine":
        from tvm_ep.runtime.loading.machine import VirtualMachine

        addresses = {name: self.image[0] + offset for name, offset in self.program.exports}
        return VirtualMachine(self.program.bytecode, addresses, f"{entry.symbol}_main")
