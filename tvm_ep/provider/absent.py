"""Sessions on a system for which there is no plugin, such as macOS. ORT runs them alone."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tvm_ep.errors import TvmEpError
from tvm_ep.runtime.host.c_library import WHY_ABSENT

if TYPE_CHECKING:
    from tvm_ep.report import Report

logger = logging.getLogger(__name__)


class AbsentProvider:
    """Stands in for a session's provider, so that `report()` can say why nothing is on TVM."""

    partitions = ()

    def __init__(self, model: str | bytes) -> None:
        self._model = model

    def report(self) -> "Report":
        from tvm_ep.report import NodePlacement, Report

        nodes = (NodePlacement(*each, "cpu", WHY_ABSENT) for each in _names_and_types(self._model))
        return Report.with_nothing_on_tvm(tuple(nodes), f"No node runs on TVM, as {WHY_ABSENT}.")


def create_without_tvm(create_in_ort: Callable[[], None], is_set: Callable[[str], bool]) -> None:
    """Has ORT build a session that asked for TVM, unless its config or its model insists on TVM."""
    for key in filter(is_set, ("session.disable_cpu_ep_fallback", "ep.context_enable")):
        raise TvmEpError(f"the session sets {key}, but {WHY_ABSENT}")
    try:
        create_in_ort()
    except Exception as error:
        if "EPContext" in str(error):
            raise TvmEpError(
                f"a context model cannot run here, as {WHY_ABSENT}; load the original model"
            ) from error
        raise
    _warn_once()


@functools.cache
def _warn_once() -> None:
    logger.warning("models run on ORT's CPU provider and are no faster, as %s", WHY_ABSENT)


def _names_and_types(model: str | bytes) -> Iterator[tuple[str, str]]:
    """Those of all the nodes in a model's file or bytes. A model in ORT's own format gives none."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if isinstance(model, bytes):
            graphs: list[Any] = [onnx.load_from_string(model).graph]
        else:
            graphs = [onnx.load(model, "protobuf", load_external_data=False).graph]
    except (DecodeError, OSError):
        return
    while graphs:
        for node in graphs.pop().node:
            yield node.name or next(filter(None, node.output), ""), node.op_type
            graphs += (each.g for each in node.attribute if each.HasField("g"))
