"""What the compiler asks of a backend, which turns steps into kernels for one kind of device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.graph import Graph, current
from tvm_ep.compiler.ir.sizes import Axis, Size
from tvm_ep.runtime.tuning.knobs import SPACES

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


@dataclass(frozen=True)
class Knobs:
    """Asks a workload's tuning record for a choice, and lists its candidates for the tuner."""

    workload: str

    def get(self, knob: str, candidates: Iterable[int] | None = None) -> int | None:
        """None leaves it to the cost model. By default any value of the knob is a candidate."""
        graph, space = current(), SPACES.get(self.workload.partition(" ")[0], {})
        values = tuple(space.get(knob, ()) if candidates is None else candidates)
        if len(values) > 1:
            graph.candidates.setdefault(self.workload, {})[knob] = values
        value = graph.settings.knobs.get(graph.settings.key_of(self.workload), {}).get(knob)
        return value if value in values else None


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
