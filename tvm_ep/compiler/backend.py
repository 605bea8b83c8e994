"""What the compiler asks of a backend, which turns steps into kernels for one kind of device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.graph import Graph
from tvm_ep.compiler.ir.sizes import Axis, Size

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

Knobs = Mapping[str, int]


@dataclass(frozen=True)
class Kernel(Computation):
    """A computation, and a way to carry it out."""

    @property
    def work(self) -> Size:
        """Its rough cost, in multiply-adds. Zero makes it run as a single task."""
        return 0

    @property
    def workload(self) -> str:
        """Its key in a tuning log, or "" if it has no knobs."""
        return ""

    def emit(self, code: CodeWriter) -> None:
        """Writes the code of one task."""
        raise NotImplementedError


class Backend(Protocol):
    """Its three passes stand between the shared ones, in `pipeline.passes_for`."""

    def decline(self, computation: Computation) -> str:
        """Why ORT would be much faster at it, or "". This must not import TVM."""

    def choose_algorithms(self, graph: Graph) -> None:
        """Replaces each `TensorOperation` with steps over indices."""

    def schedule(self, graph: Graph) -> None:
        """Chooses tiles and packs operands, before tensors are laid out."""

    def build(self, graph: Graph) -> None:
        """Leaves a `Kernel` in every step."""


def describe(family: str, dtype: str, **extents: Axis | Size) -> str:
    """A workload's key, such as "gemm float32 m=? n=1536 k=384". Extents of 1 are left out."""
    values = {name: e.extent if isinstance(e, Axis) else e for name, e in extents.items()}
    words = (f"{name}={n if isinstance(n, int) else '?'}" for name, n in values.items() if n != 1)
    return " ".join((family, dtype, *words))
