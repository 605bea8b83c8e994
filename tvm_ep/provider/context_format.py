"""What an EPContext payload holds for each partition. docs/formats.md describes it."""

from collections.abc import Iterable
from dataclasses import dataclass

from tvm_ep.provider.names import as_bytes
from tvm_ep.runtime.loading import wire
from tvm_ep.runtime.program.program import ABI
from tvm_ep.runtime.program.recipe import Recipe
from tvm_ep.runtime.storage import records
from tvm_ep.runtime.storage.archive import Archive

SOURCES = ("tvm", "TvmExecutionProvider")
"""The values of an EPContext node's `source` that mean us. We write the first."""

_AGAIN = "make it again with `tvm-ep compile MODEL.onnx -o DIR"


@dataclass(frozen=True)
class StoredWeight:
    name: str
    form: Recipe  # from whose result the weight can be recovered
    blob: str


@dataclass(frozen=True)
class StoredVariant:
    program: str  # the name of a record, which is read only under trust_context
    entry: int
    packed: tuple[str, ...]  # a blob for each of the entry's weights; none if any is late


@dataclass(frozen=True)
class StoredCode:
    target: str
    architecture: str
    cpu_features: tuple[str, ...]
    variants: tuple[StoredVariant, ...]


@dataclass(frozen=True)
class StoredPartition:
    """The record that an EPContext node names first in its `notes`."""

    model: bytes
    weights: tuple[StoredWeight, ...]
    late_weights: tuple[str, ...]  # inputs of the node, which stay initializers of the model
    options: tuple[tuple[str, str], ...]  # the names and values of `CODE_OPTIONS`
    abi: int
    codes: tuple[StoredCode, ...]  # the best first

    @classmethod
    def read(cls, archive: Archive, name: str) -> "StoredPartition":
        fields = archive.record(name)
        if archive.version == 1:  # its code was a shared library, for one build of tvm_ep
            options = [(key, str(fields[key])) for key in ("executor", "weight_dtype", "profile")]
            fields = {key: fields[key] for key in ("model", "weights", "late_weights")}
            fields |= {"options": options, "abi": 0, "codes": ()}
        return records.decode(cls, archive, fields)


@dataclass(frozen=True)
class LoadableVariant:
    """A `StoredVariant`, as the shim needs it."""

    image: str  # the name of a blob
    description: bytes
    packed: list[tuple[str, int]]  # blobs, and their sizes


def manifest(stored: StoredPartition, variants: Iterable[list[LoadableVariant]]) -> bytes:
    """A partition as native/loader/manifest.c reads it. `variants` has a list for each target."""
    needs_python = ""
    if dict(stored.options)["executor"] == "vm":
        needs_python = f"it was made for the VM, which needs Python; {_AGAIN} --executor graph`"
    elif stored.late_weights:
        needs_python = f"it leaves weights open to overrides, which needs Python; {_AGAIN}`"
    codes = [
        (
            code.architecture,
            list(code.cpu_features),
            wire.encode([(each.image, each.description, each.packed) for each in loadable]),
        )
        for code, loadable in zip(stored.codes, variants, strict=True)
    ]
    names = wire.encode([as_bytes(weight.name) + b"\0" for weight in stored.weights])
    return wire.encode(ABI, needs_python, len(stored.late_weights), names, codes)


def compatibility(stored: StoredPartition) -> str:
    """The text by which native/plugin/compatibility.c judges a context model before it is loaded.

    It says nothing of the model itself, so that models can be merged.
    """
    targets = (",".join((code.architecture, *code.cpu_features)) for code in stored.codes)
    executor = dict(stored.options)["executor"]
    return ";".join(("tvm_ep", f"abi={stored.abi}", f"executor={executor}", *targets))
