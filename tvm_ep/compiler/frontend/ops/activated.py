"""Products with an activation, which ORT's optimiser writes at its extended level."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm_ep.compiler.frontend.ops import elementwise
from tvm_ep.compiler.frontend.ops.convolution import conv
from tvm_ep.compiler.frontend.ops.linear import gemm
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.expr import Expr, apply, clamp
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.tensors import arithmetic, pointwise

# Each function, and the names of its parameters in the order in which FusedConv lists them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[str, ...]]] = {
    "Celu": (elementwise.celu, ("alpha",)),
    "Clip": (clamp, ("low", "high")),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (elementwise.hard_swish, ()),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (
        lambda x, alpha, beta: elementwise.softplus(x * beta) * alpha,
        ("alpha", "beta"),
    ),
    "Relu": (elementwise.relu, ()),
    "ScaledTanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, ("alpha", "beta")),
    "Selu": (elementwise.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda x: apply("sigmoid", x), ()),
    "Softplus": (elementwise.softplus, ()),
    "Softsign": (elementwise.softsign, ()),
    "Tanh": (lambda x: apply("tanh", x), ()),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
}


def _activated(y: Tensor, activation: str, values: Sequence[float | None]) -> Tensor:
    if not activation:
        return y
    function, names = _ACTIVATIONS[activation]
    expect(len(values) == len(names) and None not in values, f"{activation} needs {names}")
    return pointwise(lambda x: function(x, **dict(zip(names, values, strict=True))), y)


def _parameter_names(activation: str) -> tuple[str, ...]:
    supported_if(
        not activation or activation in _ACTIVATIONS,
        f"the activation {activation} is not supported",
    )
    return _ACTIVATIONS[activation][1] if activation else ()


@lowers("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    count = len(_parameter_names(activation))
    y = conv(x, w, bias, **attributes)
    if addend:
        expect_shape(addend, y.shape, "Z")
        y = arithmetic("add", y, addend)
    return _activated(y, activation, activation_params if count else ())


@lowers("com.microsoft.FusedGemm")
def fused_gemm(
    *operands: Any,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    values = [given.get(name) for name in _parameter_names(activation)]
    return _activated(gemm(*operands, **attributes), activation, values)
