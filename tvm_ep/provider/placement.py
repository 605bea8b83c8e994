"""Keeping track of where each node runs, and making a session's report."""

from collections.abc import Iterator, Sequence

import onnx

from tvm_ep.build.builder import Builder
from tvm_ep.build.claims import Claims
from tvm_ep.compiler.frontend.nesting import all_nodes, subgraphs
from tvm_ep.provider.partition import Partition
from tvm_ep.report import Call, NodePlacement, Report
from tvm_ep.runtime.program.program import KernelCall, Slot
from tvm_ep.runtime.program.recipe import Array

_CLAIM_FAILED = "it was to run on TVM with the nodes around it, which stayed on the CPU"


class Placement:
    """ORT offers subgraphs first, and the main graph again after it has inlined functions. So the
    last offer of the main graph shows every node, or the fused node that replaced it."""

    def __init__(self) -> None:
        self._main = onnx.GraphProto()
        self._reasons: dict[tuple[str, ...], str] = {}
        self._claimed: set[int] = set()  # nodes of the main graph
        self._partitions_before = 0

    def record(self, graph: onnx.GraphProto, claims: Claims) -> None:
        for node, reason in zip(graph.node, claims.reasons, strict=True):
            if reason:  # the first is the true one: later ones may be about our own partitions
                self._reasons.setdefault(_identity(node), reason)

    def record_main(self, graph: onnx.GraphProto, claims: Claims, partitions: int) -> None:
        """`partitions` is the number compiled so far. Those for these claims come next."""
        self.record(graph, claims)
        self._main = graph
        self._claimed = {index for group in claims.groups for index in group}
        self._partitions_before = partitions

    def nodes(self, partitions: Sequence[Partition]) -> Iterator[NodePlacement]:
        fused = {each.fused.name: each.compiled.model.graph for each in partitions}
        newest = partitions[self._partitions_before :]
        computing = {
            output.label: each.compiled.model.graph
            for each in newest
            for output in each.fused.outputs.values()
            if output.label
        }
        for index, node in enumerate(self._main.node):
            graph = next((computing[name] for name in node.output if name in computing), None)
            if index not in self._claimed or not newest:
                yield from self._declined(node, fused)
            elif graph is not None and node.op_type == "EPContext":
                yield from _on_tvm(graph.node)
            else:
                yield from _on_tvm([node])

    def _declined(
        self, node: onnx.NodeProto, fused: dict[str, onnx.GraphProto]
    ) -> Iterator[NodePlacement]:
        if node.name in fused:
            yield from _on_tvm(fused[node.name].node)
            return
        reason = self._reasons.get(_identity(node), _CLAIM_FAILED)
        yield NodePlacement(node.name, node.op_type, "cpu", reason)
        for graph in subgraphs(node):
            for inner in graph.node:
                yield from self._declined(inner, fused)


def report(placement: Placement, partitions: Sequence[Partition], builder: Builder) -> Report:
    runs = [partition.latest_run() for partition in partitions]
    tables = [table for _, table in runs if table is not None]
    calls = [(call, table) for entry, table in runs for call in entry.calls]
    weights = [weight for each in partitions for weight in each.compiled.weights.values()]
    in_files = {weight.array.ctypes.data for weight in weights if weight.file}
    arrays = [weight.array for weight in weights]
    arrays += (
        array
        for each in partitions
        for variant in list(each.variants.values())
        for array in variant.weights
    )
    sizes = {array.ctypes.data: array.nbytes for array in arrays}
    # Partitions run one after another in the same arena, so the largest sets its size.
    largest = max(tables, key=lambda table: table[Slot.ARENA_BYTES], default=None)
    return Report(
        nodes=tuple(placement.nodes(partitions)),
        partitions=len(partitions),
        kernels=len({call.symbol for call, _ in calls}),
        tuned_kernels=len({call.symbol for call, _ in calls if call.tuned}),
        compiles=builder.compiles,
        cache_hits=builder.cache_hits,
        arena_bytes=0 if largest is None else int(largest[Slot.ARENA_BYTES]),
        layer_scope_bytes=0 if largest is None else int(largest[Slot.LAYER_SCOPE_BYTES]),
        bytes_without_reuse=sum(int(table[Slot.BYTES_WITHOUT_REUSE]) for table in tables),
        weight_bytes=sum(size for address, size in sizes.items() if address not in in_files),
        calls=tuple(_call(call, table) for call, table in calls),
        remarks=tuple(remark for entry, _ in runs for remark in entry.remarks),
    )


def _call(call: KernelCall, table: Array | None) -> Call:
    nanoseconds = flops = touched = None
    if table is not None and call.profile_slot is not None:
        nanoseconds, flops, touched = table[call.profile_slot : call.profile_slot + 3].tolist()
    return Call(call.symbol, call.nodes, call.workload, nanoseconds, flops, touched, call.strategy)


def _on_tvm(nodes: Sequence[onnx.NodeProto]) -> Iterator[NodePlacement]:
    return (NodePlacement(node.name, node.op_type, "tvm") for node in all_nodes(nodes))


def _identity(node: onnx.NodeProto) -> tuple[str, ...]:
    return node.name, node.op_type, *node.output
