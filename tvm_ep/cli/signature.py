"""A model's inputs, read first so that a mistake is found before the compile, not after it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tvm_ep.errors import InvalidInputError

Dimension = int | str | None  # fixed, named, or free with no name


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype | None  # None if it is not a tensor
    shape: tuple[Dimension, ...] | None  # None if even the rank is unknown
    optional: bool  # an initializer that may be overridden

    def describe_shape(self) -> str:
        if self.shape is None:
            return "any shape"
        return " x ".join("?" if size is None else str(size) for size in self.shape) or "a scalar"


def read_inputs(model: Path | bytes) -> dict[str, Input]:
    graph = _load(model).graph
    initializers = {tensor.name for tensor in graph.initializer}
    return {value.name: _to_input(value, value.name in initializers) for value in graph.input}


def _load(model: Path | bytes) -> onnx.ModelProto:
    if isinstance(model, bytes):
        return onnx.load_from_string(model)
    data = model.read_bytes()
    if not data:
        raise InvalidInputError(f"{model} is empty, not an ONNX model")
    if data.startswith(b"version https://git-lfs"):
        raise InvalidInputError(f"{model} is a Git LFS pointer; fetch it with `git lfs pull`")
    try:
        proto = onnx.load_from_string(data)
    except Exception:  # which one depends on protobuf's back end
        proto = onnx.ModelProto()
    if not proto.HasField("graph"):
        raise InvalidInputError(f"{model} is not an ONNX model, or is cut short")
    _check_external_data(proto, model)
    return proto


def _check_external_data(proto: onnx.ModelProto, path: Path) -> None:
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    for name in sorted({entry.value for entry in entries if entry.key == "location"}):
        if not (path.parent / name).exists():
            raise InvalidInputError(
                f"{path} keeps weights in {path.parent / name}, which is missing"
            )


def _to_input(value: onnx.ValueInfoProto, optional: bool) -> Input:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return Input(value.name, None, None, optional)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = tuple(map(_to_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Input(value.name, dtype, shape, optional)


def _to_dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return None if dimension.dim_param in ("", "?") else dimension.dim_param
