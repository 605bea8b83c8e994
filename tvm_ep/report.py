"""What `InferenceSession.report` returns."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class NodePlacement:
    """Where a node runs. `reason` says why TVM left it to the CPU."""

    name: str
    op_type: str
    provider: Literal["tvm", "cpu"]
    reason: str | None = None


@dataclass(frozen=True)
class Call:
    """One kernel call. The figures are those of the latest run, and need the `profile` option."""

    symbol: str
    nodes: tuple[str, ...]
    workload: str
    nanoseconds: int | None = None
    flops: int | None = None
    bytes: int | None = None
    strategy: str = ""  # how the kernel works, such as "winograd" or "squares"


@dataclass(frozen=True)
class Report:
    """A snapshot of a session. The nodes are those left after ORT's basic optimisations."""

    nodes: tuple[NodePlacement, ...]
    partitions: int
    kernels: int  # distinct ones
    tuned_kernels: int
    compiles: int  # so far, variants included
    cache_hits: int
    arena_bytes: int  # this and the next two are of the latest run, and 0 before the first
    layer_scope_bytes: int
    bytes_without_reuse: int
    weight_bytes: int
    calls: tuple[Call, ...]
    remarks: tuple[str, ...] = ()  # on nodes that run on TVM, but not as fast as they might

    @classmethod
    def with_nothing_on_tvm(cls, nodes: tuple[NodePlacement, ...], remark: str) -> "Report":
        figures: Any = {field.name: 0 for field in dataclasses.fields(cls) if field.type is int}
        return cls(nodes=nodes, calls=(), remarks=(remark,), **figures)

    @property
    def fallbacks(self) -> tuple[NodePlacement, ...]:
        """The nodes that do not run on TVM."""
        return tuple(node for node in self.nodes if node.provider != "tvm")

    def to_dict(self) -> dict[str, Any]:
        """All of it, as plain values for `json.dumps`."""
        return dataclasses.asdict(self) | {
            "nodes": [dataclasses.asdict(node) for node in self.nodes],
            "remarks": list(self.remarks),
            "fallbacks": [dataclasses.asdict(node) for node in self.fallbacks],
            "calls": [
                dataclasses.asdict(call) | {"nodes": list(call.nodes)} for call in self.calls
            ],
        }

    def __str__(self) -> str:
        on_tvm = Counter(node.op_type for node in self.nodes if node.provider == "tvm")
        memory = f"{_size(self.weight_bytes)} of weights"
        if self.bytes_without_reuse:
            memory += (
                f"; arena {_size(self.arena_bytes)} ({_size(self.layer_scope_bytes)} layer-scope), "
                f"{_size(self.bytes_without_reuse)} without reuse"
            )
        lines = [
            f"Nodes:    {on_tvm.total()} of {len(self.nodes)} on TVM, "
            f"in {_count(self.partitions, 'partition')}",
            f"Kernels:  {self.kernels} distinct ({self.tuned_kernels} tuned), "
            f"{_count(len(self.calls), 'call')}",
            f"Code:     {_count(self.compiles, 'compile')}, {_count(self.cache_hits, 'cache hit')}",
            f"Memory:   {memory}",
        ]
        if on_tvm:
            lines.append("On TVM:   " + ", ".join(f"{n} {op}" for op, n in on_tvm.most_common()))
        if self.fallbacks:
            lines += ["On the CPU:", *self._fallback_lines()]
        if self.remarks:
            lines += ["Remarks:", *(f"  {remark}" for remark in self.remarks)]
        return "\n".join(lines)

    def _fallback_lines(self) -> list[str]:
        groups = defaultdict(list)
        for node in self.fallbacks:
            groups[node.op_type, node.reason].append(node.name)
        lines = []
        for (op_type, reason), names in groups.items():
            shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
            lines.append(f"  {len(names)} {op_type} ({shown}): {reason}")
        return lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
