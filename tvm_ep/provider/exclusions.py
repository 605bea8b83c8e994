"""Catches mistakes in the option `exclude_ops`."""

import logging
from collections.abc import Sequence

import onnx

from tvm_ep.compiler.frontend.nesting import all_nodes

logger = logging.getLogger(__name__)


def warn_about_exclusions(graph: onnx.GraphProto, exclude: Sequence[str]) -> None:
    """Warns of each word that is neither an operator that ORT knows nor a node's name.

    An operator that this model happens to lack is no mistake: options may serve many models.
    """
    if not exclude:
        return
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    known = {word for node in all_nodes(graph.node) for word in (node.name, node.op_type)}
    known.update(f"{node.domain}.{node.op_type}" for node in all_nodes(graph.node))
    for schema in get_all_operator_schema():
        known.update((schema.name, f"{schema.domain}.{schema.name}"))
    for word in exclude:
        if word not in known:
            logger.warning("exclude_ops has %r, which is no operator and no node's name", word)
