"""Search for the choices that make a model fastest on this CPU."""

from tvm_ep.tuning.results import KernelResult, PrecisionResult, TuningResult
from tvm_ep.tuning.tuner import tune

__all__ = ["KernelResult", "PrecisionResult", "TuningResult", "tune"]
