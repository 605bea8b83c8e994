"""Mixtures of experts as one node, and a NumPy model of what they compute."""

import numpy as np
from onnx import helper

from tests.support import parse, random

ACTIVATIONS = {
    "relu": lambda u: np.maximum(u, 0),
    "gelu": lambda u: u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))),
    "silu": lambda u: u / (1 + np.exp(-u)),
    "identity": lambda u: u,
}
SWIGLU = {
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 2.0,
}


def _packed(levels, bits):
    count = 8 // bits
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % count)])
    return sum(levels[..., i::count] << bits * i for i in range(count)).astype("uint8")


def _rounded(x, block):
    blocks = x.astype("float32").reshape(-1, block)
    scale = np.maximum(abs(blocks).max(1, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / scale) * scale).ravel()


class Mixture:
    """With `bits` it is a QMoE, and else a MoE. Its inputs are x, logits and perhaps mix."""

    def __init__(
        self,
        experts=5,
        width=64,
        inner=96,
        k=2,
        bits=0,
        block=0,
        activation="swiglu",
        has_zeros=False,
        has_biases=True,
        has_mix=False,
        **attributes,
    ):
        self.experts, self.width, self.k, self.bits, self.block = experts, width, k, bits, block
        self.activation, self.has_mix = activation, has_mix
        self.attributes = {"k": k, "activation_type": activation}
        self.attributes |= (SWIGLU if activation == "swiglu" else {}) | attributes
        self.weights, self.real = {}, []
        first_rows = 2 * inner if activation == "swiglu" else inner
        for number, (rows, depth) in enumerate([(first_rows, width), (width, inner)], 1):
            self._add_matrices(number, rows, depth, has_zeros)
            if has_biases:
                self.weights[f"b{number}"] = random(experts, rows)
        names = "x logits w1 b1 w2 b2"
        if bits:
            names = "x logits w1 s1 b1 w2 s2 b2 - - - z1 z2 - mix"
            self.attributes |= {"expert_weight_bits": bits} | (
                {"block_size": block} if block else {}
            )
        inputs = {"x": width, "logits": experts} | ({"mix": experts} if has_mix else {})
        declared = ", ".join(f"float[{name}_rows, {size}] {name}" for name, size in inputs.items())
        self.model = parse(f"g ({declared}) => (y) {{ y = com.microsoft.MoE(x) }}", **self.weights)
        node = self.model.graph.node[0]
        node.op_type = "QMoE" if bits else "MoE"
        node.input[:] = [name if name in inputs | self.weights else "" for name in names.split()]
        node.attribute.extend(helper.make_attribute(*each) for each in self.attributes.items())

    def _add_matrices(self, number, rows, depth, has_zeros):
        if not self.bits:
            self.real.append(random(self.experts, rows, depth) / 8)
            self.weights[f"w{number}"] = self.real[-1]
            return
        count, block = 2**self.bits, self.block or depth
        levels = random(self.experts, rows, depth, dtype="uint8", high=count)
        scales = random(self.experts, rows, depth // block, low=0.1) * 0.6 / count
        zeros = np.full(scales.shape, count // 2)
        if has_zeros:
            zeros = random(*scales.shape, dtype="uint8", high=count)
            self.weights[f"z{number}"] = _packed(zeros if self.block else zeros[..., 0], self.bits)
        self.weights[f"w{number}"] = _packed(levels, self.bits)
        self.weights[f"s{number}"] = scales if self.block else scales[..., 0]
        self.real.append((levels - zeros.repeat(block, 2).astype(float)) * scales.repeat(block, 2))

    def feeds(self, tokens):
        feeds = {"x": random(tokens, self.width), "logits": random(tokens, self.experts)}
        return feeds | ({"mix": random(tokens, self.experts, low=0.1)} if self.has_mix else {})

    def _expert(self, number, x, rounds):
        def product(which, row):
            bias = self.weights[f"b{which}"][number] if f"b{which}" in self.weights else 0
            row = _rounded(row, self.block) if rounds else row
            return self.real[which - 1][number] @ row.astype(float) + bias

        u = product(1, x)
        if self.activation != "swiglu":
            return product(2, ACTIVATIONS[self.activation](u))
        alpha, beta, limit = (self.attributes[name] for name in list(SWIGLU)[1:])
        gate, linear = np.minimum(u[0::2], limit), np.clip(u[1::2], -limit, limit)
        return product(2, gate / (1 + np.exp(-alpha * gate)) * (linear + beta))

    def expected(self, feeds, rounds=False):
        y, normalises = np.zeros(feeds["x"].shape), self.attributes.get("normalize_routing_weights")
        for token, logits in enumerate(feeds["logits"].astype(float)):
            chosen = np.argsort(logits, kind="stable")[::-1][: self.k]
            shares = feeds["mix"][token] if self.has_mix else np.exp(logits - logits.max())
            if normalises or (self.bits and not self.has_mix):
                shares = shares / shares[chosen].sum()
            elif not self.bits:
                shares = shares / shares.sum()
            for number in chosen:
                y[token] += shares[number] * self._expert(number, feeds["x"][token], rounds)
        return y.astype("float32")
