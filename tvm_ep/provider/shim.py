"""The plugin's native half, and the functions that it exports. `runtime/native/` has its source."""

import atexit
import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from enum import IntEnum
from typing import Any

from tvm_ep.runtime.host.c_library import declare

_PYTHON_API = (
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyObject_CallFunction",
    "PyLong_AsVoidPtr",
    "Py_DecRef",
    "PyErr_Fetch",
    "PyErr_NormalizeException",
    "PyErr_Clear",
)

ANY_TARGET = -1


class Method(IntEnum):
    """What the shim can ask of a provider, as in plugin.h."""

    GET_CAPABILITY = 0
    COMPILE = 1
    ADD_VARIANT = 2
    EQUIP_RUNNER = 3


class Origin(ctypes.Structure):
    """Where the code of a node that the shim loaded came from, as in plugin.h."""

    _fields_ = (
        ("target", c_size_t),
        ("ort_indexes", ctypes.POINTER(c_int64)),
        ("record", ctypes.c_char * 33),
    )


class Held(ctypes.Structure):
    """An archive that a provider holds in memory, and the address of the next, as in plugin.h."""

    _fields_ = (
        ("next", c_void_p),
        ("data", c_void_p),
        ("size", c_size_t),
        ("description", c_char_p),
    )


class _Hooks(ctypes.Structure):
    """The functions through which the shim calls Python, as in python.c."""

    _fields_ = (
        ("api", c_void_p * len(_PYTHON_API)),
        ("create", ctypes.py_object),
        ("explain", ctypes.py_object),
    )


class NativeProvider:
    """A session's provider in the shim. Its nodes and their payloads live as long as this."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        _hold_provider(handle)
        weakref.finalize(self, _drop_provider, handle).atexit = False


def attach(create: Callable[..., Any], explain: Callable[[BaseException], int]) -> None:
    """From now until Python exits, the shim asks Python what to claim, and can compile."""
    addresses = (ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _PYTHON_API)
    hooks = _Hooks((c_void_p * len(_PYTHON_API))(*addresses), create, explain)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(hooks))  # a thread may outlast this module
    _attach(ctypes.byref(hooks))
    atexit.register(_attach, None)


_attach = declare("attach", None, c_void_p)
_hold_provider = declare("hold_provider", None, c_void_p)
_drop_provider = declare("drop_provider", None, c_void_p)
ort_api = declare("ort_api", c_void_p)
ort_function = declare("ort_function", c_void_p, c_char_p)
is_overridden = declare("is_overridden", c_bool, c_void_p, c_char_p)
configure = declare("configure", None, c_void_p, c_int, c_bool, c_bool)
set_compatibility = declare("set_compatibility", None, c_void_p, c_char_p)
set_terminated = declare("set_terminated", None, c_uint32, c_bool)
claim_contexts = declare("claim_contexts", c_void_p, *[c_void_p] * 4, is_slow=True)
hold_payload = declare("hold_payload", c_void_p, *[c_void_p] * 3, is_slow=True)
payloads = declare("payloads", c_void_p, c_void_p)
load_context = declare(
    "load_context", c_void_p, *[c_void_p] * 3, c_int64, c_int64, c_void_p, c_void_p, is_slow=True
)
load_contexts = declare("load_contexts", c_void_p, *[c_void_p] * 5, is_slow=True)
new_node = declare("new_node", c_void_p, c_void_p, c_int64, c_size_t, c_size_t, c_void_p, c_size_t)
add_variant = declare(
    "add_variant", c_bool, c_void_p, c_char_p, c_size_t, c_void_p, c_void_p, c_bool, c_void_p
)
variants_added = declare("variants_added", c_int64, c_void_p)
latest_run = declare("latest_run", ctypes.POINTER(c_void_p), c_void_p, c_void_p)
origin = declare("origin", ctypes.POINTER(Origin), c_void_p)
