"""Reading the graphs and weights in EPContext nodes, so as to compile them again or to report.

The file is not trusted. The shim maps it, and it alone loads its code, under `trust_context`.
"""

import contextlib
import ctypes
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import FormatError, OptionError
from tvm_ep.options import CODE_OPTIONS, Options
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim, values
from tvm_ep.provider.context_format import SOURCES, StoredPartition, StoredWeight
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.partition import (
    Code,
    Compiled,
    FusedNode,
    LoadedProgram,
    Partition,
    Shared,
    Socket,
)
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.runtime.host import c_library
from tvm_ep.runtime.program.program import Program
from tvm_ep.runtime.program.recipe import Array, Recipe
from tvm_ep.runtime.storage import records
from tvm_ep.runtime.storage.archive import Archive
from tvm_ep.runtime.storage.digest import digest
from tvm_ep.runtime.weights import store, unpacking
from tvm_ep.runtime.weights.weights import Weight

logger = logging.getLogger(__name__)


def is_ours(node: onnx.NodeProto) -> bool:
    if (node.domain, node.op_type) != ("com.microsoft", "EPContext"):
        return False
    source = next((each.s for each in node.attribute if each.name == "source"), b"")
    return source.decode(errors="replace") in SOURCES


@dataclass(frozen=True)
class _Payload:
    description: str  # for errors
    archive: Archive
    address: int  # in memory, which tells it from every other payload that is in use


@dataclass(frozen=True)
class _Loaded:
    payload: _Payload
    stored: StoredPartition
    model: onnx.ModelProto
    weights: dict[str, Weight]
    settings: Settings  # the model's own, except those that this session sets

    def with_codes(self, codes: Sequence[Code]) -> Compiled:
        return Compiled(self.model, self.weights, self.stored.late_weights, tuple(codes))


