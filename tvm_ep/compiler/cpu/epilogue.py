"""How a kernel's raw results reach memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.expr import Expr, fill
from tvm_ep.compiler.ir.sizes import Axis, Size
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter


def finish(code: CodeWriter, kernel: Computation, index: Mapping[Axis, Size], result: Expr) -> None:
    """Stores one vector of a kernel's raw results, through its epilogue."""
    store, value = substitute((kernel.store, kernel.value), index)
    code.store(store, fill(value, result))
