"""Making EPContext nodes and their payloads. ORT writes the model around them."""

import ctypes
import io
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvm_ep.errors import OptionError
from tvm_ep.options import CODE_OPTIONS
from tvm_ep.provider import context_format, side_files
from tvm_ep.provider import ort_api as api
from tvm_ep.provider.context_format import (
    SOURCES,
    LoadableVariant,
    StoredCode,
    StoredPartition,
    StoredVariant,
    StoredWeight,
)
from tvm_ep.provider.names import as_bytes
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.partition import Code, Compiled, Partition
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.provider.values import AttributeKind
from tvm_ep.runtime.loading import wire
from tvm_ep.runtime.program.program import ABI
from tvm_ep.runtime.storage import records
from tvm_ep.runtime.storage.archive import ArchiveWriter
from tvm_ep.runtime.storage.digest import toolchain
from tvm_ep.runtime.weights.weights import pack

logger = logging.getLogger(__name__)

# Session config entries through which `precompile` asks for what ORT's own have no words for.
GROUP_KEY = "tvm_ep.context_group"  # a group of its own, which may hold context models
FILE_NAME_KEY = "tvm_ep.context_file_name"
MORE_TARGETS_KEY = "tvm_ep.context_targets"  # a JSON list

_WEIGHTLESS = ("ep.enable_weightless", "ep.enable_weightless_ep_context_nodes")
_MAX_EMBEDDED_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the rest of the model


class ContextWriter:
    """Serves one session that has `ep.context_enable` set."""

    def __init__(self, config: SessionConfig) -> None:
        self.more_targets: list[str] = json.loads(config.text(MORE_TARGETS_KEY) or "[]")
        self.compatibility = ""
        self._config = config
        self._group = config.text(GROUP_KEY)
        self.takes_contexts = bool(self._group)
        self._embeds = config.flag("ep.context_embed_mode")
        self._shares = config.flag("ep.share_ep_contexts")
        self._ends_group = self._shares and config.flag("ep.stop_share_ep_contexts")
        self._place: tuple[Path, str] | None = None  # the side file's folder and stem
        for key in filter(config.flag, _WEIGHTLESS):
            logger.warning("%s is ignored: the context's code needs its own packed weights", key)
        if self._embeds and self._shares:
            raise OptionError(
                "ep.share_ep_contexts needs a file to share, so ep.context_embed_mode must be 0"
            )

    def begin(self, model_path: str) -> None:
        """Finds the side file's place, before any time goes into compiling."""
        if self._embeds:
            return
        if not (output := self._config.text("ep.context_file_path") or model_path):
            raise OptionError(
                "a model given as bytes needs ep.context_file_path, or ep.context_embed_mode=1"
            )
        self._place = Path(output).parent.resolve(), Path(output).stem.removesuffix("_ctx")

    def finish(self) -> None:
        """Writes a group that has ended. Each round of partitioning may be ORT's last."""
        if self._ends_group:
            side_files.write_group(self._group)

    def nodes(
        self,
        partitions: Sequence[Partition],
        codes: Sequence[Sequence[Sequence[Code]]],
        model_path: str,
    ) -> list[Handle]:
        """An EPContext node for each partition. ORT takes them over.

        `codes` has, for each partition and for each target, the variants to store.
        """
        side_file = self._place and side_files.SideFile(*self._place)
        if self._place and self._shares:
            name = self._config.text(FILE_NAME_KEY)
            side_file = side_files.join_group(self._group, *self._place, name)
        archive = side_file.archive if side_file else ArchiveWriter()
        pairs = zip(partitions, codes, strict=True)
        notes = [self._store(partition.compiled, each, archive) for partition, each in pairs]

        if side_file is None:  # the first node carries the others' data too
            payloads = [_embed(archive)] + [b""] * (len(partitions) - 1)
        else:
            if self._shares:
                self.finish()
            else:
                side_file.write()
            payloads = [side_file.name.encode(errors="surrogateescape")] * len(partitions)
        return [
            self._node(partition, note, payload, model_path)
            for partition, note, payload in zip(partitions, notes, payloads, strict=True)
        ]

    def _store(
        self, compiled: Compiled, targets: Sequence[Sequence[Code]], archive: ArchiveWriter
    ) -> str:
        """Adds a partition and all its code to an archive. Returns its node's `notes`."""
        codes, loadable = [], []
        for variants in sorted(targets, key=_merit, reverse=True):
            pairs = [_store_variant(compiled, code, archive) for code in variants]
            program, target = variants[0].program, variants[0].loaded.settings.target
            stored_variants = tuple(record for record, _ in pairs)
            codes.append(
                StoredCode(target, program.architecture, program.cpu_features, stored_variants)
            )
            loadable.append([each for _, each in pairs])
        stored = StoredPartition(
            model=compiled.model.SerializeToString(deterministic=True),
            weights=tuple(
                StoredWeight(name, weight.form, archive.add(weight.array))
                for name, weight in compiled.weights.items()
            ),
            late_weights=compiled.late_weights,
            options=tuple((name, str(getattr(compiled.settings, name))) for name in CODE_OPTIONS),
            abi=ABI,
            codes=tuple(codes),
        )
        self.compatibility = context_format.compatibility(stored)
        manifest = archive.add(context_format.manifest(stored, loadable))
        return f"{records.save(stored, archive)} {manifest}"

    def _node(self, partition: Partition, note: str, payload: bytes, model_path: str) -> Handle:
        fused, prefix = partition.fused, self._config.text("ep.context_node_name_prefix")
        attributes: dict[str, int | bytes] = {
            "main_context": int(bool(payload)),
            "ep_cache_context": payload,
            "embed_mode": int(self._embeds),
            "source": SOURCES[0].encode(),
            "partition_name": (prefix + fused.name).encode(),
            "notes": note.encode(),
            "ep_sdk_version": toolchain().encode(),
            "hardware_architecture": partition.compiled.codes[0].program.architecture.encode(),
            "onnx_model_filename": Path(model_path).name.encode(errors="replace"),
        }
        entry = partition.compiled.entry
        inputs = [port.name for port in entry.inputs] + list(partition.compiled.late_weights)
        inputs = [fused.inputs[name].label for name in inputs]
        outputs = [fused.outputs[port.name].label for port in entry.outputs]
        # The node itself cannot take the prefix: ORT finds it by the fused node's name.
        return _create_node(fused.name, inputs, outputs, attributes)


