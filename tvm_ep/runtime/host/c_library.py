"""The native library, which `native/` builds: the plugin, and the loader of generated code.

Where there is none, as on macOS, all still imports. `WHY_ABSENT` then says why.
"""

import ctypes
import os
import platform
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NoReturn

from tvm_ep.errors import TvmEpError

# pyproject.toml names the same systems.
_NAMES = {
    ("linux", "x86_64"): "libtvm_ep.so",
    ("linux", "aarch64"): "libtvm_ep.so",
    ("win32", "AMD64"): "tvm_ep.dll",
}


def _as_ort_takes_it(path: str) -> str:
    """On Windows, a path's short form, as ORT loads no plugin from outside the ANSI code page."""
    if sys.platform == "win32" and not path.isascii():
        short = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short))
        return short.value or path
    return path


def _find() -> tuple[str, str]:
    """The library's path, or else why there is none."""
    if not (name := _NAMES.get((sys.platform, platform.machine()))):
        return "", (
            "tvm_ep generates code only for Linux on x86-64 or AArch64 and for Windows on x86-64, "
            f"and this is {sys.platform} on {platform.machine()}"
        )
    # A wheel puts it beside the package. An editable install puts it on the path, far from here.
    for folder in (os.path.join(__file__, *[os.pardir] * 4), *sys.path):
        if os.path.exists(path := os.path.abspath(os.path.join(folder, "tvm_ep.libs", name))):
            return _as_ort_takes_it(path), ""
    return "", "this install of tvm_ep lacks its native library; install it again with pip or uv"


PATH, WHY_ABSENT = _find()

PATH_TYPE = ctypes.c_wchar_p if sys.platform == "win32" else c_char_p
"""The C type of ORT's paths."""

if PATH:
    _keeping_gil, _releasing_gil = ctypes.PyDLL(PATH), ctypes.CDLL(PATH)


class Problem(ctypes.Structure):
    """C's `Problem`, in which a function says why it failed."""

    _fields_ = (("text", ctypes.c_char * 1024),)

    def __str__(self) -> str:
        return self.text.decode(errors="replace")


def address_of(name: str) -> int:
    return ctypes.cast(_keeping_gil[name], c_void_p).value or 0


def refuse(*arguments: Any) -> NoReturn:
    """Stands in for each of the library's functions where it is absent."""
    raise TvmEpError(f"this cannot be done here: {WHY_ABSENT}")


def declare(name: str, result: Any, *arguments: Any, is_slow: bool = False) -> Any:
    """The library's function `tvm_ep_<name>`. Other threads go on during a slow one."""
    if WHY_ABSENT:
        return refuse
    function = getattr(_releasing_gil if is_slow else _keeping_gil, f"tvm_ep_{name}")
    function.restype, function.argtypes = result, arguments
    return function


version = declare("version", c_char_p)
usable_cores = declare("usable_cores", c_int, c_char_p)
find_import = declare("import", c_void_p, c_char_p)
load_image = declare("load_image", c_bool, c_char_p, c_size_t, c_void_p, POINTER(Problem))
unload_image = declare("unload_image", None, c_void_p)
