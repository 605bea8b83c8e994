"""Gives each kernel its knobs, from which it picks its tiles and packs its operands."""

from tvm_ep.compiler.ir.graph import Graph
from tvm_ep.compiler.target import resolve_target


def schedule(graph: Graph) -> None:
    target = resolve_target(graph.settings.target)
    for step in graph.rebuilding():
        graph.add(step.kernel.scheduled(target, graph.settings.knobs.get(step.kernel.workload, {})))
