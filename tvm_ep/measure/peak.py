"""This machine's top rates of arithmetic and of reading memory, to hold kernels against."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tvm_ep.compiler.tvm_import import import_tvm

_ROUNDS = 10_000_000  # of multiply-adds
_BYTES = 512 << 20  # well past the last cache
_REPEATS = 5


@dataclass(frozen=True)
class Peak:
    gflops: float  # in float32
    gigabytes_per_s: float  # from main memory: a kernel whose data is cached can pass it


def measure_peak(threads: int) -> Peak:
    import_tvm()
    from tvm_ep.compiler.program import yardsticks

    arithmetic, reading = yardsticks.multiply_adds(), yardsticks.reads()
    shares = np.array_split(np.ones(_BYTES // 4, np.float32), threads)

    def rate(yardstick: yardsticks.Yardstick, rounds: int) -> float:
        def work(task: int) -> int:
            yardstick.run(shares[task].ctypes.data, rounds)
            return rounds * yardstick.amount

        return _best_rate(work, threads)

    return Peak(rate(arithmetic, _ROUNDS), rate(reading, shares[-1].nbytes // reading.amount))


def _best_rate(work: Callable[[int], int], threads: int) -> float:
    """In billions a second."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_REPEATS):
            started = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - started) / 1e9)
    return max(rates)
