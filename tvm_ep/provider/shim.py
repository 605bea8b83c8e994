"""The C shim's library, and the functions that it exports."""

import ctypes
import importlib.resources
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

import tvm_ffi  # noqa: F401  (its library has the symbols that the shim leaves undefined)

# Not beside __file__: an editable install keeps built files elsewhere.
PATH = str(importlib.resources.files(__package__) / "libshim.so")

_library = ctypes.PyDLL(PATH)


class Method(IntEnum):
    """What the shim can ask of a provider, as in shim.h."""

    GET_CAPABILITY = 0
    COMPILE = 1
    ADD_VARIANT = 2
    ADD_RUNNER = 3
    RAISE_FAULT = 4
    RAISE_WRONG_TYPE = 5


class NativePort(ctypes.Structure):
    """An input or output of a node, as in compute.c."""

    _fields_ = (("ort_index", c_size_t), ("onnx_type", c_int))


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_library, f"tvm_ep_{name}")
    function.restype, function.argtypes = result, arguments
    return function


def _constructor(name: str, *arguments: Any) -> Any:
    function = _declare(name, c_void_p, *arguments)
    function.errcheck = _allocated
    return function


def _allocated(address: int | None, *call: object) -> int:
    if address is None:
        raise MemoryError
    return address


set_factory = _declare("set_factory", None, c_void_p)
ort_api = _declare("ort_api", c_void_p)
new_node = _constructor("new_node", c_void_p, c_int64, c_bool, c_size_t, c_size_t, c_void_p)
add_variant = _constructor("add_variant", c_void_p, c_void_p, c_void_p, c_size_t)
add_runner = _constructor("add_runner", c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)
latest_table = _declare("latest_table", c_void_p, c_void_p)
free_node = _declare("free_node", None, c_void_p)

PARALLEL_LAUNCH: int = ctypes.cast(_library.tvm_ep_parallel_launch, c_void_p).value or 0
