"""A TVM execution provider for ONNX Runtime.

session = tvm_ep.InferenceSession("model.onnx", provider="tvm")
"""

from tvm_ep import session as _session
from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.patch import patch_onnxruntime
from tvm_ep.provider import plugin as _plugin
from tvm_ep.report import Report
from tvm_ep.runtime import c_library as _c_library
from tvm_ep.session import InferenceSession, SessionOptions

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


def register() -> None:
    """Lets ORT's own sessions take `providers=["tvm"]`. Calling it again does nothing."""
    _plugin.register()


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
