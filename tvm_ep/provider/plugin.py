"""Registering with ORT, and carrying its calls and our errors across the shim."""

import contextlib
import logging
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnxruntime

from tvm_ep.errors import (
    CompileForbiddenError,
    FormatError,
    InvalidInputError,
    OptionError,
    TvmEpError,
)
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim
from tvm_ep.provider.lazy import LazyProvider
from tvm_ep.provider.ort_api import ErrorCode, Handle
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.provider.shim import Method
from tvm_ep.runtime.host import c_library, interruptions
from tvm_ep.runtime.host.lock import ProcessLock

logger = logging.getLogger(__name__)

_OLDEST_ORT = (1, 27)  # earlier ones lose the outer values of a fused If
_REGISTERED_AS = "tvm_ep"

_registering = ProcessLock()
_this_thread = threading.local()


@dataclass
class Link:
    """Joins a session to its provider, which ORT creates out of the session's sight."""

    threads: int = 0  # ORT does not tell a provider the size of its pool
    provider: LazyProvider | None = None
    option_error: str | None = None


@contextlib.contextmanager
def linking(threads: int) -> Iterator[Link]:
    """Gives the `Link` to the session that this thread creates in the block."""
    _this_thread.link = link = Link(threads)
    try:
        yield link
    finally:
        _this_thread.link = None


def library_path() -> str:
    """The plugin's path. Raises if there is none, or if this ORT is too old to load it."""
    if c_library.WHY_ABSENT:
        c_library.refuse()
    version = tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:2]))
    if version < _OLDEST_ORT:
        oldest = ".".join(map(str, _OLDEST_ORT))
        raise TvmEpError(
            f"onnxruntime {onnxruntime.__version__} is too old for tvm_ep; "
            f"run: pip install --upgrade 'onnxruntime>={oldest}'"
        )
    return c_library.PATH


def register() -> None:
    path = library_path()
    with _registering:
        if not any(device.ep_vendor == "tvm_ep" for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(_REGISTERED_AS, path)


def _create_provider(name: str, session_options: Handle, native: Handle) -> Callable[..., Handle]:
    """Makes a session's provider, as a function that the shim calls for a status or 0."""
    link: Link = getattr(_this_thread, "link", None) or Link()
    made: list[LazyProvider] = []

    def create() -> None:
        config = SessionConfig(session_options, native)
        made.append(LazyProvider(name, config, native, link.threads))

    if failure := _attempt(create, link):  # ORT would ignore it now, so it answers the next call
        return lambda *call: api.status(*failure)
    link.provider = provider = made[0]

    def answer(method: int, *arguments: int) -> Handle:
        failure = _attempt(lambda: _dispatch(provider, Method(method), arguments), link)
        return api.status(*failure) if failure else 0

    return answer


def _attempt(work: Callable[[], None], link: Link) -> tuple[ErrorCode, str] | None:
    """Does the work, and returns its error. It raises only what a signal handler raises."""

    def catching() -> tuple[ErrorCode, str] | None:
        try:
            work()
        except Exception as error:
            return _explain(error, link)
        return None

    return interruptions.unswallowed(catching)


def _dispatch(provider: LazyProvider, method: Method, arguments: tuple[int, ...]) -> None:
    match method:
        case Method.GET_CAPABILITY:
            provider.get_capability(*arguments)
        case Method.COMPILE:
            provider.compile(*arguments)
        case Method.ADD_VARIANT:
            provider.partitions[arguments[0]].add_variant(*arguments[1:])
        case Method.EQUIP_RUNNER:
            provider.partitions[arguments[0]].equip_runner(*arguments[1:])


def _interrupted(error: BaseException) -> Handle:
    """The status for an exception that came from outside a compile, such as Ctrl-C's."""
    if isinstance(error, interruptions.Cancelled):
        return api.status(ErrorCode.MODEL_LOAD_CANCELED, "[tvm_ep] the load was canceled")
    return api.status(ErrorCode.FAIL, interruptions.hold(error))


def _explain(error: Exception, link: Link) -> tuple[ErrorCode, str]:
    """An error as ORT's code and a text. A traceback would keep views of memory that ORT frees."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("returning to ORT: %s", "".join(traceback.format_exception(error)))
    if isinstance(error, OptionError):
        link.option_error = str(error)
    if isinstance(error, OptionError | InvalidInputError):
        return ErrorCode.INVALID_ARGUMENT, f"[tvm_ep] {error}"
    if isinstance(error, FormatError):
        return ErrorCode.INVALID_GRAPH, f"[tvm_ep] {error}"
    if isinstance(error, CompileForbiddenError):
        return ErrorCode.MODEL_REQUIRES_COMPILATION, f"[tvm_ep] {error}"
    if isinstance(error, TvmEpError):
        return ErrorCode.FAIL, f"[tvm_ep] {error}"
    return ErrorCode.FAIL, f"[tvm_ep] {type(error).__name__}: {error}"


if not c_library.WHY_ABSENT:
    shim.attach(_create_provider, _interrupted)
