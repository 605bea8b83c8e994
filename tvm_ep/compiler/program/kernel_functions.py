"""A kernel as a C function, `int kernel(const int64_t *arguments, task, tasks)`.

Its tensors and its unknown sizes become arguments, so equal kernels are one function.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm_ep.compiler.backend import Kernel
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Pointer
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.sizes import Polynomial, Size, SizeFunction, Symbol
from tvm_ep.compiler.ir.term import Term, parts, rewrite, walk
from tvm_ep.compiler.tir.code import CodeWriter, Routine, symbol_for

_SCRATCH_ARGUMENTS = 2  # come first: its address, and the bytes of each task


@functools.cache
def _parameter(number: int, signed: bool) -> Symbol:
    return Symbol(f"{'s' if signed else 'u'}{number}", signed)


@dataclass(frozen=True)
class Instance:
    """A kernel over parameters, and what one step passes for them."""

    symbol: str
    kernel: Kernel
    arguments: dict[Symbol, Tensor | Size]

    def in_caller(self, size: Size) -> Size:
        return rewrite(size, lambda term, _: self.arguments.get(term))


@dataclass(frozen=True)
class TirFunction:
    """A function in TIR, and what its callers must provide."""

    symbol: str
    function: Any
    routines: dict[Routine, int]
    scratch_bytes: Size = 0  # for each task


def instantiate(kernel: Kernel) -> Instance:
    parameters: dict[Tensor | Size, Symbol] = {}

    def parameter(argument: Tensor | Size, signed: bool = False) -> Symbol:
        return parameters.setdefault(argument, _parameter(len(parameters), signed))

    def replace(term: Term, visit: Callable[[Any], Any]) -> Any:
        if isinstance(term, Expr) and term.op == "load":
            tensor, *index = term.args
            return Pointer(parameter(tensor), tensor.dtype)[visit(tensor.offset(index))]
        if not isinstance(term, Symbol | SizeFunction) or term.axes:
            return None
        is_data = any(isinstance(inner, Expr) for inner in walk(term))
        return None if is_data else parameter(term, signed=term.low < 0)

    general = rewrite(kernel, replace)
    arguments = {symbol: argument for argument, symbol in parameters.items()}
    return Instance(symbol_for(_spell(general)), general, arguments)


def _spell(kernel: Kernel) -> str:
    """A text that only equal kernels share."""
    numbers: dict[Term, int] = {}
    lines: list[str] = []

    def spell(item: Any) -> str:
        if isinstance(item, Symbol):
            return item.name
        if not isinstance(item, Term):
            is_compound = isinstance(item, tuple) or dataclasses.is_dataclass(item)
            inside = ",".join(map(spell, parts(item))) if is_compound else repr(item)
            return f"{type(item).__name__}({inside})"
        if item not in numbers:
            content = tuple(item.terms.items()) if isinstance(item, Polynomial) else item.args
            labels = [getattr(item, name, "") for name in ("op", "dtype", "name")]
            lines.append(f"{type(item).__name__}{labels}{spell(content)}")
            numbers[item] = len(numbers)
        return f"#{numbers[item]}"

    return "\n".join((spell(kernel), *lines))


def emit_kernel(instance: Instance, target: Target) -> TirFunction:
    code = CodeWriter(3, target)
    address, code.task, code.tasks = code.arguments
    arguments = Pointer(address, "int64")
    for number, symbol in enumerate(instance.arguments, _SCRATCH_ARGUMENTS):
        code.bind(symbol, arguments[number])
    code.scratch_address = code.index(
        code.integer(arguments[0]) + code.task * code.integer(arguments[1])
    )
    instance.kernel.emit(code)
    return TirFunction(
        instance.symbol, code.finish(instance.symbol), code.routines, code.scratch_bytes
    )


def emit_routine(routine: Routine, arity: int, target: Target) -> TirFunction:
    code, symbol = CodeWriter(arity, target), symbol_for(repr(routine))
    routine.emit(code, *code.arguments)
    return TirFunction(symbol, code.finish(symbol), code.routines)
