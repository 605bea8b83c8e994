"""Gives each kernel its knobs, from which it picks its tiles and packs its operands."""

from tvm_ep.compiler.cpu.target import resolve_target
from tvm_ep.compiler.ir.graph import Graph


def schedule(graph: Graph) -> None:
    target = resolve_target(graph.settings.target)
    for step in graph.rebuilding():
        graph.add(
            step.computation.scheduled(
                target, graph.settings.knobs.get(step.computation.workload, {})
            )
        )
