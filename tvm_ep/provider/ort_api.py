"""Calling ORT's C API through ctypes. A handle is an address, and is valid only during the
callback that brought it."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

from tvm_ep.errors import TvmEpError
from tvm_ep.provider import shim
from tvm_ep.runtime.host import c_library

Handle = int

API_VERSION = 24


class ErrorCode(IntEnum):
    """No EP_FAIL: on that, Python's `run` quietly moves the session to the CPU provider."""

    FAIL = 1
    INVALID_ARGUMENT = 2
    INVALID_GRAPH = 10
    MODEL_LOAD_CANCELED = 12
    MODEL_REQUIRES_COMPILATION = 13


class OrtError(TvmEpError):
    """A call into ORT failed."""


def function(name: str, arity: int, result: Any = c_void_p) -> Any:
    """A function that native/plugin/ort_functions.h lists, from the copy of ORT that called us.

    Every argument is an integer or a pointer, so all can be passed as pointers.
    """
    return _function_in(shim.ort_api(), name, arity, result)


@functools.cache
def _function_in(table: Handle, name: str, arity: int, result: Any) -> Any:
    address = shim.ort_function(name.encode())
    assert address, f"ort_functions.h does not list {name}"
    return ctypes.PYFUNCTYPE(result, *[c_void_p] * arity)(address)


def call(name: str, *arguments: Any) -> None:
    """Calls a function that returns a status, and raises if that is an error."""
    if status := function(name, len(arguments))(*arguments):
        check(status, f"ORT's {name}")


def check(status: Handle | None, caller: str = "the shim") -> None:
    if status:
        raise OrtError(f"{caller} failed: {take_message(status)}")


def take_message(status: Handle) -> str:
    """A status's message. The status is released."""
    message = function("GetErrorMessage", 1, c_char_p)(status).decode(errors="replace")
    release("Status", status)
    return message


def get(name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
    """The result of a function that returns it through its last parameter."""
    result = kind()
    # This is `call` and `function` again, since reading a graph comes here ten thousand times.
    called = _function_in(shim.ort_api(), name, len(arguments) + 1, c_void_p)
    if status := called(*arguments, byref(result)):
        check(status, f"ORT's {name}")
    return result.value


def text(name: str, owner: Handle) -> str:
    return (get(name, owner, kind=c_char_p) or b"").decode(errors="surrogateescape")


def model_path(graph: Handle) -> str:
    """The path of a graph's model, which is empty if the model was given as bytes."""
    return os.fsdecode(get("Graph_GetModelPath", graph, kind=c_library.PATH_TYPE) or "")


def handles(name: str, owner: Handle) -> list[Handle]:
    """The list that a function such as Node_GetInputs gives. An item that is left out is None."""
    count = get(name.replace("_Get", "_GetNum"), owner, kind=c_size_t)
    if count == 0:
        return []
    found = (c_void_p * count)()
    call(name, owner, found, count)
    return found[:]


def release(kind: str, handle: Handle) -> None:
    function(f"Release{kind}", 1, None)(handle)


def array(values: Sequence[Any], kind: Any = c_void_p) -> Any:
    return (kind * len(values))(*values)


def array_at(address: int, count: int) -> Any:
    """An array of handles that ORT owns. It may be written."""
    return (c_void_p * count).from_address(address)


def status(code: ErrorCode, message: str) -> Handle:
    return function("CreateStatus", 2)(code, message.encode(errors="backslashreplace"))
