"""The steps of a pipeline that prepare a model's columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ep.compiler.frontend.ops.indexing import gather
from tvm_ep.compiler.frontend.ops.ml.scores import FEATURES, as_rows
from tvm_ep.compiler.frontend.ops.movement import concat
from tvm_ep.compiler.frontend.ops.operands import expect, supported_if
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.assumptions import UnsupportedError
from tvm_ep.compiler.ir.expr import Expr, apply, as_index, const, lift, reduce, where
from tvm_ep.compiler.ir.graph import Tensor, sizes
from tvm_ep.compiler.ir.sizes import Size, product
from tvm_ep.compiler.ir.tensors import (
    cast,
    check,
    compute,
    constant,
    crop,
    pointwise,
    reduced,
    reshape,
    window,
)
from tvm_ep.runtime.program.recipe import Array

_FEW_KEYS = 16  # up to which comparing with each beats a search
_DEFAULTS = {"int64": -1, "float32": -0.0, "float64": -0.0}


def _for_each_column(x: Tensor, values: Tensor | None) -> Tensor:
    """One value for all of an input's columns, or one for each."""
    supported_if(values, "it lacks the values for its input's type")
    assert values
    if values.size != 1:
        supported_if(x.rank in (1, 2), "its input is neither a row nor a matrix")
        sizes().same(x.shape[-1], values.size, "the numbers of its values and of the columns")
    supported_if(x.rank, "its input is a scalar")
    return values


@lowers("ai.onnx.ml.Scaler", dtypes=FEATURES)
def scaler(x: Tensor, offset: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    dtype = x.dtype if x.dtype == "float64" else "float32"
    operands = x, _for_each_column(x, offset), _for_each_column(x, scale)
    supported_if(operands[1].size == operands[2].size, "its offset and scale differ in length")
    scaled = pointwise(lambda v, a, b: (v - a) * b, *(cast(each, dtype) for each in operands))
    return cast(scaled, "float32")


@lowers("ai.onnx.ml.Imputer", dtypes=("float32", "int64"))
def imputer(
    x: Tensor,
    floats: Tensor | None = None,
    *,
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values, replaced = floats, replaced_value_float
    if x.dtype == "int64":
        integers = np.array(imputed_value_int64s, np.int64)
        values, replaced = constant(integers) if integers.size else None, replaced_value_int64

    def impute(value: Expr, substitute: Expr) -> Expr:
        is_missing = apply("is_nan", value) if math.isnan(replaced) else value.equals(replaced)
        return where(is_missing, substitute, value)

    return pointwise(impute, x, _for_each_column(x, values))


@lowers("ai.onnx.ml.Binarizer", dtypes=("float32",))
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    check(x, lambda value: apply("is_nan", value), "its input holds NaN")
    return pointwise(lambda value: (value > threshold).astype(x.dtype), x)


@lowers("ai.onnx.ml.Normalizer", dtypes=FEATURES)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    """A row whose norm is zero stays as it is."""
    supported_if(norm in ("MAX", "L1", "L2"), f"norm {norm!r} is not supported")
    rows, lowest = as_rows(cast(x, "float32")), float(np.finfo(np.float32).min)
    if norm == "MAX":
        norms = reduced("max", rows, [1], lambda value: where(value > lowest, value, lowest))
    else:
        norms = reduced("add", rows, [1], abs if norm == "L1" else lambda value: value * value)

    def normalised(value: Expr, total: Expr) -> Expr:
        result = value / total
        if norm == "L2":  # as ORT has it, which differs where a square is out of range
            size = apply("sqrt", value * value / total)
            result = where(value < 0, -size, size)
        return where(total.equals(0), value, result)

    return reshape(pointwise(normalised, rows, norms), x.shape)


@lowers("ai.onnx.ml.ArrayFeatureExtractor", dtypes=FEATURES)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    expect(x.rank > 0, "its input is a scalar")
    sizes().require(indices.size, 1, "it has no indices")
    check(indices, lambda index: index < 0, "index {value} is negative")
    rows = as_rows(x) if x.rank == 1 else x
    known = [] if indices.content is None else indices.content.ravel().tolist()
    first = known[0] if known else None
    if isinstance(first, int) and first >= 0 and known == [*range(first, first + len(known))]:
        sizes().require(rows.shape[-1], first + len(known), f"index {known[-1]} is out of range")
        return crop(rows, rows.rank - 1, first, len(known))
    return gather(rows, reshape(indices, (indices.size,)), axis=-1)


@lowers("ai.onnx.ml.FeatureVectorizer", dtypes=FEATURES)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input's rows are cut, or padded with zeros, to its stated length."""
    expect(len(inputs) == len(inputdimensions), "inputdimensions has not one size for each input")
    pieces = []
    for x, length in zip(inputs, inputdimensions, strict=True):
        supported_if(x.rank and length >= 0, "an input is a scalar, or has a negative length")
        rows = as_rows(x) if x.rank == 1 else reshape(x, (x.shape[0], product(x.shape[1:])))
        pieces.append(window(cast(rows, "float32"), (0, 0), (rows.shape[0], length)))
    return concat(*pieces, axis=1)


@lowers("ai.onnx.ml.OneHotEncoder", dtypes=FEATURES)
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int] = (), zeros: int = 1) -> Tensor:
    count = len(cats_int64s)
    supported_if(0 < count == len(set(cats_int64s)), "its categories are not distinct numbers")
    numbers, categories = cast(x, "int64"), constant(np.array(cats_int64s, np.int64))

    first = cats_int64s[0]
    are_consecutive = list(cats_int64s) == [*range(first, first + count)]

    def category(place: Size) -> Expr:
        return lift(place) + first if are_consecutive else categories[place]

    def is_unknown(number: Expr) -> Expr:
        return ~reduce("max", [count], lambda place: number.equals(category(place)))

    if not zeros:
        check(numbers, is_unknown, "{value} is an unknown category, and zeros is 0")
    return compute(
        (*x.shape, count), lambda *i: numbers[i[:-1]].equals(category(i[-1])).astype("float32")
    )


