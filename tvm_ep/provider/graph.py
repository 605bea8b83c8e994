"""Reading ORT's nodes into the plain ONNX model that the compiler takes."""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from tvm_ep.provider import ml_attributes, values
from tvm_ep.provider import ort_api as api
from tvm_ep.provider.names import as_text
from tvm_ep.provider.ort_api import Handle
from tvm_ep.runtime.program.recipe import ANY_LENGTH, Array

MOST_NODES = 30_000  # a language model of 80 layers, spelt out, has half as many
DEEPEST_NESTING = 32  # protobuf reads no deeper file, but inlined functions can nest further

_IR_VERSION = 10
_MAX_SHAPING_INTEGERS = 64
_MOST_ZERO_POINTS = 1 << 16
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_TAKE_FLOAT_SCALES = ("Resize", "Upsample")

_Scope = ChainMap[str, str]  # from ORT's name for a value to ours


@dataclass(frozen=True)
class OrtGraph:
    """Some of ORT's nodes, as a model.

    Whatever the nodes read from outside is a graph input or an initializer. The initializers of
    subgraphs are hoisted. Only those that shape the code have data; the others are weights.
    A node without a name gets that of its first output.
    """

    model: onnx.ModelProto
    nodes: Sequence[Handle]
    weights: dict[str, Handle | Array]  # ORT's value infos, or what was made of attributes
    overridden: frozenset[str]  # weights and inputs that were given to add_initializer
    obstacles: dict[int, str]  # why the node at an index cannot be ours, whatever it computes
    learnt: Sequence[ml_attributes.Learnt]  # while these live, no forest is packed again


def read_offer(graph: Handle, is_overridden: Callable[[str], bool]) -> OrtGraph:
    """A whole graph, with all that ORT knows of its tensors."""
    nodes, outputs = api.handles("Graph_GetNodes", graph), api.handles("Graph_GetOutputs", graph)
    return _Reader(is_overridden, with_value_info=True).read(graph, nodes, outputs)


def why_too_large(nodes: Sequence[Handle]) -> str:
    """The limit that these nodes and their subgraphs pass, or an empty text. It is quick."""
    count = 0
    for _ in range(DEEPEST_NESTING + 1):
        if (count := count + len(nodes)) > MOST_NODES:
            return f"its graph has more than {MOST_NODES} nodes"
        if not (nodes := _nodes_inside(nodes)):
            return ""
    return f"its graph has subgraphs nested more than {DEEPEST_NESTING} deep"


def read_outline(nodes: Sequence[Handle]) -> onnx.ModelProto:
    """Only the nodes' names and types, which is all that a report needs of a graph left to ORT."""
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    for handle in nodes:
        name = values.text("Node_GetName", handle)
        model.graph.node.add(name=name, op_type=values.text("Node_GetOperatorType", handle))
    return model


def read_parent(graph: Handle, parent: Handle, is_overridden: Callable[[str], bool]) -> OrtGraph:
    """The node that holds a subgraph, alone: ORT does not show the graph around it."""
    outputs = api.handles("Node_GetOutputs", parent)
    return _Reader(is_overridden, with_value_info=True).read(graph, [parent], outputs)


def read_partition(graph: Handle, fused: Handle, is_overridden: Callable[[str], bool]) -> OrtGraph:
    nodes, outputs = api.handles("Graph_GetNodes", graph), api.handles("Node_GetOutputs", fused)
    return _Reader(is_overridden, with_value_info=False).read(graph, nodes, outputs)


