"""Writing an ONNX model node by node, with seeded weights and inputs."""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

Choice = TypeVar("Choice")

CONTRIB = "com.microsoft"


class Draft:
    """Each method that adds a tensor returns its name."""

    def __init__(self, rng: np.random.Generator, opset: int = 21) -> None:
        self.rng = rng
        self.feeds: dict[str, np.ndarray] = {}
        self.graph = onnx.GraphProto(name="draft")
        self._opset = opset

    def pick(self, *choices: Choice) -> Choice:
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def input(self, value: np.ndarray, name: str = "", free: Collection[int] = ()) -> str:
        """The axes in `free` get a name in place of their size."""
        name = name or f"x{len(self.feeds)}"
        shape = [f"n{i}_{n}" if i in free else n for i, n in enumerate(value.shape)]
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        self.feeds[name] = value
        return name

    def constant(self, value: Any) -> str:
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weights(self, *shape: int, gain: float = 1.0) -> str:
        """A sum over all axes but the first keeps the size of its operand, times `gain`."""
        return self.constant(self.normal(*shape) * np.float32(gain / math.prod(shape[1:]) ** 0.5))

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.results(1, op_type, *inputs, **attributes)[0]

    def results(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> Sequence[str]:
        """A node with several outputs. `domain` may be among the attributes."""
        name = f"{op_type}_{len(self.graph.node)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        self.graph.node.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def model(self, *outputs: str) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self._opset)]
        if any(node.domain for node in self.graph.node):
            opsets.append(helper.make_opsetid(CONTRIB, 1))
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=10)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        return model