class ContextReader:
    """Makes partitions of the EPContext nodes of one model."""

    def __init__(
        self, shared: Shared, config: SessionConfig, options: Options, asked: Settings
    ) -> None:
        self._shared = shared
        self._config = config
        self._options = options
        self._asked = asked
        self._programs: dict[str, LoadedProgram] = {}

    def load(
        self, graphs: Sequence[Handle], fused: Sequence[Handle], numbers: Sequence[int]
    ) -> list[Partition]:
        """A partition for each graph of one node, with its stored code or else with new code."""
        nodes = [api.handles("Graph_GetNodes", graph)[0] for graph in graphs]
        for graph, node in zip(graphs, nodes, strict=True):
            _check(shim.hold_payload(self._shared.native.handle, graph, node))
        payloads = self._payloads()
        loaded = [self._find(_notes(node), payloads) for node in nodes]
        connected = list(map(_connect, loaded, nodes, map(FusedNode.read, fused)))
        for each in loaded:
            self._refuse_overrides(each.model.graph, each.stored)

        native_nodes: dict[int, Handle] = {}
        codes: dict[int, Sequence[Code]] = {}
        stale: dict[tuple[str, str], list[int]] = {}  # merged models may differ in their options
        for index, each in enumerate(loaded):
            result = self._why_unwanted(each.stored) or self._load_in_shim(
                each.stored, graphs[index], fused[index], numbers[index]
            )
            if isinstance(result, str):
                why = f"not using the code in {each.payload.description}: {result}"
                stale.setdefault((why, repr(each.settings)), []).append(index)
            else:
                native_nodes[index], codes[index] = result, self._stored_codes(each, result)
        for (why, _), indexes in stale.items():
            again = self._compile_again([loaded[index] for index in indexes], why)
            codes |= {index: [code] for index, code in zip(indexes, again, strict=True)}
        return [
            Partition(
                numbers[index],
                each.with_codes(codes[index]),
                connected[index],
                self._shared,
                native_nodes.get(index, 0),
            )
            for index, each in enumerate(loaded)
        ]

    def adopt(self, named_nodes: Sequence[tuple[str, Handle]]) -> Iterator[Partition]:
        """A partition for each node that the shim has loaded without Python's help."""
        payloads = self._payloads()
        for number, (name, node) in enumerate(named_nodes):
            origin = shim.origin(node).contents
            loaded = self._find(origin.record.decode(), payloads)
            compiled = loaded.with_codes(self._stored_codes(loaded, node))
            ports = [port.name for port in compiled.entry.inputs]
            first_late = len(ports) + len(compiled.entry.outputs)
            places = *enumerate(ports), *enumerate(compiled.late_weights, first_late)
            inputs = {port: Socket(origin.ort_indexes[place]) for place, port in places}
            fused = FusedNode(name, inputs, {name: Socket(label=name)})
            yield Partition(number, compiled, fused, self._shared, node)

    def _payloads(self) -> list[_Payload]:
        """The archives that the shim holds for this session."""
        payloads, address = [], shim.payloads(self._shared.native.handle)
        while address:
            held = shim.Held.from_address(address)
            memory = (ctypes.c_uint8 * held.size).from_address(held.data)
            memory.owner = self._shared.native  # for as long as a view lives
            with _blaming(description := held.description.decode(errors="replace")):
                archive = Archive(memoryview(memory).cast("B"))
            payloads.append(_Payload(description, archive, held.data))
            address = held.next
        return payloads

    def _find(self, notes: str, payloads: Sequence[_Payload]) -> _Loaded:
        name = notes.partition(" ")[0]
        payload = next((each for each in payloads if name in each.archive), None)
        if payload is None:
            where = payloads[0].description if payloads else "the context model"
            raise FormatError(
                f"cannot use {where}: it lacks this model's partitions, so it is from another "
                "model or group, or was rebuilt since"
            )
        with _blaming(payload.description):
            stored = StoredPartition.read(payload.archive, name)
            model = onnx.ModelProto.FromString(stored.model)
            weights = {weight.name: _load_weight(weight, payload) for weight in stored.weights}
            _check_weights(model.graph, stored)
            return _Loaded(payload, stored, model, weights, self._settings(stored))

    def _refuse_overrides(self, graph: onnx.GraphProto, stored: StoredPartition) -> None:
        """Raises if a stored weight is overridden, which ORT would ignore without a word."""
        for tensor in graph.initializer:
            if tensor.name not in stored.late_weights and self._config.is_overridden(tensor.name):
                raise OptionError(
                    f"add_initializer cannot override {tensor.name!r}, which is packed into the "
                    "context model; make the context model with that override set"
                )

    def _settings(self, stored: StoredPartition) -> Settings:
        """The session's settings over the model's own, except a target, which may not suit here."""
        made_with = _options_of(stored)
        inherited = set(CODE_OPTIONS) - self._options.given
        changes = {name: getattr(made_with, name) for name in inherited}
        return dataclasses.replace(self._asked, **changes)

    def _why_unwanted(self, stored: StoredPartition) -> str:
        """Why this session's options rule out the stored code, or else an empty text."""
        options, made_with = self._options, _options_of(stored)
        targets = [code.target for code in stored.codes]
        if self._config.flag("ep.context_enable"):
            return "it is being made again"
        if not options.trust_context:
            return "trust_context is not set, so its graph is compiled again"
        if options.tuning_file_path:
            return "this session sets tuning_file_path"
        for name in options.given.intersection(CODE_OPTIONS):
            if getattr(made_with, name) != getattr(options, name):
                return f"it was made with {name}={getattr(made_with, name)!r}"
        if "target" in options.given and targets and options.target not in targets:
            return f"it was made with target={', '.join(map(repr, targets))}"
        return ""

    def _load_in_shim(
        self, stored: StoredPartition, graph: Handle, fused: Handle, number: int
    ) -> Handle | str:
        """The shim's node with the stored code in it, or why none of that code can run here."""
        target = shim.ANY_TARGET
        if "target" in self._options.given and stored.codes:
            target = [code.target for code in stored.codes].index(self._options.target)
        node, why_stale = ctypes.c_void_p(), c_library.Problem()
        arguments = self._shared.native.handle, graph, fused, number, target
        _check(shim.load_context(*arguments, ctypes.byref(node), ctypes.byref(why_stale)))
        return node.value or str(why_stale)

    def _compile_again(self, alike: Sequence[_Loaded], why: str) -> list[Code]:
        builder, settings = self._shared.builder, alike[0].settings
        builder.require_permission(why)
        is_distrusted = "trust_context" in self._options.given and not self._options.trust_context
        is_asked = is_distrusted or self._config.flag("ep.context_enable")
        logger.log(logging.INFO if is_asked else logging.WARNING, "%s", why)
        made = LoadedProgram(builder.program([each.model for each in alike], settings), settings)
        return [Code(made, entry) for entry in made.program.entries]

    def _stored_codes(self, loaded: _Loaded, node: Handle) -> list[Code]:
        """What the shim has loaded into a node, as reports and the VM need to know it."""
        codes, payload = [], loaded.payload
        with _blaming(payload.description):
            for variant in loaded.stored.codes[shim.origin(node).contents.target].variants:
                if variant.program not in self._programs:
                    program = records.load(Program, payload.archive, variant.program)
                    self._programs[variant.program] = LoadedProgram(program, loaded.settings)
                made = self._programs[variant.program]
                entry = made.program.entries[variant.entry]
                pairs = zip(variant.packed, entry.weights, strict=False)  # none if any is late
                codes.append(Code(made, entry, [_array(*pair, payload) for pair in pairs]))
        return codes


