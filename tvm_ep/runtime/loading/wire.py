"""The encoding in which Python tells the C loader about code, in memory and in files alike.

A number is 8 bytes, little-endian. Bytes follow their count, and a text is bytes that end in zero.
A list's items follow their count, and a tuple is just its items.
"""

import numpy as np
import onnx

from tvm_ep.runtime.program.program import TASK_FUNCTION, VM_BUILTINS, Entry, Fault, Port, Program


def encode(*items: object) -> bytes:
    return b"".join(map(_encode, items))


def _encode(item: object) -> bytes:
    match item:
        case int() | np.integer():
            return int(item).to_bytes(8, "little")
        case bytes():
            return _encode(len(item)) + item
        case str():
            return _encode(item.encode(errors="backslashreplace") + b"\0")
        case list():
            return encode(len(item), *item)
        case tuple():
            return encode(*item)
    raise TypeError(f"cannot encode {item!r}")


def describe(entry: Entry, program: Program) -> bytes:
    """An entry's functions, ports and faults, for `entry_read` in native/loader/entry.c."""
    offsets, twins = dict(program.exports), dict(entry.in_place)
    return encode(
        offsets[f"{entry.symbol}_plan"],
        *(offsets.get(name, 0) for name in (f"{entry.symbol}_main", TASK_FUNCTION, *VM_BUILTINS)),
        entry.table_size,
        *map(len, (entry.weights, entry.inputs, entry.outputs, entry.faults)),
        *((_port(port), 0) for port in entry.inputs),
        *((_port(port), 1 + twins.get(number, -1)) for number, port in enumerate(entry.outputs)),
        *map(_fault, entry.faults),
    )


def _port(port: Port) -> tuple[object, ...]:
    dtype = np.dtype(port.dtype)
    if port.texts:
        return port.name, onnx.TensorProto.STRING, dtype.itemsize, port.rank, list(port.texts)
    return port.name, onnx.helper.np_dtype_to_tensor_dtype(dtype), dtype.itemsize, port.rank


def _fault(fault: Fault) -> tuple[object, ...]:
    node, colon, complaint = fault.message.rpartition(": ")  # the node's name is only data
    before, value, after = complaint.partition("{value}")
    return fault.is_guard, bool(value), node + colon + before, after
