"""Says in words why some inputs need a variant."""

from collections.abc import Iterator, Mapping

import onnx

from tvm_ep.compiler.frontend.edge_cases import first_broken_guard
from tvm_ep.compiler.frontend.lowering import lower_partition
from tvm_ep.compiler.ir.assumptions import Guard
from tvm_ep.compiler.ir.graph import Graph
from tvm_ep.compiler.ir.sizes import Size, Symbol, product, terms_of, total
from tvm_ep.compiler.ir.term import rewrite
from tvm_ep.compiler.settings import Settings
from tvm_ep.runtime.program.recipe import Array


def broken_assumption(
    model: onnx.ModelProto, settings: Settings, example: Mapping[str, Array]
) -> str:
    """What a partition's general code assumes of its inputs, and the example does not keep."""
    graph = lower_partition(model, None, settings)
    for tensor in graph.inputs:
        if example[tensor.name].ndim != tensor.rank:
            return f"'{tensor.name}' has rank {tensor.rank}"
    names: dict[Symbol, Symbol] = {}
    values: dict[Symbol, int] = {}
    places = list(_places(graph, example))
    for name, size, actual in places:
        if isinstance(size, Symbol) and size not in names:
            names[size], values[size] = Symbol(name, signed=True), actual

    def with_symbols(size: Size, symbols: Mapping[Symbol, Size]) -> Size:
        return rewrite(size, lambda term, _: symbols.get(term))

    for name, size, actual in places:
        if with_symbols(size, values) != actual:
            return f"{name} == {with_symbols(size, names)}"
    guard = first_broken_guard(graph, example)
    if guard is None:  # one that the compiler's later passes added
        return f"{', '.join(map(repr, example))} have other sizes"
    return _as_relation(Guard(with_symbols(guard.size, names), guard.exact))


def _places(graph: Graph, example: Mapping[str, Array]) -> Iterator[tuple[str, Size, int]]:
    """The name of each size and known value of the inputs, what was assumed, and what it is."""
    for tensor in graph.inputs:
        for axis, pair in enumerate(zip(tensor.shape, example[tensor.name].shape, strict=True)):
            yield f"'{tensor.name}'.shape[{axis}]", *pair
    for tensor in graph.inputs:
        if tensor.content is not None:
            given = example[tensor.name].ravel().tolist()
            for number, pair in enumerate(zip(tensor.content.flat, given, strict=False)):
                yield f"'{tensor.name}'[{number}]", *pair


def _as_relation(guard: Guard) -> str:
    """The guard with its positive terms on the left, and the others on the right."""
    terms = terms_of(guard.size).items()
    left = total(product([factor, *atoms]) for atoms, factor in terms if factor > 0)
    return f"{left} {'==' if guard.exact else '>='} {left - guard.size}"
