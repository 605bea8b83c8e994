"""Chooses the arithmetic of a float32 product by weights: the fastest that is precise enough."""

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.formats import dots
from tvm_ep.compiler.cpu.formats.arithmetic import Arithmetic
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Size, typical

LONGEST_BLOCK = 256
"""Of 16-bit integers. Their error grows with its square root, and is 1.4e-4 here."""

OPERANDS = ("float32", "int16", "bfloat16")
"""What the values of the knob "operands" stand for."""

_CEILINGS = {"highest": 0.0, "high": 1e-3, "medium": 1e-2}

# In a vector's multiply-adds.
_COST_OF_SCALING = 3  # a block's total
_COST_OF_ROUNDING = 4  # a vector of a row
_COST_OF_MEASURING = 30  # a block of a row
_WORTHWHILE = 0.9


def ceiling() -> float:
    """The error that the current step's precision allows a product, over its largest output."""
    return _CEILINGS[current().settings.precision_of(current().nodes)]


def in_halves(target: Target, depth: int, longest_block: int = LONGEST_BLOCK) -> Arithmetic:
    """16-bit integers, in even blocks."""
    blocks = -(-depth // longest_block)
    dot = dots.for_integers(target, DTYPES["int16"].values, DTYPES["int16"].values)
    return Arithmetic(dot, "int16", -(-depth // (2 * blocks)) * 2, row_values="int16")


def candidates(target: Target, weights: Tensor, depth: Size) -> dict[str, Arithmetic]:
    """Those that the current step's precision allows, by the format of their operands."""
    graph = current()
    found = {"float32": Arithmetic.plain(weights.dtype, graph.stored_as(weights))}
    if not weights.recipe or weights.dtype != "float32" or not isinstance(depth, int) or depth < 2:
        return found
    precision = graph.settings.precision_of(graph.nodes)
    if precision != "highest":
        found["int16"] = in_halves(target, depth)
    for dot in dots.available(target) if precision == "medium" else ():
        if dot.left == "bfloat16":
            found["bfloat16"] = Arithmetic(dot, "bfloat16", row_values="bfloat16")
    return found


def cost(target: Target, arithmetic: Arithmetic, depth: Size, columns: Size) -> float:
    """Of a row, by all the columns that it will ever meet."""
    steps, vectors = typical(arithmetic.steps(depth)), -(-typical(columns) // target.lanes())
    each = arithmetic.step_depth * arithmetic.dot.cost_on(target)
    if not arithmetic.row_values:
        return steps * vectors * each * _WORTHWHILE
    rounding = arithmetic.step_depth / target.lanes() * _COST_OF_ROUNDING
    if arithmetic.block:
        each, rounding = each + _COST_OF_SCALING, rounding + _COST_OF_MEASURING
    return steps * (vectors * each + rounding)


def choose(
    target: Target, found: dict[str, Arithmetic], depth: Size, columns: Size, knobs: Knobs
) -> Arithmetic:
    """The knob "operands" may pick another of those that were found."""
    number = knobs.get("operands", map(OPERANDS.index, found))
    asked = "" if number is None else OPERANDS[number]
    return found.get(asked) or min(found.values(), key=lambda a: cost(target, a, depth, columns))
