"""Turns a costly function of one byte, such as a quantised SiLU, into a table of its 256 values.

The table comes from the function's own expression, so the answers stay the same.
"""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.expr import Expr, Operation, accumulator, as_index, fill, lift, reductions
from tvm_ep.compiler.ir.graph import Graph, Tensor, loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import bounds
from tvm_ep.compiler.ir.tensors import compute
from tvm_ep.compiler.ir.term import find, replace_terms
from tvm_ep.compiler.passes.uses import MOST_OPERATIONS, Uses, count_operations
from tvm_ep.compiler.tir.math import POLYNOMIALS

_BYTES = ("uint8", "int8")
_WORTH_A_TABLE = 4096  # elements
_MANY_OPERATIONS = 24  # which take longer than looking a byte up, even without a polynomial


@dataclass(frozen=True)
class _Function:
    """A tensor's element, as an expression in which the accumulator is that of `source`."""

    source: Tensor
    value: Expr

    @property
    def is_costly(self) -> bool:
        operations = find(Operation, self.value)
        return len(operations) > _MANY_OPERATIONS or any(x.name in POLYNOMIALS for x in operations)


def tabulate(graph: Graph) -> None:
    if not any(step.writes[0].dtype in _BYTES for step in graph.steps):
        return
    uses = Uses(graph)
    functions: dict[Tensor, _Function] = {}
    for step in graph.rebuilding():
        loops, result = step.computation, step.writes[0]
        is_candidate = isinstance(loops, Loops) and bounds(result.size)[1] >= _WORTH_A_TABLE
        function = None
        if is_candidate and uses.is_definition(step) and not step.branch:
            function = _as_function(loops, functions)
        if function and len(uses.writers[function.source]) <= 1:
            functions[result] = function
            if result.dtype in _BYTES and function.is_costly:
                byte = function.source[loops.result_index].astype("uint8")
                graph.add(Loops(loops.store, _table(function)[as_index(byte)], loops.nest))
                continue
        graph.steps.append(step)


def _table(function: _Function) -> Tensor:
    return compute((256,), lambda byte: fill(function.value, lift(byte, function.source.dtype)))


def _as_function(loops: Computation, functions: dict[Tensor, _Function]) -> _Function | None:
    """If each element follows from one tensor's byte at the same index, and from scalars."""
    operands = {}
    for load in loads(loops.value):
        x = load.tensor
        if load.axes:
            if (x.shape, load.index) != (loops.result.shape, loops.result_index):
                return None
            operands[load] = functions.get(x) or _Function(x, accumulator(x.dtype))
    sources = {each.source for each in operands.values()}
    if len(sources) != 1 or (source := sources.pop()).dtype not in _BYTES:
        return None
    value = replace_terms(loops.value, {load: each.value for load, each in operands.items()})
    is_plain = not value.axes and not reductions(value)
    return (
        _Function(source, value) if is_plain and count_operations(value) < MOST_OPERATIONS else None
    )
