"""Functions in tvm-ffi's calling convention, which the provider and the Relax VM can call."""

from typing import Any

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Pointer, lift
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.tir.code import CodeWriter

# In 8-byte words. An argument is a type tag and a value. A Tensor is a header and a DLTensor.
_ARGUMENT_WORDS = 2
_DATA, _SHAPE = 3, 6
_BOOL_TAG, _FIRST_OBJECT_TAG = 2, 64


class PackedWriter(CodeWriter):
    def __init__(self, target: Target) -> None:
        super().__init__(4, target)
        _, self.packed, self._count, self._result = self.arguments

    def count(self) -> Size:
        return self.integer(lift(self._count).astype("int32"))

    def argument(self, number: Size) -> Size:
        return self.integer(Pointer(self.packed, "int64")[number * _ARGUMENT_WORDS + 1])

    def is_tensor(self, number: Size) -> Expr:
        return Pointer(self.packed, "int32")[number * 2 * _ARGUMENT_WORDS] >= _FIRST_OBJECT_TAG

    def data(self, number: Size, dtype: str = "int64") -> Pointer:
        return Pointer(self.integer(Pointer(self.argument(number), "int64")[_DATA]), dtype)

    def shape(self, number: Size) -> Pointer:
        return Pointer(self.integer(Pointer(self.argument(number), "int64")[_SHAPE]), "int64")

    def give(self, truth: Expr) -> None:
        result = Pointer(self._result, "int64")
        self.store(result[0], lift(_BOOL_TAG))
        self.store(result[1], truth.astype("int64"))

    def export(self, name: str) -> Any:
        return self.finish(f"__tvm_ffi_{name}")
