"""What the compiler asks of a backend, which schedules steps for one kind of device."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.graph import Graph, current
from tvm_ep.compiler.ir.sizes import Axis, Size
from tvm_ep.runtime.program.program import MOST_TASKS
from tvm_ep.runtime.tuning.knobs import SPACES, STRATEGIES

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

T = TypeVar("T", covariant=True)
R = TypeVar("R")
C = TypeVar("C", bound=Computation)


@dataclass(frozen=True)
class Schedule(Generic[C]):
    """How a kind of computation is carried out. Every choice is made by the time that it exists."""

    strategy: ClassVar[str]  # its name in the report

    def work(self, computation: C) -> Size:
        """The rough cost, in multiply-adds. Zero makes it run as a single task."""
        return 0

    def most_tasks(self, computation: C) -> Size:
        """The tasks that it could keep busy, however much work it has."""
        return MOST_TASKS

    def emit(self, code: CodeWriter, computation: C) -> None:
        """Writes the code of one task."""
        raise NotImplementedError

    def offered_for(self, computation: C, is_favoured: bool = True) -> Offer[Kernel]:
        return Offer(self.strategy, lambda: Kernel(computation, self), is_favoured)


@dataclass(frozen=True)
class Kernel:
    """A computation, and the schedule by which it is carried out."""

    computation: Computation
    schedule: Schedule[Any]

    def emit(self, code: CodeWriter) -> None:
        self.schedule.emit(code, self.computation)


@dataclass(frozen=True)
class Offer(Generic[T]):
    """A strategy that would give right answers. `carry_out` is called only if it is chosen."""

    strategy: str
    carry_out: Callable[[], T]
    is_favoured: bool = True  # by the cost model


@dataclass(frozen=True)
class Knobs:
    """Asks a workload's tuning record for a choice, and lists its candidates for the tuner."""

    workload: str

    @staticmethod
    def of(workload: str) -> Knobs:
        """Also counts the steps that are added from now on as that workload's."""
        current().workload = workload
        return Knobs(workload)

    def get(self, knob: str, candidates: Iterable[int] | None = None) -> int | None:
        """None leaves it to the cost model. By default any value of the knob is a candidate."""
        graph, space = current(), SPACES.get(self.workload.partition(" ")[0], {})
        values = tuple(space.get(knob, ()) if candidates is None else candidates)
        if len(values) > 1 and knob in space:
            graph.candidates.setdefault(self.workload, {})[knob] = values
        value = graph.settings.knobs.get(graph.settings.key_of(self.workload), {}).get(knob)
        return value if value in values else None

    def choose(self, offers: Iterable[Offer[R] | None]) -> R:
        """Carries out the offer that the record names, or else the first that is favoured."""
        by_number = {STRATEGIES.index(offer.strategy): offer for offer in offers if offer}
        if (asked := self.get("strategy", by_number)) is not None:
            return by_number[asked].carry_out()
        return next(offer for offer in by_number.values() if offer.is_favoured).carry_out()


class Backend(Protocol):
    def decline(self, computation: Computation) -> str:
        """Why ORT would be much faster at it, or "". This must not import TVM."""

    def choose_algorithms(self, graph: Graph) -> None:
        """Replaces each `TensorOperation` with steps over indices.

        It also schedules each step that packs an operand, since tensors are laid out after this.
        """

    def kernel_for(self, computation: Computation) -> Kernel:
        """Schedules any other step, once the layout has given its reads their offsets."""


def describe(family: str, dtype: str, **extents: Axis | Size) -> str:
    """A workload's key, such as "gemm float32 m=? n=1536 k=384". Extents of 1 are left out."""
    values = {name: e.extent if isinstance(e, Axis) else e for name, e in extents.items()}
    words = (f"{name}={n if isinstance(n, int) else '?'}" for name, n in values.items() if n != 1)
    return " ".join((family, dtype, *words))
