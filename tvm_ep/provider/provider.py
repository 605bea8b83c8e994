"""One session's provider: what it tells ORT when offered a graph, and when asked to compile."""

import ctypes
import logging
from collections.abc import Sequence
from pathlib import Path

import onnx

from tvm_ep.build.builder import Builder
from tvm_ep.build.claims import Claims, fix_input_shapes, may_need_its_surroundings
from tvm_ep.compiler.frontend.list_loops import respelt
from tvm_ep.compiler.frontend.nesting import operands
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.options import Options
from tvm_ep.provider import context_reader, graph, placement, shim, stored_code, values
from tvm_ep.provider import ort_api as api
from tvm_ep.provider.context_writer import ContextWriter
from tvm_ep.provider.exact_scales import mark_exact_scales
from tvm_ep.provider.exclusions import warn_about_exclusions
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.partition import (
    Code,
    Compiled,
    FusedNode,
    LoadedProgram,
    Partition,
    Shared,
)
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.report import Report
from tvm_ep.runtime.loading import library
from tvm_ep.runtime.storage.digest import has_tvm
from tvm_ep.runtime.tuning import tuning_log
from tvm_ep.runtime.weights.weights import settle

logger = logging.getLogger(__name__)

_LEFT_AT_EXPORT = "it was left to the CPU when the context model was made"
NOT_STORED = "ORT cannot write a subgraph's partitions to a context model"


class _FusionOptions(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32), ("drop_constant_initializers", ctypes.c_bool))


