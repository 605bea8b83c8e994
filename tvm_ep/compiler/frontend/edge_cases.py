"""Everyday inputs that a partition's general code does not take: a size of 1, or an empty past.

A context model stores variants for them, as the process that runs it may be unable to compile.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from tvm_ep.compiler.frontend.lowering import lower_partition
from tvm_ep.compiler.ir.assumptions import Guard
from tvm_ep.compiler.ir.graph import Graph, Tensor
from tvm_ep.compiler.ir.sizes import TYPICAL_SIZE, Size, Symbol
from tvm_ep.compiler.ir.term import rewrite, walk
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import CompileError, InvalidInputError
from tvm_ep.runtime.program.recipe import Array

MOST_EDGE_CASES = 12
_MOST_SYMBOLS = 6  # that are varied
_MOST_ATTEMPTS = 24  # at lowering, which takes up to a second

_OTHER_SHAPES = Guard(1, exact=True)  # the inputs are not as the graph declares them

_Example = dict[str, Array]
_Values = Mapping[Symbol, int]


def edge_cases(model: onnx.ModelProto, settings: Settings) -> list[_Example]:
    """Inputs that each need a variant which neither the general code nor an earlier one gives."""
    graphs, examples = [lower_partition(model, None, settings)], []
    missed = (
        example
        for example in _candidates(graphs[0])
        if all(_needs_a_variant(graph, example) for graph in graphs)
    )
    for example in itertools.islice(missed, _MOST_ATTEMPTS):
        try:
            graphs.append(lower_partition(model, example, settings))
        except (InvalidInputError, CompileError):
            continue
        examples.append(example)
    return examples[:MOST_EDGE_CASES]


def _candidates(graph: Graph) -> Iterator[_Example]:
    """Inputs with sizes of 1 or 0. Those with the fewest come first, as the most general."""
    symbols = list(dict.fromkeys(s for t in graph.inputs for s in _symbols(_declared(t))))
    assumed = _symbols(tuple(g.size for g in graph.sizes.guards.values() if not g.complaint))
    countable = _symbols(tuple(size for tensor in graph.inputs for size in _counts(tensor)))
    varied = [symbol for symbol in dict.fromkeys(countable) if symbol in assumed]
    if not varied:
        return
    varied = list(dict.fromkeys(varied + countable))[:_MOST_SYMBOLS]
    # Sizes that are equal by chance would make a variant that needs them to be.
    usual = {symbol: TYPICAL_SIZE * (1 + number % 4) for number, symbol in enumerate(symbols)}
    if not all(_holds(graph, usual)):
        usual = dict.fromkeys(symbols, TYPICAL_SIZE)

    choices = itertools.product((None, 1, 0), repeat=len(varied))
    for choice in sorted(choices, key=lambda choice: -choice.count(None)):
        values = usual | {s: n for s, n in zip(varied, choice, strict=True) if n is not None}
        sizes = [_value(size, values) for tensor in graph.inputs for size in tensor.shape]
        has_result = all(_value(size, values) != 0 for size in graph.outputs[-1].shape)
        if has_result and all(isinstance(size, int) and size >= 0 for size in sizes):
            yield {tensor.name: _array(tensor, values) for tensor in graph.inputs}


def _needs_a_variant(graph: Graph, example: _Example) -> bool:
    guard = first_broken_guard(graph, example)
    return guard is not None and not guard.complaint


def first_broken_guard(graph: Graph, example: Mapping[str, Array]) -> Guard | None:
    """The guard at which `plan` would stop for these inputs, if any."""
    values: dict[Symbol, int] = {}
    pairs: list[tuple[Size, int]] = []
    for tensor in graph.inputs:
        given = example[tensor.name]
        actual = (*given.shape, *(() if tensor.content is None else given.ravel().tolist()))
        if len(actual) != len(_declared(tensor)):
            return _OTHER_SHAPES
        pairs += zip(_declared(tensor), actual, strict=True)
    for size, number in pairs:
        if isinstance(size, Symbol):
            values.setdefault(size, number)
    if any(_value(size, values) != number for size, number in pairs):
        return _OTHER_SHAPES
    guards = zip(graph.sizes.guards.values(), _holds(graph, values), strict=True)
    return next((guard for guard, holds in guards if not holds), None)


def _holds(graph: Graph, values: _Values) -> Iterator[bool]:
    for guard in graph.sizes.guards.values():
        value = _value(guard.size, values)
        yield not isinstance(value, int) or (value == 0 if guard.exact else value >= 0)


def _declared(tensor: Tensor) -> tuple[Size, ...]:
    return (*tensor.shape, *(() if tensor.content is None else tensor.content.flat))


def _counts(tensor: Tensor) -> tuple[Size, ...]:
    """The sizes worth varying. An image's are not: one pixel is not worth a compile."""
    is_image = tensor.rank >= 4 and not isinstance(tensor.shape[-1], int)
    return tensor.shape[:2] if is_image else _declared(tensor)


def _symbols(sizes: tuple[Size, ...]) -> list[Symbol]:
    return [term for term in walk(sizes) if isinstance(term, Symbol)]


def _value(size: Size, values: _Values) -> Size:
    return rewrite(size, lambda term, _: values.get(term))


def _array(tensor: Tensor, values: _Values) -> Array:
    if tensor.content is None:
        shape = [_value(size, values) for size in tensor.shape]
        return np.broadcast_to(np.zeros((), tensor.dtype), shape)  # type: ignore[arg-type]
    content = [_value(size, values) for size in tensor.content.flat]
    return np.array(content).astype(tensor.dtype).reshape(tensor.static_shape)
