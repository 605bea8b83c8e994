"""Loading EPContext nodes. The file is not trusted: its code runs only under `trust_context`."""

import contextlib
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
from tvm_ep.errors import OptionError
from tvm_ep.options import Options
from tvm_ep.provider import values
from tvm_ep.provider.context_format import CODE_OPTIONS, SOURCES, StoredPartition, StoredWeight
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.partition import Compiled, FusedNode, LoadedProgram
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.runtime import library, records, store
from tvm_ep.runtime.archive import Archive, FormatError
from tvm_ep.runtime.digest import digest, toolchain
from tvm_ep.runtime.program import Program
from tvm_ep.runtime.weights import Weight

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


class ContextReader:
    """Loads the EPContext nodes of one model."""

    def __init__(self, model_path: str, config: SessionConfig, options: Options) -> None:
        self._model_path = model_path or config.text("ep.context_file_path")
        self._config = config
        self._options = options
        self._side_files: dict[str, _Payload] = {}

    def load(
        self, nodes: Sequence[Handle], fused: Sequence[FusedNode], builder: Builder, asked: Settings
    ) -> list[Compiled]:
        attributes = [values.attribute_handles(node) for node in nodes]
        payloads = [self._payload(each) for each in attributes if _integer(each, "main_context")]
        loaded = [
            self._load_partition(_text(each, "notes"), payloads, node)
            for each, node in zip(attributes, fused, strict=True)
        ]

        settings = self._settings(loaded[0], asked)
        if codes := self._stored_code(loaded, settings):
            numbers = [each.stored.entry for each in loaded]
        else:
            code = LoadedProgram(
                builder.program([each.model for each in loaded], settings), settings
            )
            codes, numbers = [code] * len(loaded), list(range(len(loaded)))
        return [
            Compiled(each.model, each.weights, each.stored.late_weights, code, entry)
            for each, code, number in zip(loaded, codes, numbers, strict=True)
            for entry in [code.program.entries[number]]
        ]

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

    def _load_partition(self, name: str, payloads: Sequence[_Payload], node: FusedNode) -> _Loaded:
        payload = next((each for each in payloads if name in each.archive), None)
        if payload is None:
            where = payloads[0].description if payloads else "the context model"
            raise FormatError(
                f"cannot use {where}: it lacks this model's partitions, so it is from another "
                "model or group, or was rebuilt since"
            )
        with _blaming(payload.description):
            stored = records.load(StoredPartition, payload.archive, name)
            model = onnx.ModelProto.FromString(stored.model)
            weights = _load_weights(stored.weights, payload)
            _check_boundary(model.graph, stored, node)
        self._refuse_overrides(model.graph, stored)
        return _Loaded(payload, stored, model, weights)

    def _refuse_overrides(self, graph: onnx.GraphProto, stored: StoredPartition) -> None:
        """ORT no longer knows these names, and would ignore the override without a word."""
        for tensor in graph.initializer:
            if tensor.name not in stored.late_weights and self._config.is_overridden(tensor.name):
                raise OptionError(
                    f"add_initializer cannot override {tensor.name!r}, which is packed into the "
                    "context model; make the context model with that override set"
                )

    def _settings(self, loaded: _Loaded, asked: Settings) -> Settings:
        """The model's own options, except those that this session sets. Its target may not suit."""
        inherited = set(CODE_OPTIONS) - self._options.given - {"target"}
        try:
            stored = Options.parse({name: getattr(loaded.stored, name) for name in inherited})
        except OptionError as error:
            raise FormatError(f"cannot use {loaded.payload.description}: {error}") from None
        return dataclasses.replace(asked, **{name: getattr(stored, name) for name in inherited})

    def _stored_code(
        self, loaded: Sequence[_Loaded], settings: Settings
    ) -> list[LoadedProgram] | None:
        """Each partition's code from the file, or None if we have to compile the stored graphs."""
        if not self._options.trust_context:
            logger.info("trust_context is not set, so the context model's own code is not used")
            return None
        codes: dict[str, LoadedProgram] = {}
        for each in loaded:
            name, reason = each.stored.program, self._mismatch(each.stored)
            if not reason and name not in codes:
                with _blaming(each.payload.description):
                    program = records.load(Program, each.payload.archive, name)
                codes[name] = LoadedProgram(program, settings)
                reason = library.refusal(program.architecture, program.cpu_features)
            if reason:
                logger.warning("not using the code in %s: %s", each.payload.description, reason)
                return None
        return [codes[each.stored.program] for each in loaded]

    def _mismatch(self, stored: StoredPartition) -> str | None:
        if stored.toolchain != toolchain():
            return f"it was made by {stored.toolchain}, and this is {toolchain()}"
        if self._options.tuning_file_path:
            return "this session sets tuning_file_path"
        for name in self._options.given.intersection(CODE_OPTIONS):
            if getattr(stored, name) != getattr(self._options, name):
                return f"it was made with {name}={getattr(stored, name)!r}"
        return None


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
                # Copy-on-write only because DLPack refuses read-only memory. We never write.
                data = status.st_size and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise FormatError(error.strerror) from error
        identity = repr((status.st_dev, status.st_ino, status.st_ctime_ns))
        return _Payload(description, Archive(memoryview(data or b"")), identity)


def _load_weights(stored: Sequence[StoredWeight], payload: _Payload) -> dict[str, Weight]:
    """Mapped from a side file, or copied out of the model. Either way, sessions share them."""
    requests = []
    for weight in stored:
        form = weight.form
        if not form.is_reversible or list(form.sources()) != [weight.name]:
            raise ValueError(f"the form of {weight.name} cannot be undone")
        array = np.frombuffer(payload.archive.blob(weight.blob), form.dtype).reshape(form.shape)
        key = digest(weight.blob, repr((form.shape, form.dtype, payload.file_identity)))
        requests.append(store.Request(key, form.shape, form.dtype, array.view))

    if payload.file_identity:
        arrays = [store.share(request.key, request.make()) for request in requests]
    else:
        arrays = store.fetch(requests)
    return {
        weight.name: Weight(weight.form, array, digest(weight.blob, repr(weight.form)))
        for weight, array in zip(stored, arrays, strict=True)
    }


def _check_boundary(graph: onnx.GraphProto, stored: StoredPartition, node: FusedNode) -> None:
    """Kernels trust their tensors' types, so the model must have those of the stored graph."""
    weights = {weight.name: weight.form for weight in stored.weights}
    for tensor in graph.initializer:
        if not tensor.HasField("raw_data") and tensor.name not in stored.late_weights:
            source = weights[tensor.name]
            while source.operands:
                source = source.operands[0]
            if math.prod(source.shape) != math.prod(tensor.dims):
                raise ValueError(f"{tensor.name} has the wrong size")

    inputs = {info.name for info in graph.input}.union(stored.late_weights)
    if inputs != set(node.inputs) or not set(node.outputs) <= {info.name for info in graph.output}:
        raise FormatError("the EPContext node's inputs or outputs were renamed")
    handles = {**node.inputs, **node.outputs}
    for info in (*graph.input, *graph.output):
        values.describe(handles[info.name], actual := onnx.ValueInfoProto())
        if actual.type.tensor_type.elem_type != info.type.tensor_type.elem_type:
            raise FormatError(f"the model gives {info.name!r} another type than it was made with")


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
