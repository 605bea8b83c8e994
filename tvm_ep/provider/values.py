"""ORT's tensors, types and attributes, as NumPy arrays and ONNX's messages."""

import ctypes
import os
import re
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t
from enum import IntEnum
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from tvm_ep.provider import ort_api as api
from tvm_ep.provider.names import as_text
from tvm_ep.provider.ort_api import Handle
from tvm_ep.runtime.host import c_library
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.weights.external_data import find_in_file
from tvm_ep.runtime.weights.weights import Weight

_TENSOR = 1  # of ORT's ONNXType
_USUAL_ATTRIBUTE = 64  # bytes, with which nearly all are read in one call


class AttributeKind(IntEnum):
    """The kinds of attribute in ORT's numbering, which is not ONNX's."""

    INT = 1
    INTS = 2
    FLOAT = 3
    FLOATS = 4
    STRING = 5
    STRINGS = 6
    GRAPH = 7
    TENSOR = 8


def text(getter: str, owner: Handle) -> str:
    return as_text(api.get(getter, owner, kind=c_char_p) or b"")


def _onnx_type(number: int) -> int:
    """ONNX's number for ORT's element type. They differ only for uint2, int2 and float8e8m0."""
    return {24: 25, 25: 26, 26: 24}.get(number, number)


def name_of(info: Handle | None) -> str:
    """A value's name, which is empty for an optional input or output that is left out."""
    return text("GetValueInfoName", info) if info else ""


def is_constant(info: Handle) -> bool:
    return api.get("ValueInfo_IsConstantInitializer", info, kind=c_bool)


def describe(info: Handle, into: onnx.ValueInfoProto) -> None:
    """Copies a value's name and type. Of a sequence, map or optional, only that it is no tensor."""
    into.name = name_of(info)
    try:
        type_info = api.get("GetValueInfoTypeInfo", info)
    except api.OrtError:  # ORT could not infer it
        return
    if not type_info:
        return
    if api.get("GetOnnxTypeFromTypeInfo", type_info, kind=c_int) != _TENSOR:
        into.type.sequence_type.SetInParent()
        return

    tensor_info = api.get("CastTypeInfoToTensorInfo", type_info)
    tensor_type = into.type.tensor_type
    tensor_type.elem_type = _onnx_type(api.get("GetTensorElementType", tensor_info, kind=c_int))
    if not api.function("TensorTypeAndShape_HasShape", 1, c_bool)(tensor_info):
        return
    tensor_type.shape.SetInParent()
    rank = api.get("GetDimensionsCount", tensor_info, kind=c_size_t)
    sizes, symbols = (c_int64 * rank)(), (c_char_p * rank)()
    api.call("GetDimensions", tensor_info, sizes, rank)
    api.call("GetSymbolicDimensions", tensor_info, symbols, rank)
    for size, symbol in zip(sizes[:], symbols[:], strict=True):
        dimension = tensor_type.shape.dim.add()
        if size >= 0:
            dimension.dim_value = size
        elif symbol:
            dimension.dim_param = as_text(symbol)


def header(value: Handle) -> TensorProto:
    """A tensor's type and dimensions, without its data."""
    number, sizes, rank = c_int(), ctypes.POINTER(c_int64)(), c_size_t()
    results = byref(number), byref(sizes), byref(rank)
    api.call("GetTensorElementTypeAndShapeDataReference", value, *results)
    return TensorProto(data_type=_onnx_type(number.value), dims=sizes[: rank.value])


def raw_data(value: Handle) -> Array:
    """A tensor's bytes, as a view of ORT's memory. It must not hold strings."""
    size = api.get("GetTensorSizeInBytes", value, kind=c_size_t)
    if size == 0:
        return np.empty(0, np.uint8)
    memory = (ctypes.c_char * size).from_address(api.get("GetTensorData", value))
    return np.frombuffer(memory, np.uint8)


def view(value: Handle) -> Array:
    """A tensor as a view of ORT's memory. Of a type smaller than a byte, it is the flat bytes."""
    tensor, data = header(value), raw_data(value)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if re.fullmatch(r"u?int[24]|float[46]_\w+", dtype.name):
        return data
    return data.view(dtype).reshape(tensor.dims)


def borrow_weight(name: str, info: Handle | Array, model_folder: Path) -> Weight:
    """A view of ORT's memory, or our own mapping of the external data that it comes from."""
    if isinstance(info, np.ndarray):  # it was made of a node's attributes
        return Weight.of(name, info)
    array = view(api.get("ValueInfo_GetInitializerValue", info))
    external = api.get("ValueInfo_GetExternalInitializerInfo", info)
    if not external:
        return Weight.of(name, array)
    path = api.function("ExternalInitializerInfo_GetFilePath", 1, c_library.PATH_TYPE)(external)
    offset = api.function("ExternalInitializerInfo_GetFileOffset", 1, c_int64)(external)
    api.release("ExternalInitializerInfo", external)
    return Weight.of(name, array, find_in_file(array, model_folder / os.fsdecode(path), offset))


def attribute_handles(node: Handle) -> dict[str, Handle]:
    """A node's attributes, sorted, since ORT's order varies and ours goes into cache keys."""
    handles = api.handles("Node_GetAttributes", node)
    return dict(sorted((text("OpAttr_GetName", handle), handle) for handle in handles))


def read_attribute(name: str, handle: Handle) -> AttributeProto | None:
    """An attribute, or None for a graph. Raises OrtError for a sparse tensor and its like."""
    kind = api.get("OpAttr_GetType", handle, kind=c_int)
    if kind == AttributeKind.GRAPH:
        return None
    if kind == AttributeKind.TENSOR:
        return AttributeProto(name=name, type=AttributeProto.TENSOR, t=tensor_attribute(handle))

    data = attribute_bytes(handle, kind)
    match kind:
        case AttributeKind.INT:
            return AttributeProto(name=name, type="INT", i=data.cast("q")[0])
        case AttributeKind.INTS:
            return AttributeProto(name=name, type="INTS", ints=data.cast("q").tolist())
        case AttributeKind.FLOAT:
            return AttributeProto(name=name, type="FLOAT", f=data.cast("f")[0])
        case AttributeKind.FLOATS:
            return AttributeProto(name=name, type="FLOATS", floats=data.cast("f").tolist())
        case AttributeKind.STRING:
            return AttributeProto(name=name, type="STRING", s=bytes(data))
        case AttributeKind.STRINGS:
            return AttributeProto(name=name, type="STRINGS", strings=bytes(data).split(b"\0")[:-1])
    raise api.OrtError(f"attribute {name} is of an unknown kind")


def attribute_bytes(handle: Handle, kind: int) -> memoryview:
    size, buffer = c_size_t(), ctypes.create_string_buffer(_USUAL_ATTRIBUTE)
    try:
        api.call("ReadOpAttr", handle, kind, buffer, len(buffer), byref(size))
    except api.OrtError:  # It has failed for want of room, and given the size.
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            api.call("ReadOpAttr", handle, kind, buffer, len(buffer), byref(size))
    return memoryview(buffer).cast("B")[: size.value]


def tensor_attribute(handle: Handle) -> TensorProto:
    value = api.get("OpAttr_GetTensorAttributeAsOrtValue", handle)
    try:
        tensor = header(value)
        if tensor.data_type == TensorProto.STRING:
            raise api.OrtError("an attribute is a tensor of strings")
        tensor.raw_data = raw_data(value).tobytes()
        return tensor
    finally:
        api.release("Value", value)
