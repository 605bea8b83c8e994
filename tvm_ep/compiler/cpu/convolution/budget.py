"""Which convolutions may use Winograd's method, given the memory that transformed weights take.

They are held beside the originals, and are up to four times as large. So the layers that save the
most time for their bytes are transformed first, until the partition's allowance is spent.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tvm_ep.compiler.cpu.convolution import winograd
from tvm_ep.compiler.ir.graph import Graph, Step
from tvm_ep.compiler.ir.products import Convolution
from tvm_ep.runtime.program.recipe import Recipe
from tvm_ep.runtime.weights.store import nbytes

_SHARE_OF_THE_WEIGHTS = 0.3
_ALWAYS_ALLOWED = 16_000_000  # bytes
_CHECK_MATRICES = 2  # of one tap's size, with which each tile's error is bounded


@dataclass(frozen=True)
class _Way:
    """One way to compute a convolution."""

    outputs: int  # along each axis of a tile; 1 is the direct convolution
    cost: float  # in multiply-adds
    added_bytes: int


def largest_tiles(graph: Graph, planar: Collection[Step]) -> dict[Step, int]:
    """For each float32 convolution that could be transformed, the outputs that a tile may have."""
    ways = {
        step: _ways(conv)
        for step in graph.steps
        if isinstance(conv := step.computation, Convolution)
        and step not in planar
        and conv.weights.dtype == "float32"
        and winograd.workload_of(conv.weights, conv.windows, conv.groups)
    }
    chosen = {step: each[0] for step, each in ways.items()}
    left = max(_SHARE_OF_THE_WEIGHTS * _weight_bytes(graph), _ALWAYS_ALLOWED) if ways else 0
    while True:
        upgrades = [
            ((chosen[step].cost - way.cost) / more_bytes, step, way)
            for step, each in ways.items()
            for way in each
            if 0 < (more_bytes := way.added_bytes - chosen[step].added_bytes) <= left
            and way.cost < chosen[step].cost
        ]
        if not upgrades:
            return {step: way.outputs for step, way in chosen.items()}
        _, step, way = max(upgrades, key=lambda upgrade: upgrade[0])
        left -= way.added_bytes - chosen[step].added_bytes
        chosen[step] = way


def _ways(conv: Convolution) -> list[_Way]:
    """The direct convolution, and then the transformed ones."""
    w, windows = conv.weights, conv.windows
    matrix_bytes = nbytes(w.static_shape[:2], w.dtype)
    ways = []
    for outputs in winograd.possible_outputs(w, windows):
        transforms = winograd.transforms_for(w, windows, outputs)
        matrices = math.prod(t.size for t in transforms) + _CHECK_MATRICES if transforms else 0
        cost = winograd.cost_of(w, windows, conv.groups, transforms)
        ways.append(_Way(outputs, cost, matrices * matrix_bytes))
    return ways


def _weight_bytes(graph: Graph) -> int:
    """The size of the partition's weights, as the model stores them."""
    recipes = {tensor.recipe for step in graph.steps for tensor in step.reads if tensor.recipe}
    sources = {source.argument: source for recipe in recipes for source in _sources(recipe)}
    return sum(nbytes(source.shape, source.dtype) for source in sources.values())


def _sources(recipe: Recipe) -> Iterator[Recipe]:
    if recipe.step == "source":
        yield recipe
    for operand in recipe.operands:
        yield from _sources(operand)
