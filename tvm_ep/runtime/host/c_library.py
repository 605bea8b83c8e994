"""The native library, which `native/` builds: the plugin, and the loader of generated code."""

import ctypes
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

# A wheel puts it beside the package. An editable install puts it on the path, far from the source.
_FOLDERS = (os.path.join(__file__, *[os.pardir] * 4), *sys.path)
_PLACES = (os.path.abspath(f"{folder or '.'}/tvm_ep.libs/libtvm_ep.so") for folder in _FOLDERS)
PATH = next(filter(os.path.exists, _PLACES), "")
if not PATH:
    raise ImportError("tvm_ep's native library has not been built; install tvm_ep with pip or uv")

_keeping_gil, _releasing_gil = ctypes.PyDLL(PATH), ctypes.CDLL(PATH)


def declare(name: str, result: Any, *arguments: Any, is_slow: bool = False) -> Any:
    """Other threads go on during a slow function."""
    function = getattr(_releasing_gil if is_slow else _keeping_gil, f"tvm_ep_{name}")
    function.restype, function.argtypes = result, arguments
    return function


version = declare("version", c_char_p)
has_feature = declare("has_feature", c_bool, c_char_p)
usable_cores = declare("usable_cores", c_int, c_char_p)
find_import = declare("import", c_void_p, c_char_p)
load_image = declare("load_image", c_bool, c_char_p, c_size_t, c_void_p, c_char_p)
unload_image = declare("unload_image", None, c_void_p)
