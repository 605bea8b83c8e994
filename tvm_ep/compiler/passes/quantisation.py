"""Moves the scales of quantised tensors outside the products, pools and sums that read them.

Lowering leaves float32 steps between `dequantise` and `Quantise`, whatever the operators were. This
pass makes them steps on the levels, which round as ORT's own kernels do.
"""

import dataclasses
import functools
from collections.abc import Mapping

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, const, fma, nearest_level, where
from tvm_ep.compiler.ir.graph import Graph, Tensor, TensorOperation, current
from tvm_ep.compiler.ir.products import Convolution, Exact, MatMul
from tvm_ep.compiler.ir.quantised import (
    BlockedMatMul,
    Quantise,
    Quantised,
    known_value,
)
from tvm_ep.compiler.ir.tensors import (
    cast,
    copy,
    pointwise,
    precomputed,
    reshape,
    transpose,
)

_SHORTEST_BLOCK = 16  # of which any other must be a multiple, so that it fills whole words
_KEEP_LEVELS = ("dequantise", "transpose", "reshape", "select")


@dataclasses.dataclass(frozen=True)
class _IntegerProduct:
    """A float32 product that is an exact one of levels, times `scale`."""

    operation: MatMul | Convolution
    scale: Tensor

    def total(self, bias: Tensor | None = None) -> Tensor:
        total, exact = Tensor(self.operation.result.shape, "int32"), self.operation.exact
        assert exact is not None
        store, value = TensorOperation.into(total)
        exact = dataclasses.replace(exact, bias=bias)
        current().add(dataclasses.replace(self.operation, store=store, value=value, exact=exact))
        return total

    def real(self) -> Tensor:
        return pointwise(lambda y, scale: y.astype("float32") * scale, self.total(), self.scale)


def move_scales(graph: Graph) -> None:
    products: dict[Tensor, _IntegerProduct] = {}
    nodes = {step.writes[0]: step.nodes for step in graph.steps}
    for step in graph.rebuilding():
        operation, result = step.computation, step.writes[0]
        if isinstance(operation, Quantise):
            graph.define(result, lambda each: _quantised(each, products, nodes), operation)
        elif not isinstance(operation, MatMul | Convolution) or operation.exact:
            graph.steps.append(step)
        elif product := _as_integers(operation):
            products[result] = product
            graph.define(result, _IntegerProduct.real, product)
        elif blocked := _as_blocked(operation):
            graph.add(blocked)
        else:
            graph.steps.append(step)
            if reason := _why_in_floats(operation):
                graph.remarks.append(f"'{step.nodes[-1]}' runs in float32, since {reason}")


def quantised_form(x: Tensor) -> Quantised | None:
    """What a tensor is in levels, if it only rearranges or selects from a dequantised tensor."""
    derivation = x.derivation
    if derivation is None or derivation.operation not in _KEEP_LEVELS:
        return None
    if derivation.operation == "dequantise":
        found: Quantised = derivation.argument[0]
        return found
    if (source := quantised_form(derivation.operands[0])) is None:
        return None
    parts = source.levels, source.scale, source.zero
    if derivation.operation == "transpose":
        levels, scale, zero = (transpose(part, derivation.argument) for part in parts)
        axis = derivation.argument.index(source.block_axis)
        return dataclasses.replace(
            source, levels=levels, scale=scale, zero=zero, block_axis=axis, rounds_rows=False
        )
    if (
        derivation.operation == "reshape"
        and source.levels.rank == 1
        and x.shape[:1] == source.levels.shape
    ):
        levels, scale, zero = (reshape(part, (part.size, *x.shape[1:])) for part in parts)
        return dataclasses.replace(source, levels=levels, scale=scale, zero=zero)  # as a bias is
    if not source.is_per_tensor or source.table:
        return None
    if derivation.operation == "select" and not (known_value(source.scale) or 0) > 0:
        return None
    is_selection = derivation.operation == "select"
    move = derivation.argument[0] if is_selection else functools.partial(reshape, shape=x.shape)
    levels = current().once((x, "levels"), lambda: move(source.levels))
    scale, zero = (reshape(part, [1] * x.rank) for part in parts[1:])
    return Quantised(levels, scale, zero, narrow_bits=source.narrow_bits)


def _operands(operation: MatMul | Convolution) -> tuple[Quantised | None, Quantised | None]:
    if isinstance(operation, MatMul):
        return quantised_form(operation.left), quantised_form(operation.right)
    return quantised_form(operation.image), quantised_form(operation.weights)


def _is_bytes(x: Quantised) -> bool:
    return x.levels.dtype in ("uint8", "int8") and x.zero.dtype == x.levels.dtype and not x.table


def _as_integers(operation: MatMul | Convolution) -> _IntegerProduct | None:
    """The scales can wait until after the sum if they are the same for all its terms."""
    a, b = _operands(operation)
    if not (a and b and _is_bytes(a) and _is_bytes(b)) or a.block or b.block:
        return None
    if isinstance(operation, MatMul):
        if not (a.is_even_along(-1) and b.is_even_along(-2)):
            return None
        exact = dataclasses.replace(
            operation, left=a.levels, right=b.levels, exact=Exact(a.zero, b.zero)
        )
        return _IntegerProduct(exact, _times(a.scale, b.scale))
    if not (a.is_per_tensor and b.is_even_along(*range(1, b.levels.rank))):
        return None
    changes = {"image": a.levels, "weights": b.levels, "exact": Exact(a.zero, b.zero)}
    by_filter = reshape(b.scale, b.scale.shape[:-1])
    return _IntegerProduct(dataclasses.replace(operation, **changes), _times(a.scale, by_filter))  # type: ignore[arg-type]


