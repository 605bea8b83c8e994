"""What tuning returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelResult:
    """All the calls of one workload, summed over the shapes of the inputs."""

    workload: str
    knobs: dict[str, int]
    before_us: float
    after_us: float
    trials: int


@dataclass(frozen=True)
class PrecisionResult:
    """An error is the largest difference from float32 over the largest value, in any output."""

    layers: dict[str, str]  # the precision of each node that multiplies
    kept_wide: tuple[str, ...]  # those that would be faster if narrower, but for their error
    error: float  # on the inputs that were searched on
    error_aside: float | None  # on those kept aside; None if there was only one set
    speedup: float  # over float32


@dataclass(frozen=True)
class TuningResult:
    """The times before are with the knobs at the start: the shipped ones, and a resumed log's.

    With `max_error`, they are also with the mix of precisions that was found.
    """

    kernels: tuple[KernelResult, ...]  # the costliest first
    before_ms: float | None  # None if the search was interrupted
    after_ms: float | None
    partitions_left_to_ort: int = 0
    precision: PrecisionResult | None = None  # only with `max_error`
