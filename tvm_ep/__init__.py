"""A TVM execution provider for ONNX Runtime.

session = tvm_ep.InferenceSession("model.onnx", provider="tvm")
"""

import typing as _typing

from tvm_ep import patch as _patch
from tvm_ep import session as _session
from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.patch import patch_onnxruntime
from tvm_ep.provider import plugin as _plugin
from tvm_ep.runtime.host import c_library as _c_library
from tvm_ep.session import InferenceSession, SessionOptions

if _typing.TYPE_CHECKING:
    from tvm_ep.report import Report

if _c_library.WHY_ABSENT:
    from importlib.metadata import version as _version

    __version__ = _version("tvm-ep")
else:
    __version__ = _c_library.version().decode()  # importing importlib.metadata is slow

__all__ = [
    "InferenceSession",
    "OptionError",
    "Report",
    "SessionOptions",
    "TvmEpError",
    "__version__",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "patch_onnxruntime",
    "register",
]


def __getattr__(name: str) -> type:
    """`Report` is imported when it is first used, which keeps a context model's start short."""
    if name != "Report":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tvm_ep.report import Report

    return Report


def register() -> None:
    """Lets ORT's own sessions take `providers=["tvm"]`. Calling it again does nothing."""
    _patch.register()


def get_library_path() -> str:
    """The plugin, for ORT's `register_execution_provider_library`.

    In this process it compiles. Copied alone to any other, it runs trusted context models.
    """
    return _plugin.library_path()


def get_ep_name() -> str:
    """The provider's name, by which to choose among `onnxruntime.get_ep_devices()`."""
    return _session.NAMES[1]


def get_ep_names() -> list[str]:
    """All the names that the plugin answers to."""
    return list(_session.NAMES)
