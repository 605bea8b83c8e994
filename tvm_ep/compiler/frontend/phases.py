"""Finds the Fourier transforms whose phase a model takes.

Where a part of a bin is exactly 0, as the imaginary part of bin 0 is, its sign decides between a
phase of pi and of -pi. ORT's transform leaves a small bias there, on which models have come to
rely. No other implementation rounds the same way, so such a transform stays with ORT.
"""

from collections import defaultdict

from onnx import GraphProto, NodeProto

from tvm_ep.compiler.frontend.nesting import all_nodes, operands

REASON = "its phase is taken, which depends on how ORT's own transform rounds"

_TRANSFORMS = {"DFT", "STFT"}
_TAKE_A_PHASE = {
    *("Atan", "Asin", "Acos", "Sign"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
}
_LOSE_THE_SIGN = {
    *("Abs", "Pow", "Sqrt", "Log", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Shape", "Size"),
    *("Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "RNN"),  # which mix many bins
}


def transforms_before_a_phase(graph: GraphProto) -> set[int]:
    """The indices of those nodes. One with subgraphs counts as all that it holds."""
    found: set[int] = set()
    origins: dict[str, set[int]] = defaultdict(set)  # the transforms whose signs a tensor carries
    for index, node in enumerate(graph.node):
        op_types = {inner.op_type for inner in all_nodes([node])}
        carried = set().union(*(origins[name] for name in operands(node)))
        if op_types & _TRANSFORMS:
            carried.add(index)
        if op_types & _TAKE_A_PHASE:
            found |= carried
        if not _loses_the_sign(node):
            origins.update(dict.fromkeys(filter(None, node.output), carried))
    return found


def _loses_the_sign(node: NodeProto) -> bool:
    is_square = node.op_type == "Mul" and len(set(node.input)) == 1
    return is_square or node.op_type in _LOSE_THE_SIGN