@lowers("ai.onnx.ml.LabelEncoder", dtypes=("float32", "float64", "int64"))
def label_encoder(x: Tensor, **attributes: Any) -> Tensor:
    keys, values = _listed(attributes, "keys"), _listed(attributes, "values")
    supported_if(keys.dtype == x.dtype and values.dtype.name in _DEFAULTS, "it has other types")
    supported_if(len(np.unique(keys)) == len(keys) == len(values), "its keys are not one a value")
    is_newer = any(name.endswith("_tensor") for name in attributes)
    supported_if(is_newer or (keys == keys).all(), "a key of NaN matches only from opset 4 on")
    dtype = values.dtype.name
    default = attributes.get(
        "default_int64" if dtype == "int64" else "default_float", _DEFAULTS[dtype]
    )
    missing = const(np.ravel(attributes.get("default_tensor", default))[0], dtype)
    order = np.argsort(keys)[: np.count_nonzero(keys == keys)]  # NaN would come last
    table, results = constant(keys[order]), constant(values[order])

    def encode(key: Expr) -> Expr:
        result = missing
        for value in values[keys != keys]:
            result = where(apply("is_nan", key), const(value, dtype), result)
        if len(order) > _FEW_KEYS:
            place = _search(table, key)
            return where(table[place].equals(key), results[place], result)
        for i in order:
            result = where(key.equals(const(keys[i], x.dtype)), const(values[i], dtype), result)
        return result

    return pointwise(encode, x)


def _listed(attributes: dict[str, Any], role: str) -> Array:
    """A LabelEncoder's keys or values, from whichever attribute has them."""
    for suffix, dtype in (("int64s", "int64"), ("floats", "float32"), ("tensor", None)):
        if (listed := attributes.get(f"{role}_{suffix}")) is not None:
            return np.array(listed, dtype).ravel()
    raise UnsupportedError(f"its {role} are not numbers")


def _search(table: Tensor, key: Expr) -> Size:
    """The last place in a sorted list whose value is at most the key, or else the first."""
    place, left = lift(0), table.static_shape[0]
    while left > 1:
        middle = place + left // 2
        place, left = where(table[as_index(middle)] <= key, middle, place), left - left // 2
    return as_index(place)
