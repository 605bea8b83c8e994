"""This machine's top rates of arithmetic and of reading memory, to hold kernels against."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tvm_ep.errors import CompileError

_STEPS = 10_000_000
_BYTES = 512 << 20  # well past the last cache
_REPEATS = 5

# In C, so that the yardstick owes nothing to the compiler that it measures.
_SOURCE = """
#include <stdint.h>
#if defined(__AVX512F__)
enum { BYTES = 64, CHAINS = 16 };
#elif defined(__AVX__)
enum { BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { BYTES = 16, CHAINS = 24 };
#else
enum { BYTES = 16, CHAINS = 12 };
#endif
typedef float vector __attribute__((vector_size(BYTES), aligned(4)));
volatile vector seed, sink;

/* Enough independent multiply-adds to fill every pipeline. Returns the operations done. */
int64_t multiply_add(int64_t steps) {
  vector factor = seed + 0.5f, chains[CHAINS];
  for (int i = 0; i < CHAINS; i++) chains[i] = seed;
  for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
  }
  for (int i = 0; i < CHAINS; i++) sink = chains[i];
  return steps * CHAINS * (BYTES / 4) * 2;
}

/* Four streams keep more cache misses in flight than one. Returns the bytes read. */
int64_t read_all(const vector *data, int64_t bytes) {
  int64_t count = bytes / BYTES / 4;
  vector sum = seed;
  for (int64_t i = 0; i < count; i++)
    sum += (data[i] + data[count + i]) + (data[2 * count + i] + data[3 * count + i]);
  sink = sum;
  return count * 4 * BYTES;
}
"""


@dataclass(frozen=True)
class Peak:
    gflops: float  # in float32
    gigabytes_per_s: float  # from main memory: a kernel whose data is cached can pass it


def measure_peak(threads: int) -> Peak:
    library = _build()
    library.multiply_add.restype = library.read_all.restype = ctypes.c_int64
    shares = np.array_split(np.ones(_BYTES // 4, np.float32), threads)

    def read(task: int) -> int:
        share = shares[task]
        return library.read_all(ctypes.c_void_p(share.ctypes.data), ctypes.c_int64(share.nbytes))

    gflops = _best_rate(lambda _: library.multiply_add(ctypes.c_int64(_STEPS)), threads)
    return Peak(gflops, _best_rate(read, threads))


def _best_rate(work: Callable[[int], int], threads: int) -> float:
    """In billions a second."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_REPEATS):
            started = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - started) / 1e9)
    return max(rates)


def _build() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = f"{folder}/peak.so"
        try:
            command = [*compiler, *flags, "-o", path]
            subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"measuring the peak needs gcc or clang as $CC: {error}") from error
        return ctypes.CDLL(path)