class _Reader:
    def __init__(self, is_overridden: Callable[[str], bool], with_value_info: bool) -> None:
        self._is_overridden = is_overridden
        self._with_value_info = with_value_info
        self._outside: dict[str, Handle] = {}  # what no node computes, in the order of first use
        self._hoisted: set[str] = set()
        self._learnt: list[ml_attributes.Learnt] = []
        self._from_attributes: dict[str, Array] = {}
        self._forests: set[str] = set()
        self._scales: set[str] = set()
        self._domains = {""}
        self._obstacle: str | None = None  # of the top-level node being read
        self._subgraph_numbers = itertools.count(1)

    def read(self, source: Handle, nodes: Sequence[Handle], outputs: Sequence[Handle]) -> OrtGraph:
        model = onnx.ModelProto(ir_version=_IR_VERSION)
        graph, scope = model.graph, _Scope()
        obstacles: dict[int, str] = {}
        graph.name = "graph"
        results = {values.name_of(info): info for info in outputs if info}
        for index, handle in enumerate(nodes):
            self._obstacle = None
            node = self._read_node(handle, graph, scope)
            if self._obstacle:
                obstacles[index] = self._obstacle
            for name in node.output:  # in our own order, as ORT's order of outputs is arbitrary
                if name in results:
                    values.describe(results[name], graph.output.add())

        weights, overridden = self._declare_outside(graph)
        for name, array in self._from_attributes.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            shape = ANY_LENGTH if name in self._forests else array.shape
            graph.initializer.add(name=name, data_type=kind, dims=shape)
        for domain, version in sorted(_opsets(source).items()):
            if domain in self._domains:
                model.opset_import.add(domain=domain, version=version)
        return OrtGraph(
            model, nodes, weights | self._from_attributes, overridden, obstacles, self._learnt
        )

    def _read_node(self, handle: Handle, graph: GraphProto, scope: _Scope) -> NodeProto:
        node = graph.node.add(
            name=values.text("Node_GetName", handle),
            op_type=values.text("Node_GetOperatorType", handle),
            domain=values.text("Node_GetDomain", handle),
        )
        self._domains.add(node.domain)
        if owner := values.text("Node_GetEpName", handle):
            is_nested = len(scope.maps) > 1
            self._obstacle = (
                f"{owner} took nodes inside it" if is_nested else f"{owner} is listed before TVM"
            )

        node.input.extend(self._use(info, scope) for info in api.handles("Node_GetInputs", handle))
        if node.op_type in _TAKE_FLOAT_SCALES:
            self._scales.update(node.input[1:])
        self._read_attributes(handle, node)
        for name, subgraph in _subgraph_handles(handle):
            attribute = node.attribute.add(name=name, type=AttributeProto.GRAPH)
            self._read_subgraph(subgraph, attribute.g, scope.new_child())
            attribute.g.name = name

        for info in api.handles("Node_GetOutputs", handle):
            node.output.append(name := values.name_of(info))
            scope[name] = name
            if name and self._with_value_info:
                values.describe(info, graph.value_info.add())
        node.name = node.name or next(filter(None, node.output), "")
        if node.domain == ml_attributes.DOMAIN:
            self._add_learnt(ml_attributes.read(handle, node), node)
        return node

    def _add_learnt(self, learnt: ml_attributes.Learnt, node: NodeProto) -> None:
        self._learnt.append(learnt)
        self._obstacle = self._obstacle or learnt.obstacle
        node.attribute.extend(itertools.starmap(onnx.helper.make_attribute, learnt.facts.items()))
        for role, array in learnt.weights.items():
            name = f"{role} {len(self._learnt)} (of {node.op_type})"
            node.input.append("" if array is None else name)
            if array is not None:
                self._from_attributes[name] = array
            if role == ml_attributes.FOREST:
                self._forests.add(name)

    def _read_attributes(self, handle: Handle, node: NodeProto) -> None:
        for name, attribute_handle in values.attribute_handles(handle).items():
            if (node.op_type, name) == ("EPContext", "ep_cache_context"):
                continue  # may be gigabytes; `context` reads it
            if ml_attributes.is_learnt(node, name):
                continue
            try:
                if attribute := values.read_attribute(name, attribute_handle):
                    node.attribute.append(attribute)
            except api.OrtError:
                self._obstacle = f"ORT does not give providers an attribute like its {name}"

    def _read_subgraph(self, handle: Handle, graph: GraphProto, scope: _Scope) -> None:
        number = next(self._subgraph_numbers)
        for info in api.handles("Graph_GetInputs", handle):
            values.describe(info, declared := graph.input.add())
            scope[declared.name] = declared.name
        initializers = api.handles("Graph_GetInitializers", handle)
        for name, info in sorted((values.name_of(info), info) for info in initializers):
            if name in scope.maps[0]:
                continue  # only a default for an input
            if self._is_overridden(name):
                self._obstacle = f"add_initializer overrides {name}, which is inside it"
            scope[name] = hoisted = f"{name} (of subgraph {number})"
            self._outside[hoisted] = info
            self._hoisted.add(hoisted)

        for node in api.handles("Graph_GetNodes", handle):
            self._read_node(node, graph, scope)
        for info in api.handles("Graph_GetOutputs", handle):
            values.describe(info, output := graph.output.add())
            output.name = self._use(info, scope)

    def _use(self, info: Handle | None, scope: _Scope) -> str:
        name = values.name_of(info)
        if info and name and name not in scope:
            self._outside.setdefault(name, info)
        return scope.get(name, name)

    def _declare_outside(self, graph: GraphProto) -> tuple[dict[str, Handle], frozenset[str]]:
        weights, overridden = {}, set()
        for name, info in self._outside.items():
            if name not in self._hoisted and not values.is_constant(info):
                values.describe(info, graph.input.add())
                continue

            value = api.get("ValueInfo_GetInitializerValue", info)
            tensor = values.header(value)
            tensor.name = name
            if self._is_overridden(name):
                overridden.add(name)
            if not self._shapes_code(tensor, value):
                weights[name] = info
            elif name in overridden:  # its value shows only in a run
                graph.input.append(
                    onnx.helper.make_tensor_value_info(name, tensor.data_type, list(tensor.dims))
                )
                continue
            else:
                tensor.raw_data = values.raw_data(value).tobytes()
            graph.initializer.append(tensor)
        return weights, frozenset(overridden)

    def _shapes_code(self, tensor: TensorProto, value: Handle) -> bool:
        size = math.prod(tensor.dims)
        if tensor.data_type in _BYTES and len(tensor.dims) == 1 and 0 < size <= _MOST_ZERO_POINTS:
            data = values.raw_data(value)  # zero points that are all alike save a kernel work
            return bool((data == data[0]).all())
        if tensor.data_type in (TensorProto.INT32, TensorProto.INT64):
            return size <= _MAX_SHAPING_INTEGERS
        return tensor.data_type != TensorProto.STRING and (size <= 1 or tensor.name in self._scales)


def _nodes_inside(nodes: Sequence[Handle]) -> list[Handle]:
    graphs = (graph for node in nodes for _, graph in _subgraph_handles(node))
    return [inner for graph in graphs for inner in api.handles("Graph_GetNodes", graph)]


def _subgraph_handles(node: Handle) -> list[tuple[str, Handle]]:
    count = api.get("Node_GetNumSubgraphs", node, kind=c_size_t)
    if count == 0:
        return []
    graphs, names = (c_void_p * count)(), (c_char_p * count)()
    api.call("Node_GetSubgraphs", node, graphs, count, names)
    return sorted((as_text(name), graph) for name, graph in zip(names, graphs, strict=True))


def _opsets(graph: Handle) -> dict[str, int]:
    count = api.get("Graph_GetNumOperatorSets", graph, kind=c_size_t)
    domains, versions = (c_char_p * count)(), (c_int64 * count)()
    api.call("Graph_GetOperatorSets", graph, domains, versions, count)
    return {as_text(domain): version for domain, version in zip(domains, versions, strict=True)}
