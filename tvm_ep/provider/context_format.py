"""What an EPContext payload holds for each partition. docs/deployment.md describes it."""

from dataclasses import dataclass

from tvm_ep.runtime.recipe import Recipe

SOURCES = ("tvm", "TvmExecutionProvider")
"""The values of an EPContext node's `source` that mean us. We write the first."""

CODE_OPTIONS = ("executor", "target", "weight_dtype", "profile")
"""The options that a context model remembers."""


@dataclass(frozen=True)
class StoredWeight:
    name: str
    form: Recipe  # reversible
    blob: str


@dataclass(frozen=True)
class StoredPartition:
    """The record that an EPContext node names in its `notes`."""

    model: bytes
    weights: tuple[StoredWeight, ...]
    late_weights: tuple[str, ...]  # inputs of the node, which stay initializers of the model
    executor: str
    target: str
    weight_dtype: str
    profile: bool
    toolchain: str
    program: str  # the name of a record, which is read only under trust_context
    entry: int
