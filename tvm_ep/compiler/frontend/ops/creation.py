"""Operators that make a tensor from sizes."""

import math

import numpy as np

from tvm_ep.compiler.frontend.ops.operands import (
    as_floats,
    as_sizes,
    axis_of,
    expect,
    expect_shape,
    limit_product,
    limit_values,
)
from tvm_ep.compiler.frontend.ops.registry import lowers, moves
from tvm_ep.compiler.frontend.signature import FLOATS, NUMBERS, dtype_of
from tvm_ep.compiler.ir.expr import Expr, const, lift, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Shape, Size, ceildiv, maximum
from tvm_ep.compiler.ir.tensors import compute, constant, from_sizes, replaced, reshape
from tvm_ep.runtime.program.recipe import Array


def as_shape(operand: Tensor) -> Shape:
    shape = as_sizes(operand, "shape")
    for size in shape:
        sizes().require(size, 0, "the shape has a negative size")
    limit_product(shape)
    return shape


@moves("Constant")
def constant_(*, value: Array) -> Tensor:
    return constant(value)


@moves("Shape")
def shape_(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@moves("Size")
def size_(x: Tensor) -> Tensor:
    return reshape(from_sizes([x.size]), ())


@moves("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, "float32") if value is None else value
    return compute(as_shape(shape), lambda *_: const(value.item(), value.dtype.name))


@lowers("Range", dtypes=("int64", "int32", "float32", "float64"))
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    count: Size
    if start.dtype in FLOATS:
        (first,), (last,), (gap,) = (as_floats(x, "range") for x in (start, limit, delta))
        expect(gap != 0, "the step is 0")
        count = max(math.ceil((last - first) / gap), 0)
        return compute([count], lambda i: lift(i, start.dtype) * gap + first)
    (begin,), (end,), (stride,) = (as_sizes(x, "range") for x in (start, limit, delta))
    limit_values((begin, end, stride), "a bound or the step")
    sign = 1 if sizes().at_least(stride, 0) else -1
    sizes().require(stride * sign, 1, "the step is 0")
    count = maximum(ceildiv((end - begin) * sign, stride * sign), 0)
    return compute([count], lambda i: lift(begin + i * stride, start.dtype))


@moves("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    expect(x.rank == 2, "the input is not a matrix")
    kind = dtype_of(dtype) if dtype else x.dtype
    return compute(x.shape, lambda i, j: lift(j - i).equals(k).astype(kind))


@lowers("OneHot", dtypes=NUMBERS, widens=False)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (classes,) = (int(n) if isinstance(n, float) else n for n in as_sizes(depth, "depth"))
    sizes().require(classes, 1, "the depth is not positive")
    limit_product((*indices.shape, classes))
    expect_shape(values, (2,), "values")
    axis = axis_of(axis, indices.rank + 1)

    def element(*index: Size) -> Expr:
        hot = indices[replaced(index, axis)].astype("int64")
        is_hot = hot.equals(index[axis]) | hot.equals(index[axis] - classes)
        return where(is_hot, values[1], values[0])

    return compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element)
