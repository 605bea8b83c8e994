"""The whole compiler: lower each partition, run the passes, generate code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from tvm_ep.compiler.backend import Backend
from tvm_ep.compiler.cpu.backend import CpuBackend
from tvm_ep.compiler.dump import dump
from tvm_ep.compiler.frontend.lowering import lower_partition
from tvm_ep.compiler.ir.graph import WHILE, Graph, Step
from tvm_ep.compiler.ir.repeat import Repeat
from tvm_ep.compiler.ir.term import making_many_terms
from tvm_ep.compiler.passes.epilogues import fuse_epilogues
from tvm_ep.compiler.passes.fusions import fuse
from tvm_ep.compiler.passes.in_place import scatter_into_outputs, update_in_place
from tvm_ep.compiler.passes.inline import inline
from tvm_ep.compiler.passes.layout import lay_out
from tvm_ep.compiler.passes.prune import prune
from tvm_ep.compiler.passes.quantisation import move_scales
from tvm_ep.compiler.passes.restriction import restrict
from tvm_ep.compiler.settings import Settings
from tvm_ep.compiler.tvm_import import import_tvm
from tvm_ep.errors import CompileError, TvmEpError
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.program.program import Program
from tvm_ep.runtime.program.recipe import Array

BACKEND: Backend = CpuBackend()


def passes_for(backend: Backend) -> tuple[Callable[[Graph], None], ...]:
    return (
        move_scales,  # before pruning, as it reads scales and zero points that nothing else may
        prune,
        restrict,
        prune,
        scatter_into_outputs,
        fuse,
        backend.choose_algorithms,
        prune,  # weights are now packed at load
        fuse_epilogues,
        lay_out,
        prune,  # views are now read through
        inline,
        update_in_place,
    )


@dataclass(frozen=True)
class PartitionSource:
    """A partition. With example inputs, it is compiled to fit those rather than the usual case."""

    model: onnx.ModelProto
    example: Mapping[str, Array] | None = None


@making_many_terms()
def compile_program(
    sources: Sequence[PartitionSource],
    settings: Settings,
    progress: Callable[[int, int], None] | None = None,
) -> Program:
    """For one thread at a time."""
    graphs = [lower_partition(source.model, source.example, settings) for source in sources]
    # Only now, since an invalid example has raised without the seconds that `import tvm` takes.
    import_tvm()
    with forks_held_off():
        from tvm_ep.compiler.program.generate import generate

    for number, graph in enumerate(graphs):
        optimise(graph, f"partition{number}")
    return generate(graphs, BACKEND, settings, progress or (lambda done, count: None))


def optimise(graph: Graph, name: str = "graph") -> None:
    dump(f"{name}.0.lowered.txt", graph)
    for number, run in enumerate(passes_for(BACKEND), 1):
        try:
            with graph.building():
                run(graph)
        except TvmEpError:
            raise
        except Exception as error:
            raise CompileError(
                f"the pass {run.__name__} failed near the nodes {list(graph.nodes)} ({error!r}); "
                "the option exclude_ops leaves nodes to ORT"
            ) from error
        dump(f"{name}.{number}.{run.__name__}.txt", graph)
    graph.steps = list(_with_loops_opened(graph, name))


def _with_loops_opened(graph: Graph, name: str) -> Iterator[Step]:
    """The graph's steps, with the optimised steps of each loop's iteration in the loop's place."""
    for number, step in enumerate(graph.steps):
        if not isinstance(step.computation, Repeat):
            yield step
            continue
        branch = (*step.branch, (step.computation.result, WHILE))
        for part, inner in enumerate(step.computation.iteration.graphs):
            optimise(inner, f"{name}.loop{number}.{part}")
            yield from (replace(each, branch=(*branch, *each.branch)) for each in inner.steps)
