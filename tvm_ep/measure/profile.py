"""Where a run's time goes, kernel by kernel."""

import collections
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm_ep.session import InferenceSession

_MIN_RUNS, _MAX_RUNS, _SECONDS = 5, 200, 1.0


@dataclass(frozen=True)
class KernelProfile:
    """All the calls of one kernel in a run."""

    symbol: str
    workload: str
    nodes: tuple[str, ...]  # of its first call
    operators: tuple[str, ...]
    calls: int
    milliseconds: float
    share: float  # of the time in all kernels
    gflops: float
    gigabytes_per_s: float


def profile(session: InferenceSession, feeds: Mapping[str, Any]) -> list[KernelProfile]:
    """The costliest kernel first. The session must have the option `profile`."""
    session.run(None, feeds)
    samples: dict[str, list[int]] = collections.defaultdict(list)
    end = time.perf_counter() + _SECONDS
    for run in range(1, _MAX_RUNS + 1):
        session.run(None, feeds)
        report, kernels = session.report(), collections.defaultdict(list)
        for call in report.calls:
            if call.nanoseconds:  # a branch that was not taken has none
                kernels[call.symbol].append(call)
        for symbol, calls in kernels.items():
            samples[symbol].append(sum(call.nanoseconds or 0 for call in calls))
        if run >= _MIN_RUNS and time.perf_counter() > end:
            break
    nanoseconds = {symbol: statistics.median(samples[symbol]) for symbol in kernels}
    op_types = {node.name: node.op_type for node in report.nodes}
    profiles = [
        KernelProfile(
            symbol=symbol,
            workload=calls[0].workload,
            nodes=tuple(calls[0].nodes),
            operators=tuple(op_types.get(name, name) for name in calls[0].nodes),
            calls=len(calls),
            milliseconds=nanoseconds[symbol] / 1e6,
            share=nanoseconds[symbol] / sum(nanoseconds.values()),
            gflops=sum(call.flops or 0 for call in calls) / nanoseconds[symbol],
            gigabytes_per_s=sum(call.bytes or 0 for call in calls) / nanoseconds[symbol],
        )
        for symbol, calls in kernels.items()
    ]
    return sorted(profiles, key=lambda kernel: -kernel.milliseconds)
