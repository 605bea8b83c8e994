"""Chooses the convolutions that keep their channels in planes, rather than last.

A network does best with its channels last, but its inputs and outputs are in planes, and so are
the lanes of a layer with few filters. Turning a tensor between the two costs a pass over it, so
neighbours are chosen together. A region is the tensors that loops join by their channel axis. It
has one order, and the cheapest orders are found by changing one region at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.convolution import convolution, costs, planar, planar_phases, transposed
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.products import Convolution
from tvm_ep.compiler.ir.sizes import axes_of

_CHANNELS = 1  # the axis
WORTHWHILE = 0.9  # of the cost with the channels last, whose kernels are the steadier
_MOST_ROUNDS = 4

Region = tuple[Tensor, int]
"""Named by one of its tensors' axes."""


@dataclass(frozen=True, eq=False)
class _CostedConvolution:
    step: Step
    costs: tuple[float, float]  # with the channels last, and in planes
    ends: tuple[tuple[Region, float], ...]  # its input and its result, and what turning each costs

    def cost(self, is_planar: bool, regions: dict[Region, bool]) -> float:
        turning = sum(cost for region, cost in self.ends if regions[region] != is_planar)
        return self.costs[is_planar] + turning

    def least_cost(self, regions: dict[Region, bool]) -> float:
        return min(self.cost(False, regions), self.cost(True, regions))


def in_planes(conv: costs.AnyConvolution) -> Tensor:
    Knobs.of(_workload(conv))
    convolve = planar.convolve if isinstance(conv, Convolution) else planar_phases.convolve
    return convolve(conv.image, conv.weights, conv.windows, conv.groups)


def _workload(conv: costs.AnyConvolution) -> str:
    key = convolution.workload_of if isinstance(conv, Convolution) else transposed.workload_of
    return key(conv.image, conv.weights, conv.windows, conv.groups)


def _own_costs(conv: costs.AnyConvolution, target: Target, side: int) -> tuple[float, float]:
    """With the channels last, and in planes. An order that is ruled out costs infinitely much."""
    asked = Knobs(_workload(conv)).get("planes") if costs.can_be_planar(conv) else 0
    if asked is not None:
        return (math.inf, 0.0) if asked else (0.0, math.inf)
    last = costs.with_channels_last(conv, target, side)
    return last, costs.in_planes(conv, target, side) / WORTHWHILE


def planar_steps(graph: Graph, target: Target) -> set[Step]:
    """The convolutions that are to run in planes."""
    convs = {
        s: s.computation for s in graph.steps if isinstance(s.computation, costs.AnyConvolution)
    }
    if not any(map(costs.can_be_planar, convs.values())):
        return set()
    region_of, side = _regions(graph), costs.likely_side()
    layers = []
    for step, conv in convs.items():
        ends = [
            (region_of((t, _CHANNELS)), costs.transposing(t, target, side))
            for t in (conv.image, conv.result)
        ]
        layers.append(_CostedConvolution(step, _own_costs(conv, target, side), tuple(ends)))
    neighbours: dict[Region, list[_CostedConvolution]] = defaultdict(list)
    for layer in layers:
        for region, _ in layer.ends:
            if layer not in neighbours[region][-1:]:
                neighbours[region].append(layer)
    # What a region's inputs, outputs and other fixed tensors cost, if it is last or in planes.
    fixed = {region: [0.0, 0.0] for region in neighbours}
    for tensor, axis in _row_major_axes(graph):
        if (region := region_of((tensor, axis))) in fixed:
            is_last = all(size == 1 for size in tensor.shape[axis + 1 :])
            fixed[region][is_last] += costs.transposing(tensor, target, side)

    def improved(start: bool) -> tuple[float, dict[Region, bool]]:
        regions = dict.fromkeys(neighbours, start)
        for region in list(neighbours) * _MOST_ROUNDS:
            around = []
            for is_planar in (False, True):
                regions[region] = is_planar
                near = sum(layer.least_cost(regions) for layer in neighbours[region])
                around.append(fixed[region][is_planar] + near)
            regions[region] = around[True] < around[False]
        total = sum(fixed[region][is_planar] for region, is_planar in regions.items())
        return total + sum(layer.least_cost(regions) for layer in layers), regions

    _, best = min(map(improved, (False, True)), key=lambda found: found[0])
    return {each.step for each in layers if each.cost(True, best) < each.cost(False, best)}


def _regions(graph: Graph) -> Callable[[Region], Region]:
    """Joins each axis of a loop's result to the axis of its large operands that moves with it."""
    leaders: dict[Region, Region] = {}

    def leader(axis: Region) -> Region:
        while (above := leaders.get(axis, axis)) != axis:
            leaders[axis] = leaders.get(above, above)
            axis = above
        return axis

    for step in graph.steps:
        if not isinstance(loops := step.computation, Loops):
            continue
        result, own_index = loops.result, loops.result_index
        for load in loads(loops.value):
            operand, index = load.tensor, load.index
            if operand.recipe or not load.axes.issuperset(loops.axes):
                continue
            for number, position in enumerate(own_index):
                moving = [n for n, i in enumerate(index) if axes_of(position) & axes_of(i)]
                if moving:
                    leaders[leader((result, number))] = leader((operand, moving[-1]))
    return leader


def _row_major_axes(graph: Graph) -> Iterator[Region]:
    """Of the tensors whose order is not ours to choose."""
    tensors = [*graph.inputs, *graph.outputs]
    for step in graph.steps:
        if not isinstance(step.computation, Loops | costs.AnyConvolution):
            tensors += (*step.reads, *step.writes)
    for tensor in dict.fromkeys(tensors):
        if sum(size != 1 for size in tensor.shape[1:]) > 1:
            yield from ((tensor, axis) for axis in range(tensor.rank))
