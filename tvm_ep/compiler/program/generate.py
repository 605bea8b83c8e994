"""Turns optimised graphs into one `Program`."""

from collections.abc import Callable, Sequence

from tvm_ep.compiler.backend import Backend
from tvm_ep.compiler.cpu.target import resolve_target
from tvm_ep.compiler.ir.graph import Graph
from tvm_ep.compiler.program import graph_executor, vm
from tvm_ep.compiler.program.frame import Frame
from tvm_ep.compiler.program.launch import emit_launcher
from tvm_ep.compiler.program.objects import building_library
from tvm_ep.compiler.program.plan import emit_plan
from tvm_ep.compiler.settings import Settings
from tvm_ep.runtime.program.program import TASK_FUNCTION, VM_BUILTINS, Entry, Port, Program


def generate(
    graphs: Sequence[Graph],
    backend: Backend,
    settings: Settings,
    progress: Callable[[int, int], None],
) -> Program:
    target, on_vm = resolve_target(settings.target), settings.executor == "vm"
    frames: dict[str, Frame] = {}
    with building_library(target) as library:
        for number, graph in enumerate(graphs):
            symbol = f"partition{number}"
            frame = frames[symbol] = Frame(graph, backend, library)
            main = () if on_vm else graph_executor.emit_main(frame, symbol, target)
            library.add_glue([emit_plan(frame, symbol, target), *main])
        builtins = vm.emit_builtins(target) if on_vm else [graph_executor.emit_gatherer(target)]
        library.add_glue([*emit_launcher(list(library.kernels), target), *builtins])
        bytecode = vm.compile_bytecode(frames) if on_vm else b""
        image, offsets = library.link(progress)
    entries = tuple(_entry(symbol, frame) for symbol, frame in frames.items())
    public = (*frames, TASK_FUNCTION, *VM_BUILTINS)
    exports = tuple(item for item in offsets.items() if item[0].startswith(public))
    features = tuple(sorted(target.features))
    return Program(image, exports, bytecode, target.architecture, features, entries)


def _entry(symbol: str, frame: Frame) -> Entry:
    graph = frame.graph
    inputs, outputs = (
        tuple(Port(tensor.name, tensor.dtype, tensor.rank, tensor.texts) for tensor in tensors)
        for tensors in (graph.inputs, graph.outputs)
    )
    weights, faults = tuple(frame.weights), tuple(graph.faults)
    pairs = tuple(
        (graph.outputs.index(y), graph.inputs.index(x)) for y, x in graph.in_place.items()
    )
    remarks = tuple(graph.remarks)
    return Entry(
        symbol, inputs, outputs, weights, frame.table_size, faults, frame.calls, pairs, remarks
    )