def _check(status: Handle | None) -> None:
    if status:
        raise FormatError(api.take_message(status).removeprefix("[tvm_ep] "))


def _options_of(stored: StoredPartition) -> Options:
    try:
        return Options.parse({key: value for key, value in stored.options if key in CODE_OPTIONS})
    except OptionError as error:
        raise FormatError(str(error)) from None


@contextlib.contextmanager
def _blaming(description: str) -> Iterator[None]:
    """Names the file in any error of the block. Data can pass its checksum and be malformed."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"cannot use {description}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, DecodeError) as error:
        raise FormatError(f"cannot use {description}: it is malformed ({error!r})") from error


def _load_weight(stored: StoredWeight, payload: _Payload) -> Weight:
    if stored.name not in unpacking.recoverable(stored.form):
        raise ValueError(f"the form of {stored.name} cannot be undone")
    identity = digest(repr((stored, payload.address)))  # a file that changes spoils only its own
    return Weight(stored.name, stored.form, _array(stored.blob, stored.form, payload), identity)


def _array(blob: str, form: Recipe, payload: _Payload) -> Array:
    """A view of the payload's memory, which sessions share."""
    array = np.frombuffer(payload.archive.blob(blob), form.dtype).reshape(form.shape)
    return store.share(digest(blob, repr((form.shape, form.dtype, payload.address))), array)


def _check_weights(graph: onnx.GraphProto, stored: StoredPartition) -> None:
    weights = {weight.name: weight.form for weight in stored.weights}
    for tensor in graph.initializer:
        if not tensor.HasField("raw_data") and tensor.name not in stored.late_weights:
            source = unpacking.source_in(weights[tensor.name], tensor.name)
            kind = onnx.TensorProto.DataType.Name(tensor.data_type)
            per_element = {"INT4": 2, "INT2": 4}.get(kind.removeprefix("U"), 1)  # of bytes
            if math.prod(source.shape) != -(-math.prod(tensor.dims) // per_element):
                raise ValueError(f"{tensor.name} has the wrong size")


def _connect(loaded: _Loaded, node: Handle, fused: FusedNode) -> FusedNode:
    """The fused node by the stored graph's names. Positions count, so a model may be renamed."""
    graph, where = loaded.model.graph, f"cannot use {loaded.payload.description}"
    inputs, outputs = (api.handles(f"Node_Get{kind}", node) for kind in ("Inputs", "Outputs"))
    names = [*(info.name for info in graph.input), *loaded.stored.late_weights]
    if len(inputs) != len(names) or not all(inputs) or len(outputs) > len(graph.output):
        raise FormatError(f"{where}: its node has other inputs or outputs than it was made with")

    # Kernels trust their tensors' types, so the model must have those of the stored graph.
    pairs = *zip(inputs, graph.input, strict=False), *zip(outputs, graph.output, strict=False)
    for handle, info in pairs:
        if handle:
            values.describe(handle, actual := onnx.ValueInfoProto())
            if actual.type.tensor_type.elem_type not in (0, info.type.tensor_type.elem_type):
                raise FormatError(
                    f"{where}: the model gives {actual.name!r} another type than it was made with"
                )
    labels = [*map(values.name_of, outputs), *[""] * (len(graph.output) - len(outputs))]
    return FusedNode(
        fused.name,
        {name: fused.inputs[values.name_of(h)] for name, h in zip(names, inputs, strict=True)},
        {
            info.name: fused.outputs.get(label, Socket())
            for info, label in zip(graph.output, labels, strict=True)
        },
    )


def _notes(node: Handle) -> str:
    handle = values.attribute_handles(node).get("notes")
    notes = values.attribute_bytes(handle, values.AttributeKind.STRING) if handle else b""
    return bytes(notes).decode(errors="replace")
