"""One small model that reaches every family of kernels."""

import numpy as np

from tests.support import parse, random


def every_kernel():
    """A model with a kernel of each family, and its inputs."""
    model = parse(
        """g (float[n, 32, 14, 14] image, float[n, s, 24] text, int64[s] ids, uint8[n, 9] codes)
              => (float[] pooled, float[] mixed, float[] states, int32[] counts, int64[] best) {
            wide = Conv<pads=[1, 1, 1, 1]>(image, filters)
            each = Conv<group=32, strides=[2, 2]>(wide, depthwise)
            pooled = MaxPool<kernel_shape=[2, 2]>(each)
            rows = Gather(table, ids)  sum = Add(text, rows)
            normed = LayerNormalization(sum, gain)  q = MatMul(normed, w)
            k = Transpose<perm=[0, 2, 1]>(normed)  scores = MatMul(q, k)
            weights = Softmax(scores)  values = MatMul(weights, text)  mixed = Gelu(values)
            states = GRU<hidden_size=8>(text, w_gates, r_gates)
            counts = MatMulInteger(codes, bytes)
            odds = Softmax(text)  top, best = TopK(odds, three) }""",
        filters=random(32, 32, 3, 3),
        depthwise=random(32, 1, 3, 3),
        table=random(10, 24),
        gain=random(24),
        w=random(24, 24) / 20,
        w_gates=random(1, 24, 24),
        r_gates=random(1, 24, 8),
        bytes=random(9, 20, dtype="int8", low=-64, high=64),  # ORT may saturate beyond
        three=np.array([3]),
    )
    feeds = {
        "image": random(2, 32, 14, 14),
        "text": random(2, 7, 24),
        "ids": random(7, dtype="int64"),
        "codes": random(2, 9, dtype="uint8", high=256),
    }
    return model, feeds
