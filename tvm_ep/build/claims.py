"""Which nodes of an offered graph we take, and why not the others."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx

from tvm_ep.build import fused_groups, stages, states
from tvm_ep.compiler.frontend.list_loops import inseparable_nodes
from tvm_ep.compiler.frontend.nesting import all_nodes, operands
from tvm_ep.errors import OptionError
from tvm_ep.options import Options, suggest
from tvm_ep.runtime.storage.digest import digest

if TYPE_CHECKING:
    from tvm_ep.compiler.frontend.analysis import Analysis, Verdict

logger = logging.getLogger(__name__)

_NOT_WORTH_IT = "it only moves data or computes sizes, which is not worth a partition of its own"
_LOSES = "a partition here would cost ORT's convolutions around it more than it saves"
_TUNED_OUT = "the tuning log says that ORT runs its partition faster"
_SHARES_A_LIST = "the nodes that make and read its list cannot all be in one partition"
_SMALL_IF = 24  # nodes
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN"})
_UNUSED = "nothing reads its result"
_KEEPS_ORDER = "with it in a partition, an output bound to an input could be written too early"
_MOST_ATTEMPTS = 8  # at partitions that keep the order of a state's readers and its writer


@dataclass(frozen=True)
class Claims:
    """The nodes that we take. The cache keeps this, so a warm start needs no compiler."""

    reasons: tuple[str, ...]  # for each node; empty if it is claimed
    groups: tuple[tuple[int, ...], ...]  # each partition's nodes
    boundary: bytes  # a GraphProto whose value_info has the partitions' inputs and outputs

    @classmethod
    def none(cls, model: onnx.ModelProto, reason: str) -> "Claims":
        return cls((reason,) * len(model.graph.node), (), b"")

    def as_tuned(self, graph: onnx.GraphProto, knobs: Mapping[str, Mapping[str, int]]) -> "Claims":
        """These claims without the partitions that a tuning log leaves to ORT."""
        reasons, groups = list(self.reasons), []
        for group in self.groups:
            if knobs.get(partition_key([graph.node[index] for index in group]), {}).get("on_ort"):
                for index in group:
                    reasons[index] = _TUNED_OUT
            else:
                groups.append(group)
        return Claims(tuple(reasons), tuple(groups), self.boundary)

    def describe_boundary(self, partition: onnx.GraphProto) -> None:
        """Replaces ORT's shapes, which are too weak to compile from, with the compiler's."""
        known = {info.name: info for info in onnx.GraphProto.FromString(self.boundary).value_info}
        for info in (*partition.input, *partition.output):
            if info.name in known:
                info.CopyFrom(known[info.name])


def partition_key(nodes: Sequence[onnx.NodeProto]) -> str:
    """The key under which a tuning log knows the partition of those nodes."""
    described = sorted((node.name, node.op_type, *node.input) for node in nodes)
    return f"partition nodes={len(nodes)} {digest(repr(described))[:16]}"


def decide(
    model: onnx.ModelProto,
    obstacles: Mapping[int, str],
    exclude: Sequence[str],
    *,
    numbers: Sequence[int],
    greedy: bool,
) -> Claims:
    """Makes the claims for a graph.

    `numbers` has ORT's own number for each node of a model, and is empty for a subgraph. `greedy`
    claims all that can run, whether that is worth it or not.
    """
    from tvm_ep.compiler.frontend import phases
    from tvm_ep.compiler.frontend.analysis import analyse
    from tvm_ep.compiler.ir.term import making_many_terms
    from tvm_ep.compiler.pipeline import BACKEND

    def slowness(verdict: "Verdict") -> str:
        return next(filter(None, map(BACKEND.decline, verdict.computations)), "")

    graph = model.graph
    with making_many_terms():
        analysis = analyse(model, exclude)
    verdicts = analysis.verdicts
    obstacles = dict.fromkeys(phases.transforms_before_a_phase(graph), phases.REASON) | {
        **obstacles
    }
    reasons = [
        obstacles.get(index) or verdict.reason or ("" if greedy else slowness(verdict))
        for index, verdict in enumerate(verdicts)
    ]
    reads = [set(operands(node)) for node in graph.node]
    is_split = bool(numbers) and (any(reasons) or any(verdict.after for verdict in verdicts))
    readers = states.earlier_readers(graph, reads, analysis.describe) if is_split else {}
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
    producers = [{maker[name] for name in names if name in maker} for names in reads]

    lists = inseparable_nodes(graph)

    for _ in range(_MOST_ATTEMPTS):
        if not greedy:
            reasons = fused_groups.leave_whole(graph, reasons)
        groups = stages.partitions(_vertices(graph, reads, verdicts, reasons, readers))
        torn = {i for nodes in lists if not any(map(nodes.issubset, groups)) for i in nodes}
        if not all(reasons[index] for index in torn):
            reasons = [reason or _SHARES_A_LIST * (i in torn) for i, reason in enumerate(reasons)]
            continue
        claims = _worthwhile(graph, reads, analysis, reasons, groups, bool(numbers), greedy)
        if greedy or not readers:
            return claims
        if not (culprits := states.nodes_to_leave(readers, producers, numbers, claims.groups)):
            return claims
        reasons = [_KEEPS_ORDER if i in culprits else reason for i, reason in enumerate(reasons)]
    return Claims(tuple(reason or _KEEPS_ORDER for reason in reasons), (), b"")


def _worthwhile(
    graph: onnx.GraphProto,
    reads: Sequence[set[str]],
    analysis: "Analysis",
    refusals: Sequence[str],
    candidates: Sequence[Sequence[int]],
    is_model: bool,
    greedy: bool,
) -> Claims:
    """Claims those of the candidate partitions that are expected to pay."""
    from tvm_ep.build import worth

    reasons, reordered = list(refusals), worth.in_orts_order(graph, refusals)
    groups, boundary = [], set()
    for group in candidates:
        inputs, outputs = _boundary(graph, reads, group)
        is_everything = is_model and len(group) == len(reasons)
        reason = "" if outputs else _UNUSED
        if outputs and not (greedy or is_everything):
            if all(analysis.verdicts[index].trivial for index in group):
                reason = _NOT_WORTH_IT
            elif worth.is_expected_to_lose(analysis, group, (inputs | outputs) & reordered):
                reason = _LOSES
        for index in group:
            reasons[index] = reason
        if not reason:
            groups.append(tuple(group))
            boundary |= inputs | outputs

    described = onnx.GraphProto(value_info=[analysis.describe(name) for name in sorted(boundary)])
    return Claims(tuple(reasons), tuple(groups), described.SerializeToString())


def may_need_its_surroundings(alone: onnx.GraphProto, claims: Claims) -> bool:
    """Whether a small If was declined for want of sizes that a loop around it may supply.

    Partitions inside it would gain nothing, and would keep that loop with ORT.
    """
    op_types = [node.op_type for node in all_nodes(alone.node)]
    is_small = len(op_types) <= _SMALL_IF and _PRODUCTS.isdisjoint(op_types)
    return op_types[0] == "If" and is_small and "cannot be known" in claims.reasons[0]


def fix_input_shapes(graph: onnx.GraphProto, declared: Sequence[str], options: Options) -> None:
    """Applies `input_names` and `input_shapes`. `declared` includes unread inputs."""
    inputs: Mapping[str, onnx.ValueInfoProto] = {info.name: info for info in graph.input}
    for name, shape in zip(options.input_names, options.input_shapes, strict=True):
        if name not in declared:
            raise OptionError(
                f"input_names has {name!r}, which is no input of the model; "
                f"{suggest(name, declared)}"
            )
        if name in inputs:
            _fix_shape(inputs[name], shape)


def _fix_shape(info: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
    if not info.type.HasField("tensor_type"):
        raise OptionError(f"input_shapes gives a shape for {info.name!r}, which is not a tensor")
    tensor = info.type.tensor_type
    if tensor.HasField("shape"):
        dims = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim]
        fits = len(dims) == len(shape) and all(
            isinstance(dim, str) or dim == size for dim, size in zip(dims, shape, strict=True)
        )
        if not fits:
            raise OptionError(
                f"input_shapes gives {list(shape)} for {info.name!r}, but the model has {dims}"
            )
    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, shape))


def _vertices(
    graph: onnx.GraphProto,
    reads: Sequence[set[str]],
    verdicts: Sequence["Verdict"],
    reasons: Sequence[str],
    state_readers: Mapping[int, set[int]],
) -> list[stages.Vertex]:
    """A state's writer waits for the readers of the old value, as if it read their results."""
    producer = {name: index for index, node in enumerate(graph.node) for name in node.output}
    inputs = {info.name for info in graph.input}
    return [
        stages.Vertex(
            claimed=not reasons[index],
            producers=frozenset(producer[name] for name in names if name in producer).union(
                state_readers.get(index, ())
            ),
            after=frozenset(producer[name] for name in verdict.after if name in producer),
            reads_input=not inputs.isdisjoint(names),
            joins_readers=fused_groups.dequantises(node),
            writes_state=index in state_readers,
        )
        for index, (node, names, verdict) in enumerate(
            zip(graph.node, reads, verdicts, strict=True)
        )
    ]


def _boundary(
    graph: onnx.GraphProto, reads: Sequence[set[str]], group: Sequence[int]
) -> tuple[set[str], set[str]]:
    """The names that enter a partition, constants aside, and those that leave it."""
    members = set(group)
    computed = {name for index in group for name in graph.node[index].output}
    read_inside: set[str] = set()
    read_outside = {info.name for info in graph.output}
    for index, names in enumerate(reads):
        (read_inside if index in members else read_outside).update(names)
    constants = {tensor.name for tensor in graph.initializer}
    return read_inside - computed - constants, computed & read_outside
