"""The table of operators.

A lowering takes the node's inputs in order, and its attributes by name. It may also ask for
`opset`, and for `outputs`, which says which are wanted. It refuses with `UnsupportedError`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from tvm_ep.compiler.frontend.signature import ANY, FLOATS
from tvm_ep.compiler.ir.assumptions import UnsupportedError
from tvm_ep.compiler.ir.expr import Expr
from tvm_ep.compiler.ir.graph import Tensor
from tvm_ep.compiler.ir.tensors import as_float16, cast, pointwise
from tvm_ep.runtime.host.lock import computed_once

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET = 7


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    dtypes: tuple[str, ...]  # of the first input
    widens: bool  # float16 is computed in float32
    is_trivial: bool

    @computed_once
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def lower(
        self,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        opset: int,
        outputs: tuple[bool, ...],
    ) -> list[Tensor]:
        first = inputs[0] if inputs else None
        if opset < OLDEST_OPSET:
            raise UnsupportedError(f"opset {opset} is older than {OLDEST_OPSET}")
        if first and first.dtype not in self.dtypes:
            raise UnsupportedError(f"the type {first.dtype} is not supported")
        if any(x and x.texts for x in inputs):
            raise UnsupportedError("the type string is not supported")
        unknown = attributes.keys() - self._parameters.keys()
        if unknown and "attributes" not in self._parameters:
            raise UnsupportedError(f"the attribute {min(unknown)} is not supported")
        facts = {"opset": opset, "outputs": outputs}
        asked = {name: facts[name] for name in facts if name in self._parameters}
        if self.widens:
            inputs = [cast(x, "float32") if x and x.dtype == "float16" else x for x in inputs]
        result = self.function(*inputs, **attributes, **asked)
        results = [result] if isinstance(result, Tensor) else list(result)
        if any(outputs[len(results) :]):
            raise UnsupportedError(f"only the first {len(results)} of its outputs are supported")
        if self.widens and first and first.dtype == "float16":
            results = [as_float16(x) if x.dtype == "float32" else x for x in results]
        return results


OPERATORS: dict[str, Operator] = {}


def lowers(*names: str, dtypes: tuple[str, ...] = FLOATS, widens: bool = True) -> Callable[[F], F]:
    """Registers an operator that computes."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, dtypes, widens, False)))
        return function

    return register


def moves(*names: str) -> Callable[[F], F]:
    """Registers an operator that only moves data, of any type."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, ANY, False, True)))
        return function

    return register


def elementwise(name: str, dtypes: tuple[str, ...] = FLOATS) -> Callable[[F], F]:
    """Registers a function of single elements. Its inputs broadcast."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def lower(*inputs: Tensor, **attributes: Any) -> Tensor:
            def element(*values: Expr) -> Expr:
                result: Expr = function(*values, **attributes)
                return result

            return pointwise(element, *inputs)

        lowers(name, dtypes=dtypes)(lower)
        return function

    return register


def operator_for(node: onnx.NodeProto) -> Operator:
    name = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    if name not in OPERATORS:
        raise UnsupportedError(f"{name} is not supported")
    return OPERATORS[name]
