"""A tensor's type as ONNX writes it, and as the compiler knows it.

A partition's inputs carry what the whole graph has shown: equal sizes have one name, and a small
integer tensor's `doc_string` lists its values, as numbers or such names. All of it is guarded.
"""

import json
from collections.abc import Mapping

import numpy as np
import onnx

from tvm_ep.compiler.ir.assumptions import Assumptions, UnsupportedError
from tvm_ep.compiler.ir.folding import SIZE_TYPES
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, Symbol, never_negative
from tvm_ep.runtime.recipe import Array

FLOATS = ("float32", "float64", "float16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS + INTEGERS
ANY = (*NUMBERS, "bool")

_DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in ANY}
_MOST_VALUES = 16  # in a tensor that may be read as sizes
_VALUES = "values: "
_SIGNED = "signed"


def dtype_of(code: int) -> str:
    if code not in _DTYPES:
        raise UnsupportedError(
            f"the type {onnx.TensorProto.DataType.Name(code).lower()} is not supported"
        )
    return _DTYPES[code]


def may_hold_sizes(tensor: Tensor) -> bool:
    size = tensor.size
    return (
        tensor.dtype in SIZE_TYPES
        and tensor.is_static
        and isinstance(size, int)
        and size <= _MOST_VALUES
    )


class Reader:
    """Makes the tensors that come into a graph, with one symbol for each named size."""

    def __init__(self, example: Mapping[str, Array] | None = None) -> None:
        self.example = example
        self.symbols: dict[tuple[object, int | None], Symbol] = {}

    def read(self, info: onnx.ValueInfoProto, sizes: Assumptions) -> Tensor:
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"'{info.name}' is not a tensor")
        kind = info.type.tensor_type
        dtype = dtype_of(kind.elem_type)
        if not kind.HasField("shape"):
            raise UnsupportedError(f"the rank of '{info.name}' is not known")
        dims = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in kind.shape.dim]
        given = None if self.example is None else self.example[info.name]
        if given is not None and given.ndim != len(dims):
            dims = [""] * given.ndim
        actual = [None] * len(dims) if given is None else given.shape
        shape = [
            self._size("" if dim == -1 else dim, (info.name, axis), value, False, sizes)
            for axis, (dim, value) in enumerate(zip(dims, actual, strict=True))
        ]
        tensor = Tensor(shape, dtype, info.name)
        if may_hold_sizes(tensor):
            tensor.content = self._content(info, tensor, given, sizes)
        return tensor

    def _content(
        self, info: onnx.ValueInfoProto, tensor: Tensor, given: Array | None, sizes: Assumptions
    ) -> Array:
        content = np.empty(tensor.shape, object)  # type: ignore[type-var]
        text = info.doc_string
        hints = json.loads(text.removeprefix(_VALUES)) if text.startswith(_VALUES) else []
        for i, hint in enumerate(hints if len(hints) == content.size else [""] * content.size):
            value = None if given is None else int(given.flat[i])
            signed = not isinstance(hint, str) or not hint or hint.startswith(_SIGNED)
            signed = (signed and tensor.dtype != "bool") or (value or 0) < 0
            content.flat[i] = self._size(hint, (info.name, "value", i), value, signed, sizes)
        return content

    def _size(
        self, hint: int | str, place: object, value: int | None, signed: bool, sizes: Assumptions
    ) -> Size:
        if isinstance(hint, int) and value in (None, hint):
            return hint
        key = (hint if isinstance(hint, str) and hint else place, value)
        symbol = self.symbols.setdefault(key, Symbol(f"n{len(self.symbols)}", signed))
        if value is not None:
            sizes.example[symbol] = value
        return sizes.known.get(symbol, symbol)


class Writer:
    """Describes tensors for `Reader`."""

    def __init__(self) -> None:
        self._names: dict[Size, str] = {}

    def _hint(self, size: Size) -> int | str:
        if isinstance(size, int):
            return size
        kind = "size" if never_negative(size) else _SIGNED
        return self._names.setdefault(size, f"{kind}{len(self._names)}")

    def write(self, name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        info = onnx.helper.make_tensor_value_info(name, code, list(map(self._hint, tensor.shape)))
        if tensor.content is not None and may_hold_sizes(tensor):
            info.doc_string = _VALUES + json.dumps(list(map(self._hint, tensor.content.flat)))
        return info
