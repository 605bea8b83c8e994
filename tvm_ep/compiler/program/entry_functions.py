"""Writing a function that takes an entry's arguments, as `runtime/program/` lays them out."""

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Pointer
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.tir.code import CodeWriter


class EntryWriter(CodeWriter):
    def __init__(self, target: Target, arity: int = 1) -> None:
        super().__init__(arity, target)
        self.tensors: Size = self.arguments[0]  # the address of their pairs of addresses

    def data(self, number: Size, dtype: str = "int64") -> Pointer:
        return Pointer(self.integer(Pointer(self.tensors, "int64")[2 * number]), dtype)

    def shape(self, number: Size) -> Pointer:
        return Pointer(self.integer(Pointer(self.tensors, "int64")[2 * number + 1]), "int64")
