"""A product by weights that are quantised in blocks, and a NumPy model of its rounding."""

import numpy as np

from tests.support import Weight, node_model, random
from tvm_ep.runtime.program.narrow import pack

ORT = {"domain": "com.microsoft"}


def padded(x, multiple):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])


def rounded_in_blocks(a, block):
    blocks = padded(a, block).reshape(len(a), -1, block)
    largest = abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (codes * (largest / np.float32(127))).reshape(len(a), -1)[:, : a.shape[1]]


def n_bits(depth, columns, bits, block, zeros, level, scale_type="float32"):
    """A model of one product with a bias, and what it must give. Its scales fit `scale_type`."""
    codes = random(columns, depth, dtype="uint8", high=1 << bits)
    scales = (random(columns, -(-depth // block)) / 9).astype(scale_type).astype("float32")
    zero = random(*scales.shape, dtype="uint8", high=1 << bits) + np.float32(zeros == "float") / 4
    given = {
        "none": None,
        "codes": pack(padded(zero.astype("uint8"), 8 // bits), bits),
        "float": zero,
    }
    zero = np.full_like(zero, 1 << bits - 1) if zeros == "none" else zero
    packed, bias = pack(padded(codes, block), bits).reshape(*scales.shape, -1), random(columns)
    operands = [
        None if x is None else Weight(x) for x in (packed, scales, given[zeros], None, bias)
    ]
    attributes = {
        "K": depth,
        "N": columns,
        "bits": bits,
        "block_size": block,
        "accuracy_level": level,
    }
    model, _ = node_model("MatMulNBits", random(1, depth), *operands, **attributes, **ORT)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    weights = (codes - zero.repeat(block, 1)[:, :depth]) * scales.repeat(block, 1)[:, :depth]

    def expected(a):
        a = rounded_in_blocks(a, block) if level == 4 and zeros != "float" else a
        return (a.astype("float64") @ weights.T + bias).astype("float32")

    return model, expected
