"""Chooses the format of a float32 product by weights: the fastest that is precise enough."""

from collections.abc import Mapping

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.bfloat16_pairs import BFloat16Pairs
from tvm_ep.compiler.cpu.formats.format import Format, Plain
from tvm_ep.compiler.cpu.formats.int16_blocks import Int16Blocks
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Size, typical

OPERANDS = ("float32", "int16", "bfloat16")
"""What the values of the knob "operands" stand for."""

_CEILINGS = {"highest": 0.0, "high": 1e-3, "medium": 1e-2}

_WORTHWHILE = 0.9  # the share of float32's time that a narrow format must stay below


def ceiling() -> float:
    """The error that the current step's precision allows a product, over its largest output."""
    return _CEILINGS[current().settings.precision_of(current().nodes)]


def candidates(target: Target, weights: Tensor, depth: Size) -> dict[str, Format]:
    """The formats that the current step's precision allows, by the type of their operands."""
    graph = current()
    found: dict[str, Format] = {"float32": Plain.of(weights.dtype, graph.stored_as(weights))}
    if not weights.recipe or weights.dtype != "float32" or not isinstance(depth, int) or depth < 2:
        return found
    precision = graph.settings.precision_of(graph.nodes)
    if precision != "highest":
        found["int16"] = Int16Blocks.of(target, depth)
    for dot in dots.available(target) if precision == "medium" else ():
        if dot.left == "bfloat16":
            found["bfloat16"] = BFloat16Pairs(dot, "bfloat16")
    return found


def choose(
    target: Target, found: Mapping[str, Format], depth: Size, columns: Size, knobs: Knobs
) -> Format:
    """The fastest of the candidates, for rows that meet so many columns, or the knob's choice."""
    lanes = target.lanes()

    def cost(name: str) -> float:
        format = found[name]
        chunk = format.cost(format.dot.cost_on(target), -(-typical(columns) // lanes), lanes)
        return typical(format.chunks(depth)) * chunk * (_WORTHWHILE if name == "float32" else 1)

    number = knobs.get("operands", map(OPERANDS.index, found))
    return found[min(found, key=cost) if number is None else OPERANDS[number]]
