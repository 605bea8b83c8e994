"""ORT's mixtures of experts. Each token passes through the few small networks that it chooses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm_ep.compiler.frontend.ops.blocked import unpacked
from tvm_ep.compiler.frontend.ops.elementwise import gelu
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.quantised import LONGEST_ROUNDED_BLOCK
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.experts import by_experts
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, clamp, larger, reduce, smaller, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.quantised import Quantised
from tvm_ep.compiler.ir.sizes import Size, ceildiv, product
from tvm_ep.compiler.ir.tensors import (
    at_load,
    compute,
    filled,
    move_axis,
    pointwise,
    reduced,
    reshape,
)
from tvm_ep.compiler.ir.top_k import top_k_of_rows

_SMALLEST_SHARE = 1e-8  # ORT skips an expert whose share is not above it, or is NaN.

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: larger(x, 0),
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "silu": lambda x: x * apply("sigmoid", x),
    "identity": lambda x: x,
}

_DEFAULTS: dict[str, Any] = {
    "use_sparse_mixer": 0,
    "swiglu_limit_after_activation": 0,
    "quant_type": "int",
}
"""Attributes whose other values are not supported."""


@dataclass(frozen=True)
class _Activation:
    name: str
    alpha: float
    beta: float
    limit: float

    @staticmethod
    def of(
        activation_type: str = "relu",
        swiglu_fusion: int = 0,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        swiglu_limit: float = math.inf,
        **others: Any,
    ) -> "_Activation":
        """Reads a node's remaining attributes."""
        for name, value in others.items():
            supported_if(value == _DEFAULTS.get(name), f"the attribute {name} is not supported")
        is_known = activation_type in _ACTIVATIONS or (activation_type, swiglu_fusion) == (
            "swiglu",
            1,
        )
        supported_if(is_known, f"this form of the activation {activation_type} is not supported")
        return _Activation(activation_type, activation_alpha, activation_beta, swiglu_limit)

    @property
    def parts(self) -> int:
        """The products that it takes. Their columns alternate in an expert's first matrix."""
        return 2 if self.name == "swiglu" else 1

    def __call__(self, first: Expr, *others: Expr) -> Expr:
        if not others:
            return _ACTIVATIONS[self.name](first)
        gate, linear = smaller(first, self.limit), clamp(others[0], -self.limit, self.limit)
        return gate * apply("sigmoid", gate * self.alpha) * (linear + self.beta)


@dataclass(frozen=True)
class _ExpertProduct:
    """One of an expert's two products."""

    weights: Tensor | Quantised  # [expert, part, depth, column]
    bias: Tensor | None  # [expert, column and part]

    def of(self, rows: Tensor, chosen: Tensor) -> list[Tensor]:
        """The [token, choice, column] result of each part."""
        matrices = self.weights.levels if isinstance(self.weights, Quantised) else self.weights
        experts, parts, _, columns = matrices.static_shape
        results = [by_experts(rows, chosen, self.weights, part) for part in range(parts)]
        if self.bias is None:
            return results
        expect_shape(self.bias, (experts, parts * columns), "an expert's bias")
        bias = at_load(move_axis(reshape(self.bias, (experts, columns, parts)), 2, 1))

        def biased(part: int, y: Tensor) -> Tensor:
            return compute(
                y.shape, lambda t, c, j: y[t, c, j] + bias[as_index(chosen[t, c]), part, j]
            )

        return [biased(part, y) for part, y in enumerate(results)]


