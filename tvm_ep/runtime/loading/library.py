"""A `Program`'s code, loaded into this process."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.runtime.host import c_library, cpu, interruptions
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.loading import wire
from tvm_ep.runtime.program.program import Entry, Program
from tvm_ep.runtime.storage.digest import require_tvm

if TYPE_CHECKING:
    from tvm_ep.runtime.loading.vm import VirtualMachine

_EMPTY_IMAGE = wire.encode(bytes(8), [])


def require_runnable(architecture: str, features: Iterable[str]) -> None:
    if lacking := cpu.host().lacks(architecture, features):
        raise OptionError(
            f"cannot run the chosen target here: the code needs {', '.join(lacking)}, which this "
            "CPU lacks; leave target unset to compile for this CPU, or use `tvm-ep compile "
            "--target` to make a model for the other"
        )


class Image:
    """Machine code in executable memory. It is unloaded with this object."""

    def __init__(self, image: bytes) -> None:
        self.native = (ctypes.c_size_t * 3)()  # C's `Image`
        if not c_library.load_image(image, len(image), self.native, problem := c_library.Problem()):
            raise TvmEpError(str(problem))
        weakref.finalize(self, c_library.unload_image, self.native).atexit = False


def why_no_code_runs() -> str:
    """Why the system lets this process run no generated code at all, or else an empty text."""
    try:
        Image(_EMPTY_IMAGE)
    except TvmEpError as error:
        return str(error)
    return ""


def new_vm(program: Program, entry: Entry) -> "VirtualMachine":
    require_tvm("the VM")
    with forks_held_off(), interruptions.postponed():
        from tvm_ep.runtime.loading.vm import VirtualMachine
    return VirtualMachine(program.bytecode, f"{entry.symbol}_main")
