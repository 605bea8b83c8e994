"""Search for the knobs that make a model's kernels fastest on this CPU."""

from tvm_ep.tuning.tuner import KernelResult, TuningResult, tune

__all__ = ["KernelResult", "TuningResult", "tune"]
