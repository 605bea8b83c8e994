"""Making EPContext nodes and their payloads. ORT writes the model around them."""

import ctypes
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.provider import ort_api as api
from tvm_ep.provider.context_format import CODE_OPTIONS, SOURCES, StoredPartition, StoredWeight
from tvm_ep.provider.ort_api import Handle
from tvm_ep.provider.partition import Compiled, Partition
from tvm_ep.provider.session_config import SessionConfig
from tvm_ep.provider.values import AttributeKind
from tvm_ep.runtime import atomic, records
from tvm_ep.runtime.archive import ArchiveWriter
from tvm_ep.runtime.digest import toolchain

_MAX_EMBEDDED_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the rest of the model


class _SideFile:
    """A .bin, which is written when the last model that uses it has been compiled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.archive = ArchiveWriter()
        self.has_news = False

    def write(self) -> None:
        if not self.has_news:
            return
        try:
            with atomic.replacing(self.path) as file:
                self.archive.write(file)
        except OSError as error:
            raise TvmEpError(f"cannot write {self.path}: {error.strerror}") from error
        self.has_news = False


_open_groups: dict[Path, _SideFile] = {}
"""The groups of `ep.share_ep_contexts` that wait for their last model, by their folder."""


def abandon_group(folder: Path) -> None:
    _open_groups.pop(folder.resolve(), None)


class ContextWriter:
    """Serves one session that has `ep.context_enable` set."""

    def __init__(self, config: SessionConfig) -> None:
        self._config = config
        self._embeds = config.flag("ep.context_embed_mode")
        self._shares = config.flag("ep.share_ep_contexts")
        self._is_last = not self._shares or config.flag("ep.stop_share_ep_contexts")
        self._side_file: _SideFile | None = None
        if self._embeds and self._shares:
            raise OptionError(
                "ep.share_ep_contexts needs a file to share, so ep.context_embed_mode must be 0"
            )

    def begin(self, model_path: str) -> None:
        """Chooses the side file, before any time goes into compiling."""
        if self._embeds or self._side_file:
            return
        if not (output := self._config.text("ep.context_file_path") or model_path):
            raise OptionError(
                "a model given as bytes needs ep.context_file_path, or ep.context_embed_mode=1"
            )
        folder = Path(output).parent.resolve()
        stem = Path(output).stem.removesuffix("_ctx")
        self._side_file = _SideFile(folder / f"{stem}_tvm.bin")
        if self._shares:
            self._side_file = _open_groups.setdefault(folder, self._side_file)
            if self._is_last:
                abandon_group(folder)  # ours alone from here on, even if this session fails

    def finish(self) -> None:
        """Called after each round of partitioning, as ORT does not say which is the last."""
        if self._side_file and self._is_last:
            self._side_file.write()

    def nodes(self, partitions: Sequence[Partition], model_path: str) -> list[Handle]:
        """An EPContext node for each partition. ORT takes them over."""
        archive = self._side_file.archive if self._side_file else ArchiveWriter()
        notes = [records.save(_store(each.compiled, archive), archive) for each in partitions]
        if self._side_file:
            self._side_file.has_news = True
            payloads = [self._side_file.path.name.encode()] * len(partitions)
        else:  # the first node carries the others' data too
            payloads = [_embed(archive)] + [b""] * (len(partitions) - 1)
        self.finish()

        return [
            self._node(partition, note, payload, model_path)
            for partition, note, payload in zip(partitions, notes, payloads, strict=True)
        ]

    def _node(self, partition: Partition, note: str, payload: bytes, model_path: str) -> Handle:
        compiled = partition.compiled
        prefix = self._config.text("ep.context_node_name_prefix")
        attributes: dict[str, int | bytes] = {
            "main_context": int(bool(payload)),
            "ep_cache_context": payload,
            "embed_mode": int(self._embeds),
            "source": SOURCES[0].encode(),
            "partition_name": (prefix + partition.name).encode(),
            "notes": note.encode(),
            "ep_sdk_version": toolchain().encode(),
            "hardware_architecture": compiled.code.program.architecture.encode(),
            "onnx_model_filename": Path(model_path).name.encode(errors="replace"),
        }
        inputs = [port.name for port in compiled.entry.inputs] + list(compiled.late_weights)
        outputs = [port.name for port in compiled.entry.outputs]
        # The node itself cannot take the prefix: ORT finds it by the fused node's name.
        return _create_node(partition.name, inputs, outputs, attributes)


def _store(compiled: Compiled, archive: ArchiveWriter) -> StoredPartition:
    program, settings = compiled.code.program, compiled.code.settings
    return StoredPartition(
        model=compiled.model.SerializeToString(deterministic=True),
        weights=tuple(
            StoredWeight(name, weight.form, archive.add(weight.array))
            for name, weight in compiled.weights.items()
        ),
        late_weights=compiled.late_weights,
        toolchain=toolchain(),
        program=records.save(program, archive),
        entry=program.entries.index(compiled.entry),
        **{name: getattr(settings, name) for name in CODE_OPTIONS},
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
    input_names = api.array([each.encode() for each in inputs], ctypes.c_char_p)
    output_names = api.array([each.encode() for each in outputs], ctypes.c_char_p)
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
