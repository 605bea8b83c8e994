"""Matrix products."""

import string

from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.frontend.signature import FLOATS
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.sizes import Size, product
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    broadcast_reader,
    compute,
    filled,
    move_axis,
    reduced,
    reshape,
    transpose,
)

_MULTIPLIED = (*FLOATS, "int32", "int64", "uint32", "uint64")


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    expect(a.rank > 0 and b.rank > 0, "an operand is a scalar")
    return (
        reshape(a, (1, *a.shape)) if a.rank == 1 else a,
        reshape(b, (*b.shape, 1)) if b.rank == 1 else b,
    )


def without_added_axes(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Undoes `as_matrices` in the product."""
    rows = y.shape[-2:-1] if a.rank > 1 else ()
    columns = y.shape[-1:] if b.rank > 1 else ()
    return reshape(y, (*y.shape[:-2], *rows, *columns))


@lowers("MatMul", dtypes=_MULTIPLIED)
def mat_mul(a: Tensor, b: Tensor) -> Tensor:
    left, right = as_matrices(a, b)
    return without_added_axes(matmul(left, right), a, b)


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else arithmetic("mul", x, filled(factor, x.dtype))

    expect(a.rank == b.rank == 2, "an operand is not a matrix")
    y = scaled(mat_mul(move_axis(a, 0, transA), move_axis(b, 0, transB)), alpha)
    if c is None or beta == 0:
        return y
    result = arithmetic("add", y, scaled(c, beta))
    expect_shape(result, y.shape, "the sum with C")
    return result


Labelled = tuple[Tensor, str]


@lowers("Einsum", dtypes=_MULTIPLIED)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Contracts from left to right, each pair as one batched product."""
    terms, result_labels = _parse(equation, operands)
    extents: dict[str, Size] = {}
    for x, labels in zip(operands, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            (extents[label],) = sizes().broadcast([extents.get(label, 1)], [size])
    result, *others = (
        _distinct(x, labels, extents) for x, labels in zip(operands, terms, strict=True)
    )
    for number, other in enumerate(others):
        needed = result_labels + "".join(labels for _, labels in others[number + 1 :])
        result = _contract(
            _summed(result, needed + other[1]), _summed(other, needed + result[1]), needed
        )
    x, labels = _summed(result, result_labels)
    return transpose(x, [labels.index(label) for label in result_labels])


def _parse(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [x.rank - len(t) + 3 if "..." in t else 0 for x, t in zip(operands, terms, strict=True)]
    dots = string.digits[: max(spans)]
    terms = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, spans, strict=True)]
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    return terms, right.replace("...", dots) if arrow else dots + "".join(once)


def _distinct(x: Tensor, labels: str, extents: dict[str, Size]) -> Labelled:
    """An operand with each label once: broadcast, and along the diagonal of a repeated label."""
    distinct, full = "".join(dict.fromkeys(labels)), tuple(extents[label] for label in labels)
    if distinct == labels and full == x.shape:
        return x, labels
    read = broadcast_reader(x, full)
    shape = [extents[label] for label in distinct]
    return compute(shape, lambda *i: read([i[distinct.index(c)] for c in labels])), distinct


def _summed(operand: Labelled, needed: str) -> Labelled:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    kept = "".join(label for label in labels if label in needed)
    shape = [x.shape[labels.index(label)] for label in kept]
    return (reshape(reduced("add", x, axes), shape), kept) if axes else operand


def _contract(left: Labelled, right: Labelled, needed: str) -> Labelled:
    (a, a_labels), (b, b_labels) = left, right
    extents = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def grouped(x: Tensor, labels: str, *groups: list[str]) -> Tensor:
        ordered = transpose(x, [labels.index(label) for group in groups for label in group])
        return reshape(ordered, [product(extents[label] for label in group) for group in groups])

    y = matmul(
        grouped(a, a_labels, batch, rows, inner), grouped(b, b_labels, batch, inner, columns)
    )
    labels = "".join(batch + rows + columns)
    return reshape(y, [extents[label] for label in labels]), labels
