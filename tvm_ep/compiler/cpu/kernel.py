"""What the CPU backend needs of its kernels, beyond their code."""

from dataclasses import dataclass

from tvm_ep.compiler.backend import Kernel, Knobs
from tvm_ep.compiler.cpu.target import Target


@dataclass(frozen=True)
class TiledKernel(Kernel):
    """A kernel that has choices to make before its operands are laid out."""

    def scheduled(self, target: Target, knobs: Knobs) -> Kernel:
        """With its tiles chosen and its operands packed. May add steps to the current graph."""
        raise NotImplementedError
