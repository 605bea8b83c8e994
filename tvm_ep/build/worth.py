"""Whether a partition is expected to save more time than it costs the nodes that stay with ORT.

Between its convolutions, ORT keeps images in an order of its own, and folds activations and sums
into them. A partition in their midst ends both. Costs are in passes over an element.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from onnx import GraphProto

from tvm_ep.compiler.frontend.analysis import Analysis, Verdict
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import TYPICAL_SIZE, typical

_KEEP_THEIR_OWN_ORDER = ("Conv", "QLinearConv", "FusedConv")
_COST_OF_A_CROSSING = 2
_GAIN_OF_A_PRODUCT = 3  # for each element of its result
_GAIN_OF_A_LOOP = 0.5
_NOTICEABLE = 10_000  # a few microseconds


def in_orts_order(graph: GraphProto, reasons: Sequence[str]) -> set[str]:
    """The images that ORT's own convolutions read and write."""
    left = (node for node, reason in zip(graph.node, reasons, strict=True) if reason)
    convolutions = (node for node in left if node.op_type in _KEEP_THEIR_OWN_ORDER)
    return {name for node in convolutions for name in (*node.input[:1], *node.output)}


def is_expected_to_lose(
    analysis: Analysis, group: Iterable[int], crossing: Collection[str]
) -> bool:
    """Whether a partition costs ORT's convolutions more than it saves.

    `crossing` are the partition's inputs and outputs that are `in_orts_order`.
    """
    shapes = (analysis.describe(name).type.tensor_type.shape for name in crossing)
    elements = sum(math.prod(d.dim_value or TYPICAL_SIZE for d in shape.dim) for shape in shapes)
    gain = sum(_gain(analysis.verdicts[index]) for index in group) if crossing else 0
    return _COST_OF_A_CROSSING * elements > gain + _NOTICEABLE


def _gain(verdict: Verdict) -> float:
    if verdict.trivial or not verdict.computations:
        return 0
    is_loop = all(isinstance(each, Loops) for each in verdict.computations)
    elements = typical(verdict.computations[-1].result.size)
    return elements * (_GAIN_OF_A_LOOP if is_loop else _GAIN_OF_A_PRODUCT)
