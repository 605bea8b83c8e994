"""A session's provider, whose Python half is imported only when the shim cannot serve alone.

The shim runs trusted context models by itself. Importing ONNX, and the rest of what reads graphs
and compiles, would take longer than loading one.
"""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tvm_ep.errors import TvmEpError
from tvm_ep.options import CODE_OPTIONS, Options, warn_about_retired
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim
from tvm_ep.provider.names import as_text
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.runtime.host import interruptions
from tvm_ep.runtime.host.lock import ProcessLock, forks_held_off

if TYPE_CHECKING:
    from tvm_ep.provider.partition import Partition
    from tvm_ep.provider.provider import Provider
    from tvm_ep.report import Report

_PYTHON_HALF = "tvm_ep.provider.provider"


@contextlib.contextmanager
def importing_meanwhile(is_needed: bool) -> Iterator[None]:
    """Imports the Python half on another thread while ORT reads the model."""
    if not is_needed or _PYTHON_HALF in sys.modules:
        yield
        return

    def load() -> None:
        with forks_held_off():
            importlib.import_module(_PYTHON_HALF)
            from tvm_ep.runtime.storage.digest import toolchain

            toolchain()  # The cache's keys need it, and it is worked out only once.

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)  # If it fails, so will the provider's own import, which says why.
        yield


class LazyProvider:
    """Answers ORT for one session: through the shim if that can, and else through a `Provider`."""

    def __init__(self, name: str, config: SessionConfig, native: Handle, threads: int) -> None:
        """`threads` is the size of the session's pool, or 0 if that is not known."""
        given = config.provider_options(name)
        with forks_held_off():  # it may import
            self._options = options = Options.parse(given)
        warn_about_retired(given)
        self._config = config
        self._native = shim.NativeProvider(native)
        self._threads = threads
        shim.configure(native, threads, options.set_output_zero_copy, options.trust_context)

        self._lock = ProcessLock()
        self._provider: Provider | None = None
        self._refusal = ""  # of the shim
        self._offered: list[tuple[str, str]] = []  # each node's name and type, if the shim claimed
        self._loaded: list[tuple[str, Handle]] = []  # each node's name, and the shim's node for it

    @property
    def partitions(self) -> list["Partition"]:
        return self._whole().partitions

    def report(self) -> "Report":
        return self._whole().report()

    def get_capability(self, graph: Handle, support: Handle) -> None:
        if not self._loaded and not self._claim_in_shim(graph, support):
            self._offered = []
            self._whole().get_capability(graph, support)

    def compile(self, count: int, graphs: int, fused: int, results: int, contexts: int) -> None:
        """Answers ORT's Compile. The addresses are of arrays with an item for each partition."""
        if not self._offered:
            self._whole().compile(count, graphs, fused, results, contexts)
            return
        api.check(shim.load_contexts(self._native.handle, graphs, fused, count, results))
        inside = (api.handles("Graph_GetNodes", each)[0] for each in api.array_at(graphs, count))
        self._loaded = list(zip(map(_name, inside), api.array_at(results, count), strict=True))

    def _claim_in_shim(self, graph: Handle, support: Handle) -> bool:
        """Whether the shim claims the graph alone. What it refuses, Python serves or explains."""
        options = self._options
        if (
            self._provider
            or not options.trust_context
            or not options.given.isdisjoint((*CODE_OPTIONS, "target", "tuning_file_path"))
            or self._config.flag("ep.context_enable")
        ):
            return False
        count = ctypes.c_size_t()
        if status := shim.claim_contexts(self._native.handle, graph, support, ctypes.byref(count)):
            self._refusal = api.take_message(status).removeprefix("[tvm_ep] ")
            return False
        nodes = api.handles("Graph_GetNodes", graph) if count else []
        self._offered = [(_name(each), api.text("Node_GetOperatorType", each)) for each in nodes]
        return bool(count)

    def _whole(self) -> "Provider":
        with self._lock:
            if self._provider is None:
                try:
                    with forks_held_off(), interruptions.postponed():
                        from tvm_ep.provider.provider import Provider
                except ModuleNotFoundError as error:  # in a slim install
                    raise TvmEpError(
                        self._refusal
                        or f"this needs the package {error.name}, which is not installed; without "
                        "it, load a model from `tvm-ep compile` with trust_context=true"
                    ) from error

                provider = Provider(self._options, self._config, self._native, self._threads)
                if self._loaded:
                    provider.adopt(self._offered, self._loaded)
                self._provider = provider
            return self._provider


def _name(node: Handle) -> str:
    """A node's name, or else its first output's, as the module `graph` names it."""
    name = api.get("Node_GetName", node, kind=ctypes.c_char_p)
    for output in () if name else filter(None, api.handles("Node_GetOutputs", node)):
        name = name or api.get("GetValueInfoName", output, kind=ctypes.c_char_p)
    return as_text(name or b"")
