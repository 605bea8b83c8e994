"""Removes the steps whose results are empty, or that nothing needs."""

from tvm_ep.compiler.ir.graph import Graph
from tvm_ep.compiler.ir.repeat import Repeat


def prune(graph: Graph) -> None:
    needed = {*graph.outputs, graph.status}
    kept = []
    for step in reversed(graph.steps):
        if not needed.isdisjoint(tensor for tensor in step.writes if tensor.size != 0):
            kept.append(step)
            needed.update(step.reads)
            if isinstance(step.computation, Repeat):  # it also reads all that it changes
                needed.update(step.writes)
    graph.steps = kept[::-1]
    given = {graph.status, *graph.inputs, *(tensor for step in kept for tensor in step.writes)}
    unwritten = [x for x in needed - given if x.size != 0 and not x.is_weight]
    assert not unwritten, f"no step writes {unwritten}"
