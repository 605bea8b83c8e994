"""Calling ORT's C API through ctypes. A handle is an address, and is valid only during the
callback that brought it."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

from tvm_ep.errors import TvmEpError
from tvm_ep.provider import shim

Handle = int

# ORT's API is a table of functions which only ever grows. These are all in version 24.
_SLOTS = {
    "CreateStatus": 0,
    "GetErrorMessage": 2,
    "CloneSessionOptions": 12,
    "CreateTensorWithDataAsOrtValue": 49,
    "CastTypeInfoToTensorInfo": 55,
    "GetOnnxTypeFromTypeInfo": 56,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetSymbolicDimensions": 63,
    "CreateCpuMemoryInfo": 69,
    "KernelContext_GetInput": 90,
    "ReleaseStatus": 93,
    "ReleaseMemoryInfo": 94,
    "ReleaseValue": 96,
    "ReleaseSessionOptions": 100,
    "AddInitializer": 150,
    "CreateOpAttr": 211,
    "ReadOpAttr": 272,
    "GetValueInfoName": 289,
    "GetValueInfoTypeInfo": 290,
    "GetModelEditorApi": 291,
    "GetKeyValuePairs": 298,
    "ReleaseKeyValuePairs": 300,
    "GetEpApi": 317,
    "GetTensorSizeInBytes": 318,
    "ValueInfo_GetInitializerValue": 326,
    "ValueInfo_GetExternalInitializerInfo": 327,
    "ValueInfo_IsConstantInitializer": 331,
    "Graph_GetModelPath": 334,
    "Graph_GetNumOperatorSets": 336,
    "Graph_GetOperatorSets": 337,
    "Graph_GetNumInputs": 338,
    "Graph_GetInputs": 339,
    "Graph_GetNumOutputs": 340,
    "Graph_GetOutputs": 341,
    "Graph_GetNumInitializers": 342,
    "Graph_GetInitializers": 343,
    "Graph_GetNumNodes": 344,
    "Graph_GetNodes": 345,
    "Graph_GetParentNode": 346,
    "Node_GetName": 349,
    "Node_GetOperatorType": 350,
    "Node_GetDomain": 351,
    "Node_GetNumInputs": 353,
    "Node_GetInputs": 354,
    "Node_GetNumOutputs": 355,
    "Node_GetOutputs": 356,
    "Node_GetNumAttributes": 359,
    "Node_GetAttributes": 360,
    "OpAttr_GetTensorAttributeAsOrtValue": 362,
    "OpAttr_GetType": 363,
    "OpAttr_GetName": 364,
    "Node_GetNumSubgraphs": 365,
    "Node_GetSubgraphs": 366,
    "Node_GetEpName": 368,
    "ReleaseExternalInitializerInfo": 369,
    "ExternalInitializerInfo_GetFilePath": 370,
    "ExternalInitializerInfo_GetFileOffset": 371,
    "GetTensorData": 378,
    "GetSessionOptionsConfigEntries": 379,
    "TensorTypeAndShape_HasShape": 390,
    "GetTensorElementTypeAndShapeDataReference": 414,
}
_SLOTS_OF_OTHER_TABLES = {
    "EpGraphSupportInfo_AddNodesToFuse": ("GetEpApi", 2),
    "CreateNode": ("GetModelEditorApi", 6),
}
API_VERSION = 24


class ErrorCode(IntEnum):
    """No EP_FAIL: on that, Python's `run` quietly moves the session to the CPU provider."""

    FAIL = 1
    INVALID_ARGUMENT = 2
    INVALID_GRAPH = 10
    MODEL_LOAD_CANCELED = 12
    MODEL_REQUIRES_COMPILATION = 13


class OrtError(TvmEpError):
    """A call into ORT failed."""


@functools.cache
def function(name: str, arity: int, result: Any = c_void_p) -> Any:
    """Every argument is an integer or a pointer, so all can be passed as pointers."""
    if name in _SLOTS:
        table, slot = shim.ort_api(), _SLOTS[name]
    else:
        getter, slot = _SLOTS_OF_OTHER_TABLES[name]
        table = function(getter, 0)()
    address = ctypes.cast(table, ctypes.POINTER(c_void_p))[slot]
    return ctypes.PYFUNCTYPE(result, *[c_void_p] * arity)(address)


def call(name: str, *arguments: Any) -> None:
    """For a function that returns a status."""
    check(function(name, len(arguments))(*arguments), f"ORT's {name}")


def check(status: Handle | None, caller: str = "the shim") -> None:
    if status:
        raise OrtError(f"{caller} failed: {take_message(status)}")


def take_message(status: Handle) -> str:
    """The status is released."""
    message = function("GetErrorMessage", 1, c_char_p)(status).decode(errors="replace")
    release("Status", status)
    return message


def get(name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
    """For a function whose last parameter is its result."""
    result = kind()
    call(name, *arguments, byref(result))
    return result.value


def text(name: str, owner: Handle) -> str:
    return (get(name, owner, kind=c_char_p) or b"").decode(errors="surrogateescape")


def handles(name: str, owner: Handle) -> list[Handle]:
    """For a pair such as Node_GetNumInputs and Node_GetInputs. What is left out is None."""
    count = get(name.replace("_Get", "_GetNum"), owner, kind=c_size_t)
    if count == 0:
        return []
    found = (c_void_p * count)()
    call(name, owner, found, count)
    return found[:]


def release(kind: str, handle: Handle) -> None:
    function(f"Release{kind}", 1, None)(handle)


def array(values: Sequence[Any], kind: Any = c_void_p) -> Any:
    return (kind * len(values))(*values)


def array_at(address: int, count: int) -> Any:
    """An array of handles that ORT owns. It may be written."""
    return (c_void_p * count).from_address(address)


def status(code: ErrorCode, message: str) -> Handle:
    return function("CreateStatus", 2)(code, message.encode(errors="backslashreplace"))
