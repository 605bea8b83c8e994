"""Fitting the constants by which a convolution chooses between planes and channels last.

Each of the sweep's float32 convolutions is timed in both orders. A cost is linear in the constants,
so doubling one shows how often a case pays it, and the times then give its price.
"""

import dataclasses
import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated
from unittest import mock

import numpy as np
import typer

from benchmarks.sweep import drawing
from tvm_ep.compiler.cpu.convolution import by_size, channel_order, costs
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.graph import Graph, Step
from tvm_ep.compiler.ir.sizes import typical
from tvm_ep.measure import sessions, timing

FORMAT_VERSION = 1
CONSTANTS = (
    "_TRANSPOSING",
    "_TRANSPOSING_BESIDE_WIDE_VECTORS",
    "_STAGING",
    "_STAGING_A_LINE",
    "_STARTING_A_FREE_BLOCK",
    "_POINTING",
    "_FINISHING_A_PIXEL",
    "_FINISHING_A_LINE",
    "_PACKING",
    "_TRANSFORMING",
    "_INTERLEAVING",
)
_FAMILIES = ("conv", "grouped", "conv_transpose")
_CALL_MS = 0.005  # the time of a run that does nothing
_PULL = 0.5  # towards today's values, so that a constant which few cases pay stays near its own


@dataclass(frozen=True)
class Sample:
    """One case. Each pair is for the channels last, and then for planes."""

    name: str
    ms: Sequence[float]
    cost: Sequence[float]  # with today's constants
    paid: Sequence[Sequence[float]]  # the part of that cost which is due to each constant


def main(
    log: Annotated[Path, typer.Argument(help="Keep the times here, and skip the cases it has.")],
    seed: Annotated[int, typer.Option(min=0)] = 0,
    count: Annotated[int, typer.Option(min=1, help="Cases of the sweep to look through.")] = 1500,
) -> None:
    """Fit the convolutions' cost model to this CPU, and say whether that chooses better."""
    lines = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    samples = {f["name"]: Sample(**f) for version, f in lines if version == FORMAT_VERSION}
    for name in drawing.names(seed, count):
        is_new = name.partition("-")[0] in _FAMILIES and name not in samples
        if is_new and (sample := measure(name)):
            samples[name] = sample
            with log.open("a") as file:
                print(json.dumps([FORMAT_VERSION, dataclasses.asdict(sample)]), file=file)
    every = list(samples.values())
    if len(every) < 2 * len(CONSTANTS):
        raise typer.BadParameter(f"{len(every)} cases are too few for a fit; raise --count")
    print("| Constant | Today | Fitted |\n|---|--:|--:|")
    for name, factor in zip(CONSTANTS, fit(every), strict=True):
        print(f"| `{name}` | {getattr(costs, name)} | {getattr(costs, name) * factor:.0f} |")
    # Each half of the cases is judged with the constants that the other half gives.
    by_half = fit(every[1::2]), fit(every[::2])
    losses = {
        "Today's": [loss(sample, np.ones(len(CONSTANTS))) for sample in every],
        "Fitted": [loss(sample, by_half[number % 2]) for number, sample in enumerate(every)],
    }
    print(f"\nThe time of the chosen order over that of the better one, in {len(every)} cases:")
    for title, own in losses.items():
        print(f"{title}: {statistics.geometric_mean(own):.3f} in the mean, {max(own):.2f} at worst")


def measure(name: str) -> Sample | None:
    """None if the case is not one convolution that has both orders."""
    model, feeds = drawing.draw(name)
    shape, found, runs = next(iter(feeds.values())).shape, [], {}

    def choose(in_planes: bool, graph: Graph, target: Target) -> set[Step]:
        steps = [s for s in graph.steps if isinstance(s.computation, costs.AnyConvolution)]
        if len(steps) != 1 or not costs.can_be_planar(conv := steps[0].computation):
            return set()
        # The model has one number for all the free sides, and takes a free batch for 1.
        batch, *rest = conv.image.shape
        if (typical(batch, 1), *(typical(size, shape[-1]) for size in rest)) == shape:
            found.append(_costs(conv, target, shape[-1]))
        return set(steps * in_planes)

    for in_planes in (False, True):
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.object(channel_order, "planar_steps", partial(choose, in_planes)),
            mock.patch.object(by_size, "branch_on_size", lambda _graph, planar, _target: planar),
        ):
            session = sessions.on_tvm(model.SerializeToString(), 1, {"cache_dir": empty})
        if not found or session.report().fallbacks:
            return None
        runs[str(in_planes)] = partial(session.run, None, feeds)
    timings = timing.compare(runs, rounds=5, turn_s=0.004).timings
    cost, paid = found[0]
    return Sample(name, [each.min_ms for each in timings.values()], cost.tolist(), paid.tolist())


def _costs(conv: costs.AnyConvolution, target: Target, side: int) -> tuple[np.ndarray, np.ndarray]:
    def both() -> np.ndarray:
        turning = sum(costs.transposing(x, target, side) for x in (conv.image, conv.result))
        last = costs.with_channels_last(conv, target, side) + turning
        return np.array([last, costs.in_planes(conv, target, side)])

    paid, today = [], both()
    for name in CONSTANTS:
        with mock.patch.object(costs, name, 2 * getattr(costs, name)):
            paid.append(both() - today)
    return today, np.transpose(paid)


def fit(samples: Sequence[Sample]) -> np.ndarray:
    """A factor for each constant, by Gauss-Newton steps on the logarithms of the times."""
    ms = np.array([sample.ms for sample in samples]).ravel()
    paid = np.array([sample.paid for sample in samples]).reshape(len(ms), -1)
    rest = np.array([sample.cost for sample in samples]).ravel() - paid.sum(1)
    logs, pull = np.zeros(len(CONSTANTS)), _PULL * np.eye(len(CONSTANTS))
    for _ in range(50):
        parts = paid * np.exp(logs)
        cost = rest + parts.sum(1)
        errors, slopes = np.log(np.maximum(ms - _CALL_MS, _CALL_MS) / cost), parts / cost[:, None]
        # Taking out the means leaves the time of one multiply-add free.
        left = np.vstack([slopes - slopes.mean(0), pull])
        right = np.concatenate([errors - errors.mean(), -pull @ logs])
        logs += np.linalg.lstsq(left, right)[0] / 2
    return np.exp(logs)


def loss(sample: Sample, factors: np.ndarray) -> float:
    """The time of the order that those constants choose, over that of the faster one."""
    last, in_planes = sample.cost + np.dot(sample.paid, factors - 1)
    return sample.ms[int(in_planes / channel_order.WORTHWHILE < last)] / min(sample.ms)
