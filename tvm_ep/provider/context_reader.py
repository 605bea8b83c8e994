"""Loading EPContext nodes. The file is not trusted: its code runs only under `trust_context`."""

import contextlib
import ctypes
import dataclasses
import logging
import math
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tvm_ep.build.builder import Builder
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import FormatError, OptionError
from tvm_ep.options import CODE_OPTIONS, Options
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim, values
from tvm_ep.provider.context_format import SOURCES, StoredCode, StoredPartition, StoredWeight
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.partition import Code, Compiled, FusedNode, LoadedProgram, Socket
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.runtime.loading import library
from tvm_ep.runtime.program.program import ABI, Program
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
    file_identity: str | None  # None if it is embedded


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
    """Loads the EPContext nodes of one model."""

    def __init__(
        self, model_path: str, config: SessionConfig, options: Options, asked: Settings
    ) -> None:
        self._model_path = model_path or config.text("ep.context_file_path")
        self._config = config
        self._options = options
        self._asked = asked
        self._side_files: dict[str, _Payload] = {}
        self._programs: dict[str, LoadedProgram] = {}

    def load(
        self, nodes: Sequence[Handle], fused: Sequence[FusedNode], builder: Builder
    ) -> tuple[list[Compiled], list[FusedNode]]:
        """Each node's partition, and its fused node by the names in the partition."""
        attributes = [values.attribute_handles(node) for node in nodes]
        payloads = [self._payload(each) for each in attributes if _integer(each, "main_context")]
        loaded = [self._find(_text(each, "notes"), payloads) for each in attributes]
        connected = list(map(_connect, loaded, nodes, fused))
        for each in loaded:
            self._refuse_overrides(each.model.graph, each.stored)

        codes: dict[int, Sequence[Code]] = {}
        stale: dict[tuple[str, str], list[int]] = {}  # merged models may differ in their options
        for index, each in enumerate(loaded):
            choice = self._choose_code(each.stored)
            if isinstance(choice, StoredCode):
                codes[index] = self._stored_codes(each, choice)
            else:
                why = f"not using the code in {each.payload.description}: {choice}"
                stale.setdefault((why, repr(each.settings)), []).append(index)
        for (why, _), indexes in stale.items():
            builder.require_permission(why)
            is_asked = not self._options.trust_context or self._config.flag("ep.context_enable")
            logger.log(logging.INFO if is_asked else logging.WARNING, "%s", why)
            settings = loaded[indexes[0]].settings
            program = builder.program([loaded[index].model for index in indexes], settings)
            made = LoadedProgram(program, settings)
            for index, entry in zip(indexes, program.entries, strict=True):
                codes[index] = [Code(made, entry)]
        return [each.with_codes(codes[index]) for index, each in enumerate(loaded)], connected

    def adopt(self, node: Handle, owner: shim.NativeProvider) -> tuple[Compiled, dict[str, Socket]]:
        """A partition that the shim has loaded, from the shim's memory, and its inputs."""
        origin = shim.origin(node).contents
        if (identity := f"memory at {origin.archive}") not in self._side_files:
            memory = (ctypes.c_uint8 * origin.archive_size).from_address(origin.archive)
            memory.owner = owner  # for as long as a view lives
            archive = Archive(memoryview(memory).cast("B"))
            self._side_files[identity] = _Payload("the context model", archive, identity)
        loaded = self._find(origin.record.decode(), [self._side_files[identity]])
        compiled = loaded.with_codes(self._stored_codes(loaded, loaded.stored.codes[origin.target]))
        inputs = zip(compiled.entry.inputs, origin.ort_indexes[: origin.input_count], strict=True)
        return compiled, {port.name: Socket(index) for port, index in inputs}

    def _payload(self, attributes: Mapping[str, Handle]) -> _Payload:
        if _integer(attributes, "embed_mode"):
            description = f"the context embedded in {self._model_path or 'the model'}"
            with _blaming(description):
                return _Payload(description, Archive(_bytes(attributes, "ep_cache_context")), None)
        name = _text(attributes, "ep_cache_context")
        if name not in self._side_files:
            self._side_files[name] = _map_side_file(self._locate(name))
        return self._side_files[name]

    def _locate(self, name: str) -> Path:
        if not self._model_path:
            raise FormatError(
                f"cannot find the context file {name} of a model given as bytes; set "
                "ep.context_file_path to the path that the model had"
            )
        # Links are followed: model hubs' caches are made of them, and no model file can plant one.
        if not name or "\0" in name or Path(name).is_absolute() or ".." in Path(name).parts:
            raise FormatError(
                f"cannot use the context file {name!r}: its path leaves the model's folder"
            )
        return Path(self._model_path).parent / name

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
            weights = _load_weights(stored.weights, payload)
            _check_weights(model.graph, stored)
            return _Loaded(payload, stored, model, weights, self._settings(stored))

    def _refuse_overrides(self, graph: onnx.GraphProto, stored: StoredPartition) -> None:
        """ORT no longer knows these names, and would ignore the override without a word."""
        for tensor in graph.initializer:
            if tensor.name not in stored.late_weights and self._config.is_overridden(tensor.name):
                raise OptionError(
                    f"add_initializer cannot override {tensor.name!r}, which is packed into the "
                    "context model; make the context model with that override set"
                )

    def _settings(self, stored: StoredPartition) -> Settings:
        """Its target is not inherited, as that may not suit this CPU."""
        made_with = _options_of(stored)
        inherited = set(CODE_OPTIONS) - self._options.given
        changes = {name: getattr(made_with, name) for name in inherited}
        return dataclasses.replace(self._asked, **changes)

    def _choose_code(self, stored: StoredPartition) -> StoredCode | str:
        """The best that this session can run, or why there is none."""
        options, made_with = self._options, _options_of(stored)
        if self._config.flag("ep.context_enable"):
            return "it is being made again"
        if not options.trust_context:
            return "trust_context is not set"
        if stored.abi != ABI:
            return (
                "another release of tvm_ep made it; upgrade it with "
                "`tvm-ep compile MODEL_ctx.onnx -o DIR`"
            )
        if options.tuning_file_path:
            return "this session sets tuning_file_path"
        for name in options.given.intersection(CODE_OPTIONS):
            if getattr(made_with, name) != getattr(options, name):
                return f"it was made with {name}={getattr(made_with, name)!r}"
        reason = f"it was made with target={', '.join(repr(code.target) for code in stored.codes)}"
        for code in stored.codes:
            if "target" not in options.given or code.target == options.target:
                if not (refusal := library.refusal(code.architecture, code.cpu_features)):
                    return code
                reason = refusal
        return reason

    def _stored_codes(self, loaded: _Loaded, code: StoredCode) -> list[Code]:
        codes, payload = [], loaded.payload
        with _blaming(payload.description):
            for variant in code.variants:
                if variant.program not in self._programs:
                    program = records.load(Program, payload.archive, variant.program)
                    self._programs[variant.program] = LoadedProgram(program, loaded.settings)
                made = self._programs[variant.program]
                entry, packed = made.program.entries[variant.entry], None
                if not loaded.stored.late_weights:
                    packed = _arrays(list(zip(variant.packed, entry.weights, strict=True)), payload)
                codes.append(Code(made, entry, packed))
        return codes


