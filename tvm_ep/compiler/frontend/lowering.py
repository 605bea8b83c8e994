"""Walks an ONNX graph, and has each node's operator build its steps."""

import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from tvm_ep.compiler.frontend import signature
from tvm_ep.compiler.frontend.list_loops import with_plain_loops
from tvm_ep.compiler.frontend.nesting import captured
from tvm_ep.compiler.frontend.ops import control
from tvm_ep.compiler.frontend.ops.keywords import checked_keywords
from tvm_ep.compiler.frontend.ops.registry import operator_for
from tvm_ep.compiler.frontend.packed_weights import from_packed
from tvm_ep.compiler.frontend.ragged import dissolve_ragged
from tvm_ep.compiler.ir.assumptions import Assumptions, MismatchError, UnsupportedError
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import Derivation, Graph, Tensor, current, weight
from tvm_ep.compiler.ir.sizes import Axis, Size, Sym, Symbol
from tvm_ep.compiler.ir.tensors import constant, copy, from_sizes
from tvm_ep.compiler.ir.term import replace_terms, walk
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import CompileError, InvalidInputError
from tvm_ep.runtime.program.narrow import EXACT_IN_FLOAT16
from tvm_ep.runtime.program.recipe import Array, Recipe

Scope = MutableMapping[str, "Tensor | UnsupportedError"]
"""Each name's tensor, or why the compiler has none for it."""


_DEEPEST_SIZE = 250  # real models reach 10; far deeper ones would overflow Python's stack
_FIRST_NODES = 32  # about two layers of a chat model
_LONGEST_RECIPE = 64  # operations, with repeats: a chain of Add(w, w) doubles them at each node


