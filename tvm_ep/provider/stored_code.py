"""Which code a context model stores: each partition's usual variants, for each target."""

from collections.abc import Sequence

from tvm_ep.build.builder import Builder
from tvm_ep.provider.partition import Code, Compiled, LoadedProgram


def codes_to_store(
    partitions: Sequence[Compiled], more_targets: Sequence[str], builder: Builder
) -> list[list[list[Code]]]:
    """For each partition and for each target, the variants."""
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
