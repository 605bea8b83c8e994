"""Which code a context model stores: each partition's usual variants, for each target."""

from collections.abc import Sequence

import onnx

from tvm_ep.build.builder import Builder
from tvm_ep.build.claims import Claims
from tvm_ep.compiler.frontend.nesting import operands
from tvm_ep.provider.partition import Code, Compiled, LoadedProgram

_UNSTEADY = "its rank depends on which sizes are 1, and a context model has code for one rank"


def nodes_of_unsteady_rank(graph: onnx.GraphProto, claims: Claims) -> dict[int, str]:
    """The nodes after a Squeeze without axes that stays with ORT, up to where a rank is known."""
    ranked = {info.name for info in graph.value_info if info.type.tensor_type.HasField("shape")}
    unsteady: set[str] = set()
    reasons = {}
    for index, (node, reason) in enumerate(zip(graph.node, claims.reasons, strict=True)):
        if not unsteady.isdisjoint(operands(node)):
            reasons[index] = _UNSTEADY
        has_axes = any(node.input[1:]) or bool(node.attribute)
        if index in reasons or (node.op_type == "Squeeze" and reason and not has_axes):
            unsteady.update(set(node.output) - ranked)
    return reasons


def codes_to_store(
    partitions: Sequence[Compiled], more_targets: Sequence[str], builder: Builder
) -> list[list[list[Code]]]:
    """The variants to store, for each partition and for each target."""
    codes = [[list(each.codes)] for each in partitions]
    alike: dict[str, list[int]] = {}  # merged context models may differ in their options
    for index, each in enumerate(partitions):
        alike.setdefault(repr(each.settings), []).append(index)
    for target in more_targets:
        for indexes in alike.values():
            settings = builder.retargeted(partitions[indexes[0]].settings, target)
            program = builder.program([partitions[index].model for index in indexes], settings)
            loaded = LoadedProgram(program, settings)
            for index, entry in zip(indexes, program.entries, strict=True):
                codes[index].append([Code(loaded, entry)])
    for partition, targets in zip(partitions, codes, strict=True):
        for variants in targets:
            settings = variants[0].loaded.settings
            for program in builder.edge_variants(partition.model, settings):
                variants.append(Code(LoadedProgram(program, settings), program.entries[0]))
    return codes