@lowers("com.microsoft.MoE", dtypes=("float32", "float16"))
def mixture(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None = None,
    *third: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Tensor:
    supported_if(not any(third), "a third product is not supported")
    activation = _Activation.of(**attributes)
    experts, width, inner = _sizes_of(x, first, second, activation)
    expect_shape(first, (experts, activation.parts * inner, width), "fc1_experts_weights")
    expect_shape(second, (experts, width, inner), "fc2_experts_weights")
    layers = (
        _ExpertProduct(move_axis(_by_part(first, activation.parts), -1, -2), first_bias),
        _ExpertProduct(move_axis(_by_part(second, 1), -1, -2), second_bias),
    )
    best, chosen = _choose(x, logits, experts, k)
    shares = _softmax_at(best, best if normalize_routing_weights else logits)
    return _mixed(x, chosen, shares, layers, activation)


@lowers("com.microsoft.QMoE", dtypes=("float32", "float16"))
def quantised_mixture(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_scales: Tensor | None,
    first_bias: Tensor | None,
    second: Tensor,
    second_scales: Tensor | None = None,
    second_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_scales: Tensor | None = None,
    third_bias: Tensor | None = None,
    first_zeros: Tensor | None = None,
    second_zeros: Tensor | None = None,
    third_zeros: Tensor | None = None,
    router_weights: Tensor | None = None,
    *others: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Tensor:
    supported_if(
        not (third or third_scales or third_bias or third_zeros), "a third product is not supported"
    )
    supported_if(not any(others), "its inputs after router_weights are not supported")
    supported_if(weights_prepacked != 1, "its weights are in another order")
    activation, bits = _Activation.of(**attributes), expert_weight_bits
    supported_if(bits in (2, 4, 8), f"weights of {bits} bits are not supported")
    is_valid = block_size == 0 or (block_size >= 16 and block_size.bit_count() == 1)
    expect(is_valid, "block_size is no power of two from 16")
    experts, width, inner = _sizes_of(x, first, second, activation)
    may_round = bits == 8 or (bits == 4 and accuracy_level == 4)
    rounds_rows = may_round and 0 < block_size <= LONGEST_ROUNDED_BLOCK

    def weights(
        name: str,
        packed: Tensor,
        scales: Tensor | None,
        zeros: Tensor | None,
        parts: int,
        depth: int,
    ) -> Quantised:
        rows, blocks = packed.shape[1], depth // block_size if block_size else 1
        expect(depth % max(block_size, 8 // bits) == 0, f"the rows of {name} are not whole blocks")
        expect(packed.dtype == "uint8" and scales is not None, f"{name} needs bytes, and scales")
        assert scales is not None
        supported_if(
            all(w.recipe for w in (scales, zeros) if w), f"the scales of {name} are not weights"
        )
        expect_shape(packed, (experts, rows, depth * bits // 8), f"{name}_experts_weights")
        expect_shape(scales, (experts, rows, blocks)[: 3 if block_size else 2], f"{name}_scales")
        zero = filled(1 << bits - 1, "uint8")
        if zeros:
            count = blocks if block_size else rows
            shape = (*scales.shape[:-1], ceildiv(count * bits, 8))
            expect_shape(zeros, shape, f"{name}_zero_points")
            zero = move_axis(_by_part(unpacked(zeros, bits, count), parts), -1, -2)
        levels = move_axis(unpacked(_by_part(packed, parts), bits, depth), -1, -2)
        scale = move_axis(_by_part(scales, parts), -1, -2)
        return Quantised.of(
            levels,
            scale,
            zero,
            block=block_size,
            block_axis=2,
            narrow_bits=bits,
            rounds_rows=rounds_rows,
        )

    layers = (
        _ExpertProduct(
            weights("fc1", first, first_scales, first_zeros, activation.parts, width), first_bias
        ),
        _ExpertProduct(weights("fc2", second, second_scales, second_zeros, 1, inner), second_bias),
    )
    best, chosen = _choose(x, logits, experts, k)
    if router_weights is None:
        return _mixed(x, chosen, _softmax_at(best, best), layers, activation)
    expect_shape(router_weights, logits.shape, "router_weights")
    shares = compute(chosen.shape, lambda t, c: router_weights[t, as_index(chosen[t, c])])
    if normalize_routing_weights:
        total = reduced("add", shares, [1])
        shares = pointwise(
            lambda share, total: where(total.equals(0), 0, share / total), shares, total
        )
    return _mixed(x, chosen, shares, layers, activation)


def _sizes_of(
    x: Tensor, first: Tensor, second: Tensor, activation: _Activation
) -> tuple[int, int, int]:
    """The number of experts, a token's width, and the width inside an expert."""
    supported_if(first.recipe and second.recipe, "its experts are not weights")
    expect(x.rank in (2, 3), "the input has neither rank 2 nor 3")
    expect(first.rank == second.rank == 3, "the experts' weights do not have rank 3")
    supported_if(first.size and second.size, "its experts are empty")
    (experts, rows, _), width = first.static_shape, second.static_shape[1]
    expect(rows % activation.parts == 0, "fc1_experts_weights has an odd number of rows")
    sizes().same(x.shape[-1], width, "the widths of the input and of the experts")
    return experts, width, rows // activation.parts


def _by_part(x: Tensor, parts: int) -> Tensor:
    """[expert, column and part, ...] as [expert, part, column, the rest]."""
    experts, rows, *rest = x.shape
    return move_axis(reshape(x, (experts, rows // parts, parts, product(rest))), 2, 1)


def _choose(x: Tensor, logits: Tensor, experts: int, k: int) -> tuple[Tensor, Tensor]:
    """Each token's largest logits, and their experts. Unlike in TopK, the later wins a tie."""
    expect(1 <= k <= experts, f"k is {k}, and there are {experts} experts")
    expect_shape(logits, (product(x.shape[:-1]), experts), "router_probs")
    backwards = compute(logits.shape, lambda t, e: logits[t, experts - 1 - e])
    best, places = top_k_of_rows(backwards, k, largest=True)
    return best, pointwise(lambda place: experts - 1 - place, places)


def _softmax_at(best: Tensor, logits: Tensor) -> Tensor:
    """The softmax over `logits`, at the `best` of them, whose first is the largest."""

    def power(values: Tensor, token: Size, place: Size) -> Expr:
        return apply("exp", values[token, place] - best[token, 0])

    total = compute(
        best.shape[:1], lambda t: reduce("add", logits.shape[1:], lambda e: power(logits, t, e))
    )
    return compute(best.shape, lambda t, c: power(best, t, c) / total[t])


def _mixed(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    layers: tuple[_ExpertProduct, _ExpertProduct],
    activation: _Activation,
) -> Tensor:
    (tokens, k), width = chosen.shape, x.shape[-1]
    hidden = pointwise(activation, *layers[0].of(reshape(x, (tokens, 1, width)), chosen))
    (results,) = layers[1].of(hidden, chosen)
    terms = compute(
        results.shape,
        lambda t, c, j: where(shares[t, c] > _SMALLEST_SHARE, shares[t, c] * results[t, c, j], 0),
    )
    y = compute((tokens, width), lambda t, j: reduce("add", [k], lambda c: terms[t, c, j]))
    return reshape(y, x.shape)
