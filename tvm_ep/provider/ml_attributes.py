"""Makes weights of what the operators of ai.onnx.ml have learnt, which ONNX keeps in attributes.

They become further inputs of the node. So they stay out of the code and of the cache's key.
"""

import weakref
from collections.abc import Mapping
from ctypes import c_int
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tvm_ep.errors import InvalidInputError
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import values
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.values import AttributeKind
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.program.trees import forest, layout, packing
from tvm_ep.runtime.storage.digest import digest

DOMAIN = "ai.onnx.ml"
FOREST = "forest"

_LEARNT = {
    "Imputer": ("imputed_value_floats",),
    "LinearClassifier": ("coefficients", "intercepts"),
    "LinearRegressor": ("coefficients", "intercepts"),
    "Scaler": ("offset", "scale"),
    "SVMClassifier": ("coefficients", "rho", "support_vectors", "prob_a", "prob_b"),
    "SVMRegressor": ("coefficients", "rho", "support_vectors"),
}
_ENSEMBLES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_OF_THE_TREES = ("nodes_", "target_", "class_", "leaf_", "tree_roots", "membership_", "base_values")
_ELEMENTS = {AttributeKind.INTS: "int64", AttributeKind.FLOATS: "float32"}

# ORT shows a node twice, to offer it and to have it compiled. The offer keeps this entry alive.
_ensembles: "weakref.WeakValueDictionary[str, Learnt]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Learnt:
    """What a node has in place of the attributes that are `is_learnt`."""

    weights: Mapping[str, Array | None]  # its further inputs, in order
    facts: Mapping[str, Any] = field(default_factory=dict)  # its further attributes
    obstacle: str = ""


def is_learnt(node: onnx.NodeProto, attribute: str) -> bool:
    if node.domain != DOMAIN:
        return False
    if node.op_type in _ENSEMBLES:
        return attribute.startswith(_OF_THE_TREES)
    return attribute in _LEARNT.get(node.op_type, ())


def read(handle: Handle, node: onnx.NodeProto) -> Learnt:
    """`node` has the other attributes already. Raises InvalidInputError for malformed trees."""
    handles = values.attribute_handles(handle).items()
    given = {
        name: array
        for name, attribute in handles
        if is_learnt(node, name) and "hitrates" not in name and (array := _array(attribute)).size
    }
    if node.op_type not in _ENSEMBLES:
        weights = {name: given.get(name) for name in _LEARNT.get(node.op_type, ())}
        if node.op_type == "SVMClassifier" and "coefficients" in given:
            return Learnt(weights, {"has_negative_weights": int(given["coefficients"].min() < 0)})
        return Learnt(weights)

    values.describe(api.handles("Node_GetInputs", handle)[0], rows := onnx.ValueInfoProto())
    kind = rows.type.tensor_type
    dtype = "float64" if kind.elem_type == onnx.TensorProto.DOUBLE else "float32"
    columns = kind.shape.dim[-1].dim_value if kind.shape.dim else 0
    others = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    shapes = [(name, array.dtype.name, array.shape) for name, array in given.items()]
    key = digest(repr((node.op_type, dtype, columns, others, shapes)), *given.values())
    try:
        found = _ensembles.get(key) or _ensemble(node.op_type, given, others, dtype, columns)
    except forest.MalformedTreesError as error:
        raise InvalidInputError(f"{node.op_type} node '{node.name}': {error}") from None
    except packing.UnsuitableTreesError as reason:
        return Learnt({}, obstacle=str(reason))
    return _ensembles.setdefault(key, found)


def _array(attribute: Handle) -> Array:
    """An attribute's numbers, or the bytes of its strings with a zero after each."""
    kind = api.get("OpAttr_GetType", attribute, kind=c_int)
    if kind == AttributeKind.TENSOR:
        return onnx.numpy_helper.to_array(values.tensor_attribute(attribute)).ravel()
    return np.frombuffer(values.attribute_bytes(attribute, kind), _ELEMENTS.get(kind, "uint8"))


def _ensemble(
    op_type: str, given: Mapping[str, Array], others: Mapping[str, Any], dtype: str, columns: int
) -> Learnt:
    """`columns` is the declared length of a row, or 0."""
    aggregate, targets = others.get("aggregate_function", b"SUM"), others.get("n_targets", 0)
    facts: dict[str, Any] = {"layout": layout.VERSION}
    if op_type == "TreeEnsemble":
        trees = forest.read_by_positions(given, targets, dtype)
    elif op_type == "TreeEnsembleRegressor":
        trees = forest.read_by_ids(given, "target", targets, dtype)
    else:
        labels = others.get("classlabels_strings") or others.get("classlabels_int64s", ())
        trees = forest.read_by_ids(given, "class", len(labels), dtype)
        if len(labels) == 2:  # ORT's rules for two classes depend on these
            weights = given.get("class_weights_as_tensor", given.get("class_weights", np.zeros(0)))
            facts["has_negative_weights"] = int((weights < 0).any())
            if voted := [number for number in (0, 1) if number in given.get("class_ids", ())]:
                facts["voted_classes"] = voted

    is_number = isinstance(aggregate, int)
    name = (
        dict(enumerate(layout.AGGREGATES)).get(aggregate, "") if is_number else aggregate.decode()
    )
    packed = packing.pack(trees, name)
    if 0 < columns < packed.columns:
        raise forest.MalformedTreesError(
            f"a node tests column {packed.columns - 1}, and the input has only {columns}"
        )
    facts |= {"word": packed.word, "votes_per_leaf": packed.votes_per_leaf}
    # The declared length is the same after a retraining, which the last tested column may not be.
    facts |= {"columns": columns or packed.columns, "is_sparse": int(packed.is_sparse)}
    base = given.get("base_values_as_tensor", given.get("base_values"))
    base = None if base is None else base.astype(dtype)
    return Learnt({FOREST: packed.array, "base_values": base}, facts)
