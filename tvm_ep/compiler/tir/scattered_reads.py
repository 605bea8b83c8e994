"""Reads a vector whose elements lie near each other as a few whole vectors, and a shuffle.

That covers small strides, reversal, repetition and interleaving.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_ep.compiler.ir.expr import Computed
from tvm_ep.compiler.ir.sizes import Axis, Size, terms_of
from tvm_ep.compiler.ir.term import find, substitute
from tvm_ep.compiler.tir import operations
from tvm_ep.compiler.tir.operations import Tir, constant

_FEWEST_LANES = 4


@dataclass(frozen=True)
class Run:
    """Consecutive elements, which begin and end within those that the lanes read."""

    start: Size
    length: int
    places: dict[int, int]  # for each lane that it serves


def find_runs(offset: Size, lane: Axis, width: int, is_masked: bool) -> list[Run]:
    """The runs that cover a vector's elements, or none if reading lane by lane is better."""
    if width < _FEWEST_LANES or any(lane in index.axes for index in find(Computed, offset)):
        return []
    neighbours: dict[Size, dict[int, int]] = {}
    for number in range(width):
        own = substitute(offset, {lane: number})
        distance = terms_of(own).get((), 0)
        neighbours.setdefault(own - distance, {})[number] = distance
    if any(len(set(lanes.values())) < 2 for lanes in neighbours.values()):
        return []
    runs = [run for base, lanes in neighbours.items() for run in _cover(base, lanes, width)]
    repeats = any(len(set(run.places.values())) < len(run.places) for run in runs)
    return [] if len(runs) > width // 2 or (is_masked and repeats) else runs


def _cover(base: Size, distances: dict[int, int], width: int) -> list[Run]:
    runs, waiting = [], dict(distances)
    low, high = min(distances.values()), max(distances.values())
    longest = 1 << (min(high - low + 1, 2 * width - 1).bit_length() - 1)
    while waiting:
        first = min(waiting.values())
        reach = max(d - first for d in waiting.values() if d < first + longest)
        length = max(1 << reach.bit_length(), 2)
        start = min(first, high + 1 - length)
        served = [number for number, distance in waiting.items() if distance < start + length]
        runs.append(Run(base + start, length, {n: waiting.pop(n) - start for n in served}))
    return runs


def read_runs(
    runs: Sequence[Run], mask: Tir | None, load: Callable[[Size, int, Tir | None], Tir]
) -> Tir:
    """`load(start, length, mask)` reads one run."""
    loaded, total = [], 0
    picks: dict[int, int] = {}
    for run in runs:
        loaded.append(load(run.start, run.length, None if mask is None else _mask_of(run, mask)))
        picks |= {number: total + place for number, place in run.places.items()}
        total += run.length
    loaded *= -(-len(picks) // total)  # TVM's shuffle gives no more lanes than it takes
    return operations.shuffle(loaded, [picks[number] for number in sorted(picks)])


def _mask_of(run: Run, mask: Tir) -> Tir:
    """The elements that an active lane reads. Shuffling words is cheaper than shuffling flags."""
    width = operations.type_of(mask)[1]
    lanes = {place: number for number, place in run.places.items()}
    words = operations.cast(mask, "int32"), constant(0, "int32", width)
    moved = operations.shuffle(words, [lanes.get(place, width) for place in range(run.length)])
    return tirx.NE(moved, constant(0, "int32", run.length))