def _times(a: Tensor, b: Tensor) -> Tensor:
    return precomputed(Expr.__mul__, a, b)


def _as_blocked(operation: MatMul | Convolution) -> BlockedMatMul | None:
    if not isinstance(operation, MatMul) or not (weights := quantised_form(operation.right)):
        return None
    is_constant = all(x.recipe for x in (weights.levels, weights.scale, weights.zero))
    if not is_constant or weights.levels.rank != 2 or weights.bits > 8 or weights.levels.size == 0:
        return None
    has_blocks = weights.block and weights.block_axis == 0
    if weights.block % _SHORTEST_BLOCK or not (
        has_blocks or (not weights.block and weights.is_even_along(0))
    ):
        return None
    return BlockedMatMul(operation.store, operation.value, operation.left, weights.unsigned())


def _why_in_floats(operation: MatMul | Convolution) -> str:
    a, b = _operands(operation)
    if not b:
        return ""
    if not a:
        return "only its second operand is quantised, in a form that is expanded beforehand"
    if not (_is_bytes(a) and _is_bytes(b)):
        return "its levels are not of 8 bits"
    return "its scales change along the axis that it sums over"


def _quantised(
    operation: Quantise,
    products: Mapping[Tensor, _IntegerProduct],
    nodes: Mapping[Tensor, tuple[str, ...]],
) -> Tensor:
    """The steps for a `Quantise`. They may stand in for the `nodes` that made its operands too."""
    real, scale, zero = operation.real, operation.scale, operation.zero
    if (same := quantised_form(real)) and _keeps_levels(same, scale, zero):
        return copy(same.levels)
    derivation = real.derivation
    terms = derivation.operands if derivation and derivation.operation == "add" else (real,)
    forms = list(map(quantised_form, terms))
    graph, product = current(), products.get(terms[0])
    if product and terms[0].shape == real.shape and all(map(_is_bias, forms[1:])):
        graph.nodes = tuple(dict.fromkeys((*nodes[terms[0]], *nodes[real], *graph.nodes)))
        return _requantised(product, forms[1] if len(terms) == 2 else None, scale, zero)
    are_bytes = [form for form in forms if form and _is_bytes(form) and form.is_per_tensor]
    if len(are_bytes) == 2 and DTYPES[zero.dtype].bits == 8 and scale.size == zero.size == 1:
        graph.nodes = (*nodes[real], *graph.nodes)
        return _sum_of_levels(*are_bytes, scale=scale, zero=zero)
    return pointwise(lambda x, s, z: nearest_level(x / s, z), real, scale, zero)


def _keeps_levels(source: Quantised, scale: Tensor, zero: Tensor) -> bool:
    step = known_value(scale)
    is_alike = (known_value(source.scale), known_value(source.zero)) == (step, known_value(zero))
    is_known = step is not None and 1e-30 < step < 1e30 and known_value(zero) is not None
    return is_known and is_alike and source.levels.dtype == zero.dtype and not source.table


def _is_bias(x: Quantised | None) -> bool:
    return x is not None and x.levels.dtype == "int32" and not x.block


def _requantised(
    product: _IntegerProduct, bias: Quantised | None, scale: Tensor, zero: Tensor
) -> Tensor:
    """A bias that has the product's own scale is added to the integers, and any other after."""
    factor = precomputed(Expr.__truediv__, product.scale, scale)
    if bias is None:
        total = product.total()
        return pointwise(
            lambda y, f, z: nearest_level(y.astype("float32") * f, z), total, factor, zero
        )
    parts = (
        precomputed(Expr.__sub__, bias.levels, cast(bias.zero, "int32")),
        bias.scale,
        product.scale,
    )
    whole = precomputed(lambda b, own, shared: where(own.equals(shared), b, 0), *parts)
    rest = precomputed(
        lambda b, own, shared, s: where(own.equals(shared), 0, b.astype("float32") * own / s),
        *(*parts, scale),
    )
    return pointwise(
        lambda y, f, r, z: nearest_level(fma(y.astype("float32"), f, r), z),
        *(product.total(whole), factor, rest, zero),
    )


def _sum_of_levels(*terms: Quantised, scale: Tensor, zero: Tensor) -> Tensor:
    """The zero points come together in one term, and ties round to an even level."""
    a, b = terms
    ratios = [precomputed(Expr.__truediv__, each.scale, scale) for each in terms]
    fixed = precomputed(
        lambda z, ra, za, rb, zb: z - (ra * za + rb * zb),
        *(cast(x, "float32") for x in (zero, ratios[0], a.zero, ratios[1], b.zero)),
    )

    def element(x: Expr, y: Expr, x_ratio: Expr, y_ratio: Expr, rest: Expr) -> Expr:
        real = fma(x.astype("float32"), x_ratio, fma(y.astype("float32"), y_ratio, rest))
        return nearest_level(real, const(0, zero.dtype))

    return pointwise(element, a.levels, b.levels, *ratios, fixed)
