"""A kernel as a C function, `int kernel(int64_t *call, task, counters, round)`.

Its tensors, where it starts in each, and its unknown sizes become arguments. So kernels that differ
in nothing else are one function.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm_ep.compiler.backend import Backend, Kernel
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import Expr, Load, Pointer
from tvm_ep.compiler.ir.graph import Step, Tensor, current
from tvm_ep.compiler.ir.sizes import (
    Monomial,
    Polynomial,
    Size,
    SizeFunction,
    Sym,
    Symbol,
    bounds,
    product,
    terms_of,
    total,
)
from tvm_ep.compiler.ir.term import Term, find, parts, replace_terms, rewrite
from tvm_ep.compiler.tir.code import CodeWriter, Routine, symbol_for
from tvm_ep.runtime.program.program import CallField

T = TypeVar("T")

_MOST_SIZES_IN_A_SUM = 8  # a longer one, such as the width of many joined inputs, is one argument


@functools.cache
def _parameter(number: int, signed: bool) -> Symbol:
    return Symbol(f"{'s' if signed else 'u'}{number}", signed)


@dataclass(frozen=True)
class Instance:
    """A kernel over parameters, and what one step passes for them."""

    symbol: str
    kernel: Kernel
    workload: str
    arguments: dict[Symbol, Tensor | Size]

    def in_caller(self, size: Size) -> Size:
        return replace_terms(size, self.arguments)


@dataclass(frozen=True)
class TirFunction:
    """A function in TIR, and what its callers must provide."""

    symbol: str
    function: Any
    routines: dict[Routine, int]
    scratch_bytes: Size = 0  # for each task


def instantiate(step: Step, backend: Backend) -> Instance:
    """Equal steps without a schedule get one together, so a deep model costs no more analysis."""
    graph, (general, arguments) = current(), _parameterised((step.computation, step.schedule))
    text = _spell(general)
    if step.schedule:
        return Instance(symbol_for(text), Kernel(*general), step.workload, arguments)

    def schedule() -> tuple[Kernel, str]:
        graph.workload = step.workload
        return backend.kernel_for(general[0]), graph.workload

    kernel, workload = graph.once((text, step.workload), schedule)
    return Instance(symbol_for(text + kernel.schedule.strategy), kernel, workload, arguments)


def _parameterised(value: T) -> tuple[T, dict[Symbol, Tensor | Size]]:
    """The value over parameters, and what each of them stands for."""
    parameters: dict[tuple[Tensor | Size, Tensor | None], Symbol] = {}
    starts: dict[Tensor, Size] = {}

    def parameter(
        argument: Tensor | Size, signed: bool = False, owner: Tensor | None = None
    ) -> Symbol:
        return parameters.setdefault((argument, owner), _parameter(len(parameters), signed))

    def replace(term: Term, visit: Callable[[Any], Any]) -> Any:
        if isinstance(term, Load):
            tensor, offset = term.tensor, term.offset
            pointer = Pointer(parameter(tensor), tensor.dtype)
            # Other loads of the tensor keep their distance from the first, as constants.
            start = starts.setdefault(tensor, _by_moving_part(offset).get((), 0))
            moved = 0 if start == 0 else parameter(start, signed=True, owner=tensor)
            return pointer[visit(offset - start) + moved]
        if isinstance(term, Polynomial) and len(term.args) > _MOST_SIZES_IN_A_SUM:
            return total(
                product(map(visit, moving)) * shortened(factor, visit)
                for moving, factor in _by_moving_part(term).items()
            )
        if isinstance(term, Symbol | SizeFunction) and _is_planned(term):
            return parameter(term, signed=term.low < 0)
        return None

    def shortened(size: Size, visit: Callable[[Any], Any]) -> Size:
        is_long = isinstance(size, Polynomial) and len(size.args) > _MOST_SIZES_IN_A_SUM
        return parameter(size, signed=bounds(size)[0] < 0) if is_long else visit(size)

    general = rewrite(value, replace)
    return general, {symbol: argument for (argument, _), symbol in parameters.items()}


def _is_planned(size: Sym) -> bool:
    """Whether a size is known before the kernel starts: it depends on no loop and on no data."""
    if isinstance(size, Symbol):
        return True
    return not size.axes and not find(Expr, size)


def _by_moving_part(size: Size) -> dict[Monomial, Size]:
    """The size as a sum of what moves in the kernel, each times a factor that does not."""
    terms = defaultdict(list)
    for monomial, coefficient in terms_of(size).items():
        moving = tuple(atom for atom in monomial if not _is_planned(atom))
        terms[moving].append(product([coefficient, *(a for a in monomial if a not in moving)]))
    return {moving: total(factors) for moving, factors in terms.items()}


def _spell(kernel: object) -> str:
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
            labels = [getattr(item, name, "") for name in ("dtype", "name")]
            lines.append(f"{type(item).__name__}{labels}{spell(content)}")
            numbers[item] = len(numbers)
        return f"#{numbers[item]}"

    return "\n".join((spell(kernel), *lines))


def emit_kernel(instance: Instance, target: Target) -> TirFunction:
    code = CodeWriter(4, target)
    address, code.task, code.counters, code.round = code.arguments
    call = code.call_fields = Pointer(address, "int64")
    code.tasks, code.pieces = (code.integer(call[at]) for at in (CallField.TASKS, CallField.PIECES))
    arguments = call + CallField.ARGUMENTS
    scratch, code.scratch_stride = (code.integer(arguments[at]) for at in (0, 1))
    for number, symbol in enumerate(instance.arguments, 2):
        code.bind(symbol, arguments[number])
    code.scratch_address = code.index(scratch + code.task * code.scratch_stride)
    instance.kernel.emit(code)
    return TirFunction(
        instance.symbol, code.finish(instance.symbol), code.routines, code.scratch_bytes
    )


def emit_routine(routine: Routine, arity: int, target: Target) -> TirFunction:
    code, symbol = CodeWriter(arity, target), symbol_for(repr(routine))
    routine.emit(code, *code.arguments)
    return TirFunction(symbol, code.finish(symbol), code.routines)
