"""ONNX's operators, one file a family. Each function both judges a node and lowers it."""

from tvm_ep.compiler.frontend.ops import (
    attention,
    contrib,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    movement,
    normalisation,
    pooling,
    quantised,
    recurrent,
    reduction,
    resize,
    sampling,
)

__all__ = [
    "attention",
    "contrib",
    "control",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "linear",
    "movement",
    "normalisation",
    "pooling",
    "quantised",
    "recurrent",
    "reduction",
    "resize",
    "sampling",
]
