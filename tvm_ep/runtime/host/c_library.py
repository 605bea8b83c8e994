"""The native library, which `native/` builds: the plugin, and the loader of generated code."""

import ctypes
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

# A wheel puts it beside the package. An editable install puts it on the path, far from the source.
_FOLDERS = (os.path.join(__file__, *[os.pardir] * 4), *sys.path)
_PLACES = (os.path.abspath(f"{folder or '.'}/tvm_ep.libs/libtvm_ep.so") for folder in _FOLDERS)
PATH = next(filter(os.path.exists, _PLACES), "")
if not PATH:
    raise ImportError("tvm_ep's native library has not been built; install tvm_ep with pip or uv")

PATH_TYPE = c_char_p
"""The C type of ORT's paths."""

_keeping_gil, _releasing_gil = ctypes.PyDLL(PATH), ctypes.CDLL(PATH)


class Problem(ctypes.Structure):
    """C's `Problem`, in which a function says why it failed."""

    _fields_ = (("text", ctypes.c_char * 1024),)

    def __str__(self) -> str:
        return self.text.decode(errors="replace")


def address_of(name: str) -> int:
    return ctypes.cast(_keeping_gil[name], c_void_p).value or 0


def declare(name: str, result: Any, *arguments: Any, is_slow: bool = False) -> Any:
    """The library's function `tvm_ep_<name>`. Other threads go on during a slow one."""
    function = getattr(_releasing_gil if is_slow else _keeping_gil, f"tvm_ep_{name}")
    function.restype, function.argtypes = result, arguments
    return function


version = declare("version", c_char_p)
usable_cores = declare("usable_cores", c_int, c_char_p)
find_import = declare("import", c_void_p, c_char_p)
load_image = declare("load_image", c_bool, c_char_p, c_size_t, c_void_p, POINTER(Problem))
unload_image = declare("unload_image", None, c_void_p)
