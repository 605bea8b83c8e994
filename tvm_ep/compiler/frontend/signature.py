"""A tensor's type as ONNX writes it, and as the compiler knows it.

A partition's inputs carry what the whole graph has shown: equal sizes have one name, and a small
tensor's `doc_string` lists its known values, as numbers or such names. All of it is guarded.
"""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from tvm_ep.compiler.ir.assumptions import Assumptions, UnsupportedError
from tvm_ep.compiler.ir.folding import SIZE_TYPES
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Size, Sym, Symbol, never_negative
from tvm_ep.runtime.program.recipe import Array

FLOATS = ("float32", "float64", "float16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS + INTEGERS
ANY = (*NUMBERS, "bool")
SUB_BYTE = ("int4", "uint4", "int2", "uint2")
"""The types that only weights may have, and that kernels read packed."""

_DTYPES: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in ANY
}
_MOST_VALUES = 16  # in a tensor that may be read as sizes
_VALUES = "values: "
_SIGNED, _UNSIGNED = "signed", "size"


def dtype_of(number: int) -> str:
    if number not in _DTYPES:
        raise UnsupportedError(
            f"the type {onnx.TensorProto.DataType.Name(number).lower()} is not supported"
        )
    return _DTYPES[number]


def dtype_of_weight(number: int) -> str:
    name = onnx.TensorProto.DataType.Name(number).lower()
    return name if name in SUB_BYTE else dtype_of(number)


def has_rank(kind: onnx.TypeProto) -> bool:
    return kind.HasField("tensor_type") and kind.tensor_type.HasField("shape")


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_static and math.prod(tensor.static_shape) <= _MOST_VALUES


def may_hold_sizes(tensor: Tensor) -> bool:
    return tensor.dtype in SIZE_TYPES and _is_small(tensor)


def _hints(info: onnx.ValueInfoProto) -> list[int | str]:
    text = info.doc_string
    return json.loads(text.removeprefix(_VALUES)) if text.startswith(_VALUES) else []


def known_integers(info: onnx.ValueInfoProto) -> Array | None:
    """The values of a tensor that `Writer` has described, if they are all plain integers."""
    hints, kind = _hints(info), info.type.tensor_type
    dtype = _DTYPES.get(kind.elem_type)
    if not hints or dtype not in SIZE_TYPES or not all(isinstance(hint, int) for hint in hints):
        return None
    return np.array(hints).astype(dtype).reshape([dim.dim_value for dim in kind.shape.dim])


class Reader:
    """Makes the tensors that come into a graph, with one symbol for each named size."""

    def __init__(
        self, example: Mapping[str, Array] | None = None, named: Mapping[str, Size] | None = None
    ) -> None:
        self._example = example
        self._named = {} if named is None else named  # the sizes that already have a name
        self._symbols: dict[tuple[object, int | None], Symbol] = {}

    def read(self, info: onnx.ValueInfoProto, sizes: Assumptions) -> Tensor:
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"'{info.name}' is not a tensor")
        kind = info.type.tensor_type
        dtype = dtype_of(kind.elem_type)
        if not has_rank(info.type):
            raise UnsupportedError(f"the rank of '{info.name}' is not known")
        dims = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in kind.shape.dim]
        given = None if self._example is None else self._example[info.name]
        if given is not None:
            dims = _corrected(dims, given)
        actual = [None] * len(dims) if given is None else given.shape
        shape = [
            self._size("" if dim == -1 else dim, (info.name, axis), value, False, sizes)
            for axis, (dim, value) in enumerate(zip(dims, actual, strict=True))
        ]
        tensor = Tensor(shape, dtype, info.name)
        hints = _hints(info)
        if may_hold_sizes(tensor):
            tensor.content = self._integers(tensor, hints, given, sizes)
        elif hints and dtype in FLOATS and _is_small(tensor):
            floats = np.array(hints) if given is None else given
            if np.isfinite(floats).all():
                tensor.content = floats.astype(object).reshape(tensor.static_shape)
        return tensor

    def _integers(
        self, tensor: Tensor, hints: Sequence[int | str], given: Array | None, sizes: Assumptions
    ) -> Array:
        content = np.empty(tensor.static_shape, object)
        for i, hint in enumerate(hints if len(hints) == content.size else [""] * content.size):
            value = None if given is None else int(given.flat[i])
            is_size = isinstance(hint, str) and hint.startswith(_UNSIGNED) and (value or 0) >= 0
            signed = not is_size and tensor.dtype != "bool"
            content.flat[i] = self._size(hint, (tensor.name, "value", i), value, signed, sizes)
        return content

    def _size(
        self, hint: int | str, place: object, value: int | None, signed: bool, sizes: Assumptions
    ) -> Size:
        if isinstance(hint, int) and value in (None, hint):
            return hint
        if isinstance(hint, str) and hint in self._named:
            return self._named[hint]
        key = (hint if isinstance(hint, str) and hint else place, value)
        symbol = self._symbols.setdefault(key, Symbol(f"n{len(self._symbols)}", signed))
        if value is not None:
            sizes.example[symbol] = value
        return sizes.known.get(symbol, symbol)


def _corrected(dims: list[int | str], given: Array) -> list[int | str]:
    """The declared dimensions, which may have been a guess, made to fit an actual input.

    A list of sizes must stay one, of known length.
    """
    is_static = all(isinstance(dim, int) and dim >= 0 for dim in dims)
    if is_static and given.dtype.name in SIZE_TYPES and given.size <= _MOST_VALUES:
        return list(given.shape)
    return dims if len(dims) == given.ndim else [""] * given.ndim


class Writer:
    """Describes tensors for `Reader`."""

    def __init__(self) -> None:
        self.sizes: dict[str, Size] = {}  # by the names that it has given them
        self._names: dict[Size, str] = {}

    def _hint(self, size: Size) -> int | str:
        if not isinstance(size, Sym):
            return size
        if size not in self._names:
            name = f"{_UNSIGNED if never_negative(size) else _SIGNED}{len(self._names)}"
            self._names[size], self.sizes[name] = name, size
        return self._names[size]

    def write(self, name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        info = onnx.helper.make_tensor_value_info(name, number, list(map(self._hint, tensor.shape)))
        is_scales = tensor.dtype in FLOATS and tensor.rank <= 1 and _is_small(tensor)
        if tensor.content is not None and (may_hold_sizes(tensor) or is_scales):
            info.doc_string = _VALUES + json.dumps(list(map(self._hint, tensor.content.flat)))
        return info
