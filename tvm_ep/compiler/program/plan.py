"""An entry's `plan` function: it checks the guards, and computes all sizes and offsets."""

import functools
from collections.abc import Iterator
from typing import Any

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.assumptions import Guard
from tvm_ep.compiler.ir.expr import TRUE, Expr, Load, Pointer, Read, below, const, guarded, lift
from tvm_ep.compiler.ir.graph import MOST_ELEMENTS, Graph
from tvm_ep.compiler.ir.sizes import Size, Symbol, maximum, minimum, round_up, total
from tvm_ep.compiler.program.entry_functions import EntryWriter
from tvm_ep.compiler.program.frame import TASKS, Frame
from tvm_ep.runtime.program.program import ALIGNMENT, FIRST_INPUT, Fault, Slot

_UNOBTAINABLE = 1 << 62  # bytes: where the arena stops growing, short of overflow
_CHECKS_IN_A_BRANCH = 32  # LLVM's time grows faster than the number of branches


def emit_plan(frame: Frame, symbol: str, target: Target) -> Any:
    """Writes an entry's `plan`, and appends the faults that it can report to the graph's."""
    graph, code = frame.graph, EntryWriter(target)
    table = code.data(0)
    code.bind(TASKS, table[Slot.TASKS])

    def fail_if(condition: Expr, fault: Fault) -> None:
        graph.faults.append(fault)
        with code.when(condition):
            code.store(table[Slot.FAULT], lift(len(graph.faults)))
            code.function.leave()

    another_variant = Fault("the inputs are not what the code was compiled for", is_guard=True)
    differences = _read_inputs(code, graph)
    for first in range(0, len(differences), _CHECKS_IN_A_BRANCH):
        some = differences[first : first + _CHECKS_IN_A_BRANCH]
        fail_if(functools.reduce(Expr.__or__, some), another_variant)
    for stated, element in graph.sizes_in_weights.items():
        load = Load.of(element)
        if load.tensor.recipe in frame.weights:  # unless its step has been pruned
            number = FIRST_INPUT + len(graph.inputs) + frame.weights.index(load.tensor.recipe)
            code.bind(stated, code.data(number, load.dtype)[load.offset])
    for guard in graph.sizes.guards.values():
        fail_if(_fails(guard), Fault(guard.complaint) if guard.complaint else another_variant)
    for condition, nodes in _overflows(graph):
        fail_if(condition, Fault(f"node '{nodes[-1]}': its result would be too large"))
    _place_slots(code, frame, table)
    code.store(table[Slot.FAULT], lift(0))
    for slot, size in enumerate(frame.table[Slot.OUTPUT_DIMS :], Slot.OUTPUT_DIMS):
        code.store(table[slot], lift(size))
    return code.finish(f"{symbol}_plan")


def _fails(guard: Guard) -> Expr:
    return ~lift(guard.size).equals(0) if guard.exact else below(guard.size, 0)


def _read_inputs(code: EntryWriter, graph: Graph) -> list[Expr]:
    """Binds each symbol where it first stands. Returns the ways in which the rest can differ."""
    expected: list[tuple[Size, Expr]] = []
    for number, tensor in enumerate(graph.inputs, FIRST_INPUT):
        shape = code.shape(number)
        expected += [(size, shape[axis]) for axis, size in enumerate(tensor.shape)]
    for number, tensor in enumerate(graph.inputs, FIRST_INPUT):
        if tensor.content is not None:
            data, shape = code.data(number, tensor.dtype), code.shape(number)
            # The values are read before the shape is known to be the expected one.
            fits = functools.reduce(
                Expr.__and__, (shape[a].equals(n) for a, n in enumerate(tensor.shape)), TRUE
            )
            values = enumerate(tensor.content.flat)
            wide = "float64" if data[0].is_float else "int64"
            expected += [(v, guarded(fits, data[i].astype(wide), 0)) for i, v in values]
    differences = []
    for size, actual in expected:
        if isinstance(size, Symbol) and size not in code.bound:
            code.bind(size, actual)
            if size.low == 0 and not isinstance(actual, Read):  # A shape is never negative.
                differences.append(actual < 0)
        else:
            differences.append(~actual.equals(size))
    return differences


def _overflows(graph: Graph) -> Iterator[tuple[Expr, tuple[str, ...]]]:
    """When each tensor would be too large, and its nodes. Floats count it, as they never wrap."""
    shapes = {t.shape: step.nodes for step in reversed(graph.steps) for t in step.writes}
    for shape, nodes in shapes.items():
        if not all(isinstance(size, int) for size in shape):
            sizes = (lift(maximum(size, 1), "float64") for size in shape)
            yield functools.reduce(Expr.__mul__, sizes) > const(MOST_ELEMENTS, "float64"), nodes


def _place_slots(code: EntryWriter, frame: Frame, table: Pointer) -> None:
    used: Size = 0
    layer_scope: Size = 0
    for slot, offset in zip(frame.arena, frame.offsets, strict=True):
        code.bind(offset, lift(used))
        room: Size = 0
        for size in slot.sizes:
            room = code.index(maximum(room, size))
        room = code.index(round_up(room, ALIGNMENT))
        used = code.index(minimum(used + room, _UNOBTAINABLE))
        layer_scope = code.index(layer_scope + room * slot.is_layer_scope)
    every = (life.bytes for slot in frame.arena for life in slot.tenants)
    code.store(table[Slot.ARENA_BYTES], lift(used))
    code.store(table[Slot.LAYER_SCOPE_BYTES], lift(layer_scope))
    code.store(table[Slot.BYTES_WITHOUT_REUSE], lift(maximum(total(every), used)))
