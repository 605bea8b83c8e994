"""Says which nodes of a graph can be compiled, by lowering them. It does not import TVM."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx

from tvm_ep.compiler.frontend import signature
from tvm_ep.compiler.frontend.inference import infer_results
from tvm_ep.compiler.frontend.list_loops import with_plain_loops
from tvm_ep.compiler.frontend.lowering import Lowering, Scope, true_inputs
from tvm_ep.compiler.frontend.ops.registry import operator_for
from tvm_ep.compiler.ir.assumptions import Assumptions, MismatchError, UnsupportedError
from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.graph import Graph, Tensor

_log = logging.getLogger(__name__)

_LIKELY_RANKS = (2, 3, 4, 1, 0, 5)
_MOST_SECOND_GUESSES = 4  # each may lower the graph once for every rank


@dataclass(frozen=True)
class Verdict:
    reason: str | None = None  # why the node is left to ORT, if it is
    # The tensors whose values shape it. They must be ready before its partition starts.
    after: frozenset[str] = frozenset()
    trivial: bool = False  # it only moves data or computes sizes
    computations: tuple[Computation, ...] = ()  # outside any branch, for a backend to judge


class Analysis:
    def __init__(
        self, model: onnx.ModelProto, exclude: Collection[str], ranks: Mapping[str, int]
    ) -> None:
        """`ranks` are guesses for tensors whose rank is not known."""
        body = model.graph
        self.ranks = ranks
        self.mismatches = 0
        self.suspects: list[str] = []  # the guesses that came last before each mismatch
        self._latest_guess: dict[str, str] = {}  # on the way to each tensor
        self._opsets = model.opset_import
        infos = (*body.value_info, *body.output, *body.input)
        self._declared = {info.name: info.type for info in infos}
        self._writer = signature.Writer()
        self._reader = signature.Reader(named=self._writer.sizes)
        self._graph = Graph(Assumptions(has_example=False))
        self._lowering = Lowering(model, exclude)
        self._scope: Scope = {}
        with self._graph.building():
            for info in true_inputs(body):
                self._take(info.name, _with_rank(info.type, ranks.get(info.name)))
            self._lowering.add_constants(body, self._scope)
            self.verdicts = tuple(map(self._judge, with_plain_loops(body), body.node))
        self._graph.steps.clear()

    def describe(self, name: str) -> onnx.ValueInfoProto:
        """A tensor at the edge of a partition, with all that is known of its sizes."""
        tensor = self._scope.get(name)
        if isinstance(tensor, Tensor) and not tensor.texts:
            return self._writer.write(name, tensor)
        return onnx.ValueInfoProto(name=name, type=self._declared.get(name))

    def _take(self, name: str, kind: onnx.TypeProto) -> None:
        """Adds a value that ORT provides."""
        self._declared[name] = kind
        info = onnx.ValueInfoProto(name=name, type=kind)
        try:
            self._scope[name] = self._reader.read(info, self._graph.sizes)
        except UnsupportedError as reason:
            self._scope[name] = reason

    def _judge(self, node: onnx.NodeProto, original: onnx.NodeProto) -> Verdict:
        """`original` is the node as ORT would run it, before any respelling."""
        consulted, origins = self._graph.sizes.consulted, self._lowering.origins
        consulted.clear()
        first_step, mismatches = len(self._graph.steps), self.mismatches
        guess = next(filter(None, map(self._latest_guess.get, node.input)), "")
        self._latest_guess |= dict.fromkeys(filter(None, node.output), guess)
        try:
            self._lowering.lower(node, self._scope)
            self._check_types(node)
        except (UnsupportedError, MismatchError) as refusal:
            self.mismatches += isinstance(refusal, MismatchError)
            reason = str(refusal)
        except Exception as error:  # an invalid node is ORT's to report
            _log.debug("could not lower %s", node, exc_info=True)
            self.mismatches += 1
            reason = f"it could not be lowered: {error!r}"
        else:
            after = frozenset(origins[symbol] for symbol in consulted if symbol in origins)
            results = [self._scope[name] for name in node.output if name]
            is_sizes = all(isinstance(t, Tensor) and t.content is not None for t in results)
            is_trivial = is_sizes or operator_for(node).is_trivial
            steps = [step.computation for step in self._graph.steps[first_step:] if not step.branch]
            return Verdict(None, after, is_trivial, tuple(steps))
        for name in node.output:
            self._scope.pop(name, None)
        if guess and self.mismatches > mismatches:
            self.suspects.append(guess)
        kinds, guessed = infer_results(original, self.describe, self._opsets)
        for name, kind in kinds.items():
            self._take(name, _with_rank(kind, self.ranks.get(name)))
        self._latest_guess |= {name: name for name in guessed}
        return Verdict(reason)

    def _check_types(self, node: onnx.NodeProto) -> None:
        """Declines a node whose results have other types than ORT will allocate them with."""
        for name in filter(None, node.output):
            tensor, kind = self._scope[name], self._declared.get(name)
            declared = kind.tensor_type.elem_type if kind else 0
            if (
                declared
                and isinstance(tensor, Tensor)
                and not tensor.texts
                and signature.dtype_of(declared) != tensor.dtype
            ):
                raise UnsupportedError(
                    f"'{name}' would be {tensor.dtype}, and is declared otherwise"
                )


def _lacks_rank(kind: onnx.TypeProto) -> bool:
    return kind.HasField("tensor_type") and not signature.has_rank(kind)


def _with_rank(kind: onnx.TypeProto, rank: int | None) -> onnx.TypeProto:
    if rank is None:
        return kind
    return onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, [None] * rank)


def analyse(model: onnx.ModelProto, exclude: Collection[str] = ()) -> Analysis:
    """Judges each node, except the operator types and node names in `exclude`.

    Inputs that declare no rank, as a loop body's often do, get the one that fits the most nodes.
    So does a declined node's result, if the nodes after it do not fit the first guess.
    """

    def best_for(names: Sequence[str], others: Mapping[str, int]) -> Analysis:
        attempts = []
        for rank in _LIKELY_RANKS:
            attempts.append(Analysis(model, exclude, {**others, **dict.fromkeys(names, rank)}))
            if not (names and attempts[-1].mismatches):
                break
        return min(attempts, key=lambda analysis: analysis.mismatches)

    best = best_for([info.name for info in true_inputs(model.graph) if _lacks_rank(info.type)], {})
    doubted: set[str] = set()
    for _ in range(_MOST_SECOND_GUESSES):
        if name := next((each for each in best.suspects if each not in doubted), None):
            doubted.add(name)
            best = min(best, best_for([name], best.ranks), key=lambda each: each.mismatches)
    return best