def _merit(variants: Sequence[Code]) -> tuple[bool, bool, int]:
    """A key that ranks targets: wider vectors count first, and then more features."""
    features = variants[0].program.cpu_features
    return "avx512f" in features, "avx2" in features, len(features)


def _store_variant(
    compiled: Compiled, code: Code, archive: ArchiveWriter
) -> tuple[StoredVariant, LoadableVariant]:
    """Stores a variant with each weight as its kernels take it, so that loading packs nothing."""
    program, entry = code.program, code.entry
    arrays = [] if compiled.late_weights else pack(entry.weights, compiled.weights, {})
    packed = [(archive.add(array), array.nbytes) for array in arrays]
    blobs = tuple(name for name, _ in packed)
    return (
        StoredVariant(records.save(program, archive), program.entries.index(entry), blobs),
        LoadableVariant(archive.add(program.image), wire.describe(entry, program), packed),
    )


def _embed(archive: ArchiveWriter) -> bytes:
    archive.write(buffer := io.BytesIO())
    if buffer.tell() > _MAX_EMBEDDED_BYTES:
        raise OptionError("an ONNX file cannot embed more than 2 GB; set ep.context_embed_mode=0")
    return buffer.getvalue()


def _create_node(
    name: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, int | bytes]
) -> Handle:
    made = [_create_attribute(key, value) for key, value in attributes.items() if value != b""]
    input_names = api.array(list(map(as_bytes, inputs)), ctypes.c_char_p)
    output_names = api.array(list(map(as_bytes, outputs)), ctypes.c_char_p)
    return api.get(
        "CreateNode",
        *(b"EPContext", b"com.microsoft", name.encode()),
        *(input_names, len(inputs), output_names, len(outputs)),
        *(api.array(made), len(made)),
    )


def _create_attribute(name: str, value: int | bytes) -> Handle:
    if isinstance(value, bytes):
        return api.get("CreateOpAttr", name.encode(), value, len(value), AttributeKind.STRING)
    number = ctypes.c_int64(value)
    return api.get("CreateOpAttr", name.encode(), ctypes.byref(number), 1, AttributeKind.INT)
