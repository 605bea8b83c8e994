"""Finds the block scales that float16 holds exactly, since the compiler never sees a weight."""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto

from tvm_ep.runtime.program.narrow import EXACT_IN_FLOAT16
from tvm_ep.runtime.weights.weights import Weight

_BLOCK_SCALES = {"MatMulNBits": (2,), "QMoE": (3, 6), "DequantizeLinear": (1,)}  # by input
_AT_ONCE = 1 << 16  # values, so that inexact scales are given up on early


def mark_exact_scales(graph: GraphProto, weights: Mapping[str, Weight]) -> None:
    """Notes it on their initializers, where it also becomes a part of the code's key."""
    names = weights.keys() & _scales_in(graph)
    for initializer in graph.initializer:
        if initializer.name in names and _is_exact(weights[initializer.name]):
            initializer.doc_string = EXACT_IN_FLOAT16


def _scales_in(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        places = _BLOCK_SCALES.get(node.op_type, ())
        yield from (name for place, name in enumerate(node.input) if place in places)
        for attribute in node.attribute:
            yield from _scales_in(attribute.g)


def _is_exact(weight: Weight) -> bool:
    values = weight.array.ravel()
    parts = (values[start : start + _AT_ONCE] for start in range(0, values.size, _AT_ONCE))
    with np.errstate(all="ignore"):
        is_exact = all((part.astype("float16") == part).all() for part in parts)
    weight.drop_pages()
    return is_exact
