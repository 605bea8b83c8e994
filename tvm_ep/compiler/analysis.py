"""Says which nodes of a graph can be compiled, by lowering them. It does not import TVM."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import onnx

from tvm_ep.compiler import signature
from tvm_ep.compiler.ir.assumptions import Assumptions, MismatchError, UnsupportedError
from tvm_ep.compiler.ir.graph import Graph, Tensor
from tvm_ep.compiler.lowering import Lowering, Scope, true_inputs
from tvm_ep.compiler.ops.registry import operator_for

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    reason: str | None = None  # why the node is left to ORT, if it is
    # The tensors whose values shape it. They must be ready before its partition starts.
    after: frozenset[str] = frozenset()
    trivial: bool = False  # it only moves data or computes sizes


class Analysis:
    def __init__(self, model: onnx.ModelProto, exclude: Collection[str]) -> None:
        body = model.graph
        self._declared = {info.name: info for info in (*body.value_info, *body.output, *body.input)}
        self._reader, self._writer = signature.Reader(), signature.Writer()
        self._graph = Graph(Assumptions(has_example=False))
        self._lowering = Lowering(model, self._graph, exclude)
        self._scope: Scope = {}
        with self._graph.building():
            for info in true_inputs(body):
                self._take_as_declared(info.name)
            self._lowering.add_constants(body, self._scope)
            self.verdicts = tuple(map(self._judge, body.node))
        self._graph.steps.clear()

    def describe(self, name: str) -> onnx.ValueInfoProto:
        """A tensor at the edge of a partition, with all that is known of its sizes."""
        tensor = self._scope.get(name)
        if isinstance(tensor, Tensor):
            return self._writer.write(name, tensor)
        return self._declared.get(name, onnx.ValueInfoProto(name=name))

    def _take_as_declared(self, name: str) -> None:
        if name in self._declared:
            info = onnx.ValueInfoProto(name=name, type=self._declared[name].type)
            try:
                self._scope[name] = self._reader.read(info, self._graph.sizes)
            except UnsupportedError as reason:
                self._scope[name] = reason

    def _judge(self, node: onnx.NodeProto) -> Verdict:
        consulted, origins = self._graph.sizes.consulted, self._lowering.origins
        consulted.clear()
        try:
            self._lowering.lower(node, self._scope)
            self._check_types(node)
        except (UnsupportedError, MismatchError) as refusal:
            reason = str(refusal)
        except Exception as error:  # an invalid node is ORT's to report
            _log.debug("could not lower %s", node, exc_info=True)
            reason = f"it could not be lowered: {error!r}"
        else:
            after = frozenset(origins[symbol] for symbol in consulted if symbol in origins)
            results = [self._scope[name] for name in node.output if name]
            is_sizes = all(isinstance(t, Tensor) and t.content is not None for t in results)
            return Verdict(None, after, is_sizes or operator_for(node).is_trivial)
        for name in node.output:
            self._scope.pop(name, None)
            self._take_as_declared(name)
        return Verdict(reason)

    def _check_types(self, node: onnx.NodeProto) -> None:
        """ORT allocates each output by the type that it has inferred."""
        for name in filter(None, node.output):
            tensor, info = self._scope[name], self._declared.get(name)
            code = info.type.tensor_type.elem_type if info else 0
            if code and isinstance(tensor, Tensor) and signature.dtype_of(code) != tensor.dtype:
                raise UnsupportedError(
                    f"'{name}' would be {tensor.dtype}, and is declared otherwise"
                )


def analyse(model: onnx.ModelProto, exclude: Collection[str] = ()) -> Analysis:
    """`exclude` holds operator types and node names."""
    return Analysis(model, exclude)
