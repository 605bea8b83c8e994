"""The native library, which `native/` builds: the plugin, and the loader of generated code."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from tvm_ep import runtime

# Not beside __file__: an editable install keeps built files in a folder of their own.
PATH = next(filter(os.path.exists, (f"{folder}/libtvm_ep.so" for folder in runtime.__path__)))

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