def label(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def symbols_in(tensor: Tensor) -> set[Symbol]:
    values = () if tensor.content is None else tuple(tensor.content.flat)
    return {term for term in walk(values) if isinstance(term, Symbol)}


class Lowering:
    def __init__(self, model: onnx.ModelProto, exclude: Collection[str] = ()) -> None:
        self.exclude = exclude
        standard = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset = next(standard, onnx.defs.onnx_opset_version())
        # The symbols that stand for values computed in the graph, and the tensors that hold them.
        self.origins: dict[Sym, str] = {}
        # In a loop's body, the element that each new one of those symbols stands for.
        self._elements: dict[Sym, Expr] | None = None

    @property
    def graph(self) -> Graph:
        """A loop's body has a graph of its own."""
        return current()

    def add_constants(self, body: onnx.GraphProto, scope: Scope) -> None:
        for initializer in body.initializer:
            self.graph.nodes = (initializer.name,)
            try:
                scope[initializer.name] = _constant(initializer)
            except UnsupportedError as reason:
                scope[initializer.name] = reason

    def lower(self, node: onnx.NodeProto, scope: Scope) -> None:
        """Adds a node's steps to the graph, and its outputs to the scope."""
        words = node.op_type, f"{node.domain}.{node.op_type}", node.name
        if any(word and word in self.exclude for word in words):
            raise UnsupportedError("excluded by exclude_ops")
        operator = operator_for(node)
        inputs = [find(scope, name) if name else None for name in node.input]
        attributes = {each.name: self._attribute(each, node, scope) for each in node.attribute}
        attributes = checked_keywords(node.op_type, attributes)
        self._enter(node)
        results = operator.lower(inputs, attributes, self.opset, tuple(map(bool, node.output)))
        for name, result in zip(node.output, results, strict=False):
            if name:
                scope[name] = self._settle(result, name)

    def _enter(self, node: onnx.NodeProto) -> None:
        self.graph.nodes = (label(node),)
        self.graph.sizes.node = f"{node.op_type} node '{label(node)}'"

    def _settle(self, tensor: Tensor, name: str) -> Tensor:
        values = () if tensor.content is None else tensor.content.flat
        if any(isinstance(n, Sym) and n.depth > _DEEPEST_SIZE for n in (*tensor.shape, *values)):
            raise UnsupportedError(
                f"its sizes follow from others in over {_DEEPEST_SIZE} operations"
            )
        if tensor.recipe and not tensor.is_weight and _is_long(tensor.recipe):
            tensor.recipe = None  # so it is computed in each run
        if tensor.content is None and signature.may_hold_sizes(tensor):
            shape = tensor.static_shape
            symbols = [Symbol(f"value{i}", signed=True) for i in range(math.prod(shape))]
            self.origins |= dict.fromkeys(symbols, name)
            tensor.content = np.array(symbols, object).reshape(shape)
            if self._elements is not None:
                self._elements |= zip(
                    symbols, map(tensor.__getitem__, np.ndindex(shape)), strict=True
                )
                self.graph.sizes.varying.update(symbols)
        elif tensor.content is not None and not tensor.recipe and not symbols_in(tensor):
            return from_sizes(tensor.content, tensor.dtype)
        return tensor

    def _attribute(self, attribute: onnx.AttributeProto, node: onnx.NodeProto, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return control.Body(
                value, partial(self._lower_body, value, node, scope), self.is_planned
            )
        if isinstance(value, onnx.TensorProto):
            signature.dtype_of(value.data_type)
            return onnx.numpy_helper.to_array(value)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value

    def is_planned(self, size: Size) -> bool:
        """Whether a size is known before any kernel has run."""
        return not any(term in self.origins for term in walk(size))

    def _lower_body(
        self,
        body: onnx.GraphProto,
        parent: onnx.NodeProto,
        outer: Scope,
        arguments: Sequence[Tensor] = (),
        adopt: control.Adopt | None = None,
    ) -> list[Tensor]:
        try:
            if adopt:
                return self._lower_iteration(body, outer, arguments, adopt)
            known = set(self.origins)
            results = self._lower_nodes(body, ChainMap({}, outer), "a branch")
            is_planned = self.graph.sizes.consulted.isdisjoint(self.origins.keys() - known)
            if not is_planned and self._elements is None:  # the loop around it would see to that
                raise UnsupportedError("a shape in a branch depends on values computed there")
            return results
        finally:
            self._enter(parent)

    def _lower_iteration(
        self, body: onnx.GraphProto, outer: Scope, arguments: Sequence[Tensor], adopt: control.Adopt
    ) -> list[Tensor]:
        graph, around = self.graph, self._elements
        elements: dict[Sym, Expr] = {}
        first_step, self._elements = len(graph.steps), elements
        try:
            given = {name: adopt(find(outer, name)) for name in captured(body)}
            given |= zip((info.name for info in body.input), arguments, strict=True)
            for x in arguments:  # an iteration's number is an axis, so that its range is known
                if (
                    x.content is not None
                    and x.size == 1
                    and isinstance(axis := x.content.item(), Axis)
                ):
                    self.origins[axis], elements[axis] = body.name, x[[0] * x.rank]
                    graph.sizes.varying.add(axis)
            scope: Scope = {name: self._settle(x, name) for name, x in given.items()}
            results = self._lower_nodes(body, scope, "its body")
            dissolve_ragged(first_step, elements, results)
        finally:
            self._elements = around
            graph.sizes.consulted.difference_update(elements)
        for result in results:
            if not symbols_in(result).isdisjoint(elements):
                result.content = None
        return results

    def _lower_nodes(self, body: onnx.GraphProto, scope: Scope, where: str) -> list[Tensor]:
        self.add_constants(body, scope)
        for node in body.node:
            try:
                self.lower(node, scope)
            except UnsupportedError as reason:
                raise UnsupportedError(f"{node.op_type} in {where}: {reason}") from None
        return [find(scope, output.name) for output in body.output]


def _is_long(recipe: Recipe) -> bool:
    operations = [recipe]
    for operation in operations:
        operations += operation.operands
        if len(operations) > _LONGEST_RECIPE:
            return True
    return False


def find(scope: Scope, name: str) -> Tensor:
    found = scope.get(name) or UnsupportedError(f"the type of '{name}' is not known")
    if isinstance(found, UnsupportedError):
        raise UnsupportedError(*found.args)
    return found


def _constant(initializer: onnx.TensorProto) -> Tensor:
    dtype, shape = signature.dtype_of_weight(initializer.data_type), tuple(initializer.dims)
    fields = {field.name for field, _ in initializer.ListFields()} - {"external_data"}
    if 0 in shape:
        return constant(np.zeros(shape, dtype))
    if any(name.endswith("_data") for name in fields):
        return constant(onnx.numpy_helper.to_array(initializer))
    if dtype in signature.SUB_BYTE:
        return weight(from_packed(initializer.name, shape, dtype))
    source = weight(Recipe("source", shape, dtype, argument=(initializer.name,)))
    if initializer.doc_string == EXACT_IN_FLOAT16:
        source.derivation = Derivation(EXACT_IN_FLOAT16, ())
    return source


def true_inputs(body: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    constants = {initializer.name for initializer in body.initializer}
    return (info for info in body.input if info.name not in constants)


def lower_partition(
    model: onnx.ModelProto, example: Mapping[str, Array] | None, settings: Settings
) -> Graph:
    """A partition's graph of steps, fitted to the example inputs if there are any.

    Once lowering has shown that sizes are equal, it starts again with one symbol for them. In a
    deep model the first layers mostly show it all, so those are tried alone.
    """
    reader, nodes = signature.Reader(example), with_plain_loops(model.graph)

    def attempt(known: Mapping[Symbol, Size], count: int = len(nodes)) -> Graph:
        graph = Graph(Assumptions(example is not None, known), settings)
        with graph.building():
            scope = _lower_nodes(model, nodes[:count], graph, reader)
            if count == len(nodes):
                _add_outputs(model, scope, graph)
        return graph

    def unless_contradictory(known: Mapping[Symbol, Size]) -> Graph | None:
        """Assumptions may contradict each other. Then a run will ask for a variant."""
        try:
            return attempt(known) if known else None
        except (InvalidInputError, CompileError):
            return None

    early = attempt({}, _FIRST_NODES).sizes.solved if len(nodes) > 4 * _FIRST_NODES else {}
    first = unless_contradictory(early) or attempt({})
    if not (solved := first.sizes.solved):
        return first
    known = {symbol: replace_terms(size, solved) for symbol, size in first.sizes.known.items()}
    return unless_contradictory(known | solved) or first


def _lower_nodes(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], graph: Graph, reader: signature.Reader
) -> Scope:
    lowering = Lowering(model)
    graph.inputs = [reader.read(info, graph.sizes) for info in true_inputs(model.graph)]
    scope: Scope = {tensor.name: tensor for tensor in graph.inputs}
    lowering.add_constants(model.graph, scope)
    for node in nodes:
        where = f"{node.op_type} node '{label(node)}'"
        try:
            lowering.lower(node, scope)
            if not graph.sizes.consulted.isdisjoint(lowering.origins):
                raise UnsupportedError("its shape depends on values computed beside it")
        except MismatchError as error:
            raise InvalidInputError(f"{where}: {error}") from None
        except Exception as error:
            raise CompileError(
                f"{where}: {error}; the option exclude_ops leaves it to ORT"
            ) from error
    return scope


def _add_outputs(model: onnx.ModelProto, scope: Scope, graph: Graph) -> None:
    written = {tensor for step in graph.steps if not step.branch for tensor in step.writes}
    for info in model.graph.output:
        tensor = find(scope, info.name)
        if tensor not in written:  # no output is a view of an input, a weight or another output
            graph.nodes = (info.name,)
            tensor = copy(tensor)
        written.discard(tensor)
        tensor.name = info.name
        graph.outputs.append(tensor)