class Provider:
    def __init__(
        self,
        options: Options,
        config: SessionConfig,
        native: shim.NativeProvider,
        threads: int,
    ) -> None:
        self._options = options
        knobs = tuning_log.knobs_for(options.tuning_file_path, options.target, threads)
        self._settings = Settings(
            options.executor,
            options.target,
            options.weight_dtype,
            knobs,
            options.profile,
            options.matmul_precision,
            config.text("session.qdq_matmulnbits_accuracy_level") in ("", "4"),
        )
        self._config = config
        self._greedy = config.flag("session.disable_cpu_ep_fallback")
        self._writer = ContextWriter(config) if config.flag("ep.context_enable") else None
        self._why_no_code_runs = "" if self._writer else library.why_no_code_runs()
        self._may_compile = not config.flag("session.disable_model_compile")
        self._builder = Builder(options, self._writer is not None, self._may_compile)
        self._shared = Shared(native, self._builder)
        self._placement = placement.Placement()
        self.partitions: list[Partition] = []
        # ORT compiles what we claimed in a graph before it offers the next one.
        self._claims = Claims((), (), b"")
        self._is_main_graph = False
        self._learnt: Sequence[object] = ()  # so that the compile finds the offer's forests packed

    def report(self) -> Report:
        return placement.report(self._placement, self.partitions, self._builder)

    def adopt(
        self, offered: Sequence[tuple[str, str]], loaded: Sequence[tuple[str, Handle]]
    ) -> None:
        """Takes over a context model that the shim has loaded, for a report or a variant.

        `offered` has each node's name and type, and `loaded` the shim's node for each of ours.
        """
        self.partitions += self._context_reader().adopt(loaded)
        nodes = [onnx.NodeProto(name=name, op_type=kind, output=[name]) for name, kind in offered]
        ours = dict(loaded)
        claims = _claim_contexts([name in ours for name, _ in offered])
        self._placement.record_main(onnx.GraphProto(node=nodes), claims, partitions=0)

    def get_capability(self, handle: Handle, support: Handle) -> None:
        parent = api.get("Graph_GetParentNode", handle)
        if parent and self._may_claim_whole(handle, parent):
            return

        if self._leaves_to_ort(handle, is_main=not parent):
            return

        offer = graph.read_offer(handle, self._config.is_overridden)
        self._is_main_graph = not parent
        if parent:
            self._claims = self._claim_subgraph(offer, parent)
            self._placement.record(offer.model.graph, self._claims)
        else:
            self._claims = self._claim_main_graph(handle, offer)
            self._placement.record_main(offer.model.graph, self._claims, len(self.partitions))

        self._learnt = offer.learnt if self._claims.groups else ()
        for group in self._claims.groups:
            nodes = api.array([offer.nodes[index] for index in group])
            fusion = _FusionOptions(api.API_VERSION, self._can_drop_weights(offer, group))
            api.call(
                "EpGraphSupportInfo_AddNodesToFuse",
                support,
                nodes,
                len(group),
                ctypes.byref(fusion),
            )

    def compile(
        self, count: int, graphs_at: int, fused_at: int, results_at: int, contexts_at: int
    ) -> None:
        """Answers ORT's Compile. The addresses are of arrays with an item for each partition."""
        graphs, fused = api.array_at(graphs_at, count)[:], api.array_at(fused_at, count)[:]
        numbers = range(len(self.partitions), len(self.partitions) + count)
        parts = [
            graph.read_partition(handle, node, self._config.is_overridden)
            for handle, node in zip(graphs, fused, strict=True)
        ]
        model_path, self._learnt = api.model_path(graphs[0]), ()
        if context_reader.is_ours(parts[0].model.graph.node[0]):
            partitions = self._context_reader().load(graphs, fused, numbers)
        else:
            nodes = list(map(FusedNode.read, fused))
            made = zip(
                numbers, self._compile(parts, nodes, Path(model_path).parent), nodes, strict=True
            )
            partitions = [Partition(*each, self._shared) for each in made]

        if not self._writer:
            for partition in partitions:
                partition.prepare()
        else:
            compiled = [partition.compiled for partition in partitions]
            codes = stored_code.codes_to_store(compiled, self._writer.more_targets, self._builder)
            api.array_at(contexts_at, count)[:] = self._writer.nodes(partitions, codes, model_path)
            shim.set_compatibility(self._shared.native.handle, self._writer.compatibility.encode())
        self.partitions += partitions
        api.array_at(results_at, count)[:] = [partition.node for partition in partitions]
        if self._is_main_graph:
            self._check_tuning_log()

    def _context_reader(self) -> context_reader.ContextReader:
        return context_reader.ContextReader(
            self._shared, self._config, self._options, self._settings
        )

    def _leaves_to_ort(self, handle: Handle, is_main: bool) -> bool:
        """Whether a whole graph stays with ORT, for its size or because no code of ours may run.

        Whoever forbids fallback or asks for a context model has chosen to wait for a large graph.
        """
        nodes = api.handles("Graph_GetNodes", handle)
        reason = self._why_no_code_runs
        if not reason and not self._greedy and not self._writer:
            reason = graph.why_too_large(nodes)
        if not reason:
            return False
        outline = graph.read_outline(nodes)
        has_context = any(node.op_type == "EPContext" for node in outline.graph.node)
        if self._why_no_code_runs and (has_context or self._greedy):
            raise TvmEpError(f"this model cannot run without TVM's code, and {reason}")
        if is_main and not has_context:
            logger.warning("the model is left to ORT, as %s", reason)
            claims = Claims.none(outline, reason)
            self._placement.record_main(outline.graph, claims, len(self.partitions))
        return not has_context

    def _may_claim_whole(self, subgraph: Handle, parent: Handle) -> bool:
        """Whether to leave a subgraph be, so that we can claim its parent when that is offered."""
        if api.text("Node_GetOperatorType", parent) not in ("If", "Loop", "Scan"):
            return False
        if self._subgraph_obstacle and not self._writer:
            return False
        if self._greedy:
            return True  # a parent that stayed with ORT would be an error anyway
        if graph.why_too_large([parent]):
            return False
        alone = graph.read_parent(subgraph, parent, self._config.is_overridden)
        if respelt(alone.model.graph.node[0], alone.model.graph):
            return True  # it can be judged only with the nodes that make and read its list
        claims = self._builder.claims(alone.model, alone.obstacles, greedy=True)
        self._placement.record(alone.model.graph, claims)
        return bool(claims.groups) or may_need_its_surroundings(alone.model.graph, claims)

    def _claim_subgraph(self, offer: graph.OrtGraph, parent: Handle) -> Claims:
        if api.text("Node_GetOperatorType", parent) == "SequenceMap":
            return Claims.none(
                offer.model, "ORT cannot expand a SequenceMap that holds a partition"
            )
        if self._subgraph_obstacle:
            return Claims.none(offer.model, self._subgraph_obstacle)
        return self._decide(offer, numbers=())

    def _decide(self, offer: graph.OrtGraph, numbers: Sequence[int]) -> Claims:
        model, greedy = offer.model, self._greedy
        claims = self._builder.claims(model, offer.obstacles, numbers=numbers, greedy=greedy)
        return claims if greedy else claims.as_tuned(model.graph, self._settings.knobs)

    @property
    def _subgraph_obstacle(self) -> str:
        """Why no subgraph may be compiled. That is no error, as it may be a context model's."""
        if self._writer:
            return NOT_STORED
        if not self._may_compile:
            return "session.disable_model_compile is set"
        return "" if has_tvm() else "the package apache-tvm is not installed"

    def _claim_main_graph(self, handle: Handle, offer: graph.OrtGraph) -> Claims:
        is_context = [context_reader.is_ours(node) for node in offer.model.graph.node]
        if any(is_context):  # nothing else is claimed, so that loading needs no compiler
            if self._writer and not self._writer.takes_contexts:
                raise OptionError(
                    "this is a context model already, so unset ep.context_enable; "
                    "`tvm-ep compile` makes one again"
                )
            if self._writer:
                self._writer.begin(api.model_path(handle))
            return _claim_contexts(is_context)

        if self._writer and self.partitions:
            # ORT has inlined a function that we declined. It keeps only the last compile's nodes.
            return Claims.none(
                offer.model, "ORT inlined it after the context's partitions were made"
            )

        declared = [values.name_of(info) for info in api.handles("Graph_GetInputs", handle)]
        fix_input_shapes(offer.model.graph, declared, self._options)
        warn_about_exclusions(offer.model.graph, self._options.exclude_ops)
        numbers = [api.get("Node_GetId", node, kind=ctypes.c_size_t) for node in offer.nodes]
        claims = self._decide(offer, numbers)
        if self._writer:
            if unsteady := stored_code.nodes_of_unsteady_rank(offer.model.graph, claims):
                obstacles = unsteady | offer.obstacles
                claims = self._builder.claims(
                    offer.model, obstacles, numbers=numbers, greedy=self._greedy
                )
            self._writer.begin(api.model_path(handle))
            if not claims.groups:  # no compile follows, and a group may be waiting for this model
                self._writer.finish()
        return claims

    @property
    def _freezes(self) -> bool:
        return self._options.freeze_weights or self._writer is not None

    def _can_drop_weights(self, offer: graph.OrtGraph, group: Sequence[int]) -> bool:
        """Whether ORT may free a group's weights. If not, they are inputs, as overrides are."""
        nodes = [offer.model.graph.node[index] for index in group]
        if context_reader.is_ours(nodes[0]) or not self._freezes:
            return False
        return all(offer.overridden.isdisjoint(operands(node)) for node in nodes)

    def _compile(
        self, parts: Sequence[graph.OrtGraph], fused: Sequence[FusedNode], model_folder: Path
    ) -> list[Compiled]:
        borrowed = []
        for part, node in zip(parts, fused, strict=True):
            self._claims.describe_boundary(part.model.graph)
            stays_with_ort = part.overridden if self._freezes else node.inputs
            own = {
                name: values.borrow_weight(name, info, model_folder)
                for name, info in part.weights.items()
                if name not in stays_with_ort
            }
            mark_exact_scales(part.model.graph, own)
            borrowed.append(own)
        program = self._builder.program([part.model for part in parts], self._settings)
        code = LoadedProgram(program, self._settings)

        compiled = []
        for part, own, entry in zip(parts, borrowed, program.entries, strict=True):
            late = tuple(name for name in part.weights if name not in own)
            weights = settle(own, entry.weights, exactly=self._writer is not None)
            compiled.append(Compiled(part.model, weights, late, (Code(code, entry),)))
        return compiled

    def _check_tuning_log(self) -> None:
        if path := self._options.tuning_file_path:
            entries = (partition.compiled.entry for partition in self.partitions)
            workloads = {call.workload for entry in entries for call in entry.calls}
            workloads.update(tuning_log.LAYER + node.name for node in self.report().nodes)
            tuning_log.warn_if_unused(path, self._options.target, workloads)


def _claim_contexts(is_context: Sequence[bool]) -> Claims:
    reasons = tuple("" if ours else _LEFT_AT_EXPORT for ours in is_context)
    return Claims(reasons, tuple((i,) for i, ours in enumerate(is_context) if ours), b"")
