"""Names for contents. They catch damage and find equal things; they do not prove an origin."""

import functools
import importlib.metadata
import importlib.util
from pathlib import Path

import numpy as np
import xxhash

from tvm_ep.errors import CompileError
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.program.recipe import Array


def digest(*parts: bytes | memoryview | str | Array) -> str:
    """A hash of the parts, as 32 hexadecimal digits. Of an array, only the bytes count."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        data = memoryview(part.encode(errors="surrogateescape")) if isinstance(part, str) else part
        view = as_bytes(data)
        hasher.update(len(view).to_bytes(8, "little"))
        hasher.update(view)
    return hasher.hexdigest()


def as_bytes(data: bytes | memoryview | Array) -> memoryview:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    return memoryview(data)


@functools.cache
@forks_held_off()  # reading versions imports
def toolchain() -> str:
    """The software that generates code. Our source counts, as a checkout keeps its version."""
    package = Path(__file__).resolve().parents[2]
    layers = ("build", "compiler", "provider", "runtime")
    files = sorted(path for layer in layers for path in (package / layer).rglob("*.py"))
    source = digest(*(path.read_bytes() for path in files))
    version = importlib.metadata.version
    generator = f"TVM {version('apache-tvm')}" if has_tvm() else "no TVM"
    return f"tvm-ep {version('tvm-ep')}+{source[:16]}, {generator}"


@functools.cache
def has_tvm() -> bool:
    """Whether the package apache-tvm is installed, which a slim install lacks."""
    return importlib.util.find_spec("tvm") is not None


def require_tvm(purpose: str) -> None:
    if not has_tvm():
        raise CompileError(
            f"{purpose} needs the package apache-tvm, which is not installed. Install it, or run "
            "`tvm-ep compile MODEL.onnx -o DIR` elsewhere and load that with trust_context=true"
        )