def _options_of(stored: StoredPartition) -> Options:
    try:
        return Options.parse({key: value for key, value in stored.options if key in CODE_OPTIONS})
    except OptionError as error:
        raise FormatError(str(error)) from None


@contextlib.contextmanager
def _blaming(description: str) -> Iterator[None]:
    """Anyone can compute a checksum, so what passes it may still be malformed."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"cannot use {description}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, DecodeError) as error:
        raise FormatError(f"cannot use {description}: it is malformed ({error!r})") from error


def _map_side_file(path: Path) -> _Payload:
    description = f"the context file {path}"
    with _blaming(description):
        if not path.is_file():
            raise FormatError(
                "it is missing; it belongs beside the model, and a group's is written with the "
                "model that sets ep.stop_share_ep_contexts"
            )
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                data = status.st_size and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise FormatError(error.strerror) from error
        identity = repr((status.st_dev, status.st_ino, status.st_ctime_ns))
        return _Payload(description, Archive(memoryview(data or b"")), identity)


def _load_weights(stored: Sequence[StoredWeight], payload: _Payload) -> dict[str, Weight]:
    for weight in stored:
        if weight.name not in unpacking.recoverable(weight.form):
            raise ValueError(f"the form of {weight.name} cannot be undone")
    arrays = _arrays([(weight.blob, weight.form) for weight in stored], payload)
    return {
        weight.name: Weight(
            weight.name, weight.form, array, digest(weight.blob, repr(weight.form), weight.name)
        )
        for weight, array in zip(stored, arrays, strict=True)
    }


def _arrays(blobs: Sequence[tuple[str, Recipe]], payload: _Payload) -> list[Array]:
    """Mapped from a side file, or copied out of the model. Either way, sessions share them."""
    requests = []
    for blob, form in blobs:
        array = np.frombuffer(payload.archive.blob(blob), form.dtype).reshape(form.shape)
        key = digest(blob, repr((form.shape, form.dtype, payload.file_identity)))
        requests.append(store.Request(key, form.shape, form.dtype, array.view))
    if payload.file_identity:
        return [store.share(request.key, request.make()) for request in requests]
    return store.fetch(requests)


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
    """The node's inputs and outputs count by position, so a model may be renamed or merged."""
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


def _bytes(attributes: Mapping[str, Handle], name: str) -> memoryview:
    if name not in attributes:
        return memoryview(b"")
    return values.attribute_bytes(attributes[name], values.AttributeKind.STRING)


def _text(attributes: Mapping[str, Handle], name: str) -> str:
    return bytes(_bytes(attributes, name)).decode(errors="replace")


def _integer(attributes: Mapping[str, Handle], name: str) -> int:
    """Both of the EPContext operator's switches are on by default."""
    attribute = values.read_attribute(name, attributes[name]) if name in attributes else None
    return attribute.i if attribute else 1
