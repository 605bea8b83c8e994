"""Compiles a convolution both ways, where the better one depends on a free size.

Planes win on a large image, but each costs a little to start, so a small image does better with its
channels last. Such a convolution and the pointwise steps after it become the two sides of a branch.
"""

import dataclasses
from collections.abc import Sequence

from tvm_ep.compiler.cpu.convolution import costs
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import accumulator, below
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor, redirect_loads
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.products import Convolution
from tvm_ep.compiler.ir.sizes import Size, product, typical
from tvm_ep.compiler.ir.tensors import axes_in, compute, new_index
from tvm_ep.compiler.passes.epilogues import with_epilogue
from tvm_ep.compiler.passes.uses import Uses

_SMALL_SIDES = (8, 12, 16, 24, 32, 48)  # of the partition's input, at which the costs are compared
_WORTH_A_KERNEL = 0.6  # of the cost in planes, on the smallest of those images
_MOST_BRANCHES = 4  # in a partition, which keeps compile time small


def branch_on_size(graph: Graph, planar: set[Step], target: Target) -> set[Step]:
    """Adds a side for small images to some of the `planar` steps. Returns those that now are so."""
    uses, planar = Uses(graph), set(planar)
    taken: dict[Step, Step | None] = {}
    branches: dict[Step, tuple[list[Step], int]] = {}
    for step in graph.steps:
        if step in planar and len(branches) < _MOST_BRANCHES:
            conv = step.computation
            if isinstance(conv, Convolution) and (
                most := _most_pixels_of_a_small_image(conv, target)
            ):
                index = new_index(conv.result.shape)
                start = Loops(conv.result[index], accumulator(conv.result.dtype), axes_in(index))
                joined, _ = with_epilogue(dataclasses.replace(step, computation=start), uses, taken)
                chain = [step, *joined[1:]]
                taken |= dict.fromkeys(chain)
                branches[chain[-1]] = chain, most
    for step in graph.rebuilding():
        if step in branches:
            chain, most = branches[step]
            planar.add(_add_both_sides(graph, chain, most))
        elif step not in taken:
            graph.steps.append(step)
    return planar


def _pixels(conv: Convolution) -> Size:
    return product(each.outputs for each in conv.windows)


def _most_pixels_of_a_small_image(conv: Convolution, target: Target) -> int:
    """The results of a plane up to which the channels had better be last, or 0 if that is rare."""
    most = 0
    for side in () if isinstance(_pixels(conv), int) else _SMALL_SIDES:
        turning = sum(costs.transposing(x, target, side) for x in (conv.image, conv.result))
        last = costs.with_channels_last(conv, target, side) + turning
        if last >= costs.in_planes(conv, target, side) * (1 if most else _WORTH_A_KERNEL):
            break
        most = max(typical(_pixels(conv), side), 1)
    return most


def _add_both_sides(graph: Graph, chain: Sequence[Step], most_pixels: int) -> Step:
    """Returns the convolution of the side for large images, which sets the result's order."""
    conv = chain[0].computation
    assert isinstance(conv, Convolution)
    graph.nodes, first = chain[0].nodes, len(graph.steps) + 1
    is_small = compute((), lambda: below(_pixels(conv), most_pixels + 1))
    for side in (False, True):
        results = (step.writes[0] for step in chain[:-1])
        own = {x: Tensor(x.shape, x.dtype).__getitem__ for x in results}
        for step in chain:
            computation, branch = (
                redirect_loads(step.computation, own),
                (*step.branch, (is_small, side)),
            )
            graph.steps.append(dataclasses.replace(step, computation=computation, branch=branch))
    return graph.steps[first]
