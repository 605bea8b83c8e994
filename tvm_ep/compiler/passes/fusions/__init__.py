"""Fusions that match several steps. Each file here has a function `fuse`, and needs no listing."""

import importlib
import pkgutil

from tvm_ep.compiler.ir.graph import Graph

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]


def fuse(graph: Graph) -> None:
    """In the order of the files' names."""
    for module in _MODULES:
        module.fuse(graph)
