"""A small random graph under construction, with its inputs for several runs.

ORT's CPU provider runs each node as it is added. That gives the node's shapes, and rejects the
nodes that are invalid, so a generator need only be valid most of the time.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.support import IR_VERSION, cpu_session

RUNS = 3
_MOST_ELEMENTS = 100_000
_AWKWARD_SIZES = (7, 15, 16, 17, 31, 33, 65)  # around the widths of vectors and tiles
QUIET = onnxruntime.RunOptions()
QUIET.log_severity_level = 4


class RejectedError(Exception):
    """The generator made something that is invalid, or that ORT does not run."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple  # in each run

    @property
    def dtype(self):
        return self.arrays[0].dtype.name

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """A size is an array, of its value in each run."""
        return list(np.array([array.shape for array in self.arrays], int).T)


def per_run(size):
    return np.broadcast_to(size, RUNS)


def is_fixed(size):
    return len(set(per_run(size))) == 1


def fixed(size):
    if not is_fixed(size):
        raise RejectedError("this size must be the same in every run")
    return int(per_run(size)[0])


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Sketch:
    def __init__(self, rng, opset, prefix, is_symbolic):
        self.rng, self.opset, self.prefix = rng, opset, prefix
        self.is_symbolic = is_symbolic
        self.graph = onnx.GraphProto(name="sketch")
        self.feeds = [{} for _ in range(RUNS)]
        self.results = []  # every node's
        self._names = 0

    # Choices

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def integer(self, low, high):
        """Both ends included."""
        return int(self.rng.integers(low, max(low, high) + 1))

    def integers(self, count, low, high):
        return [self.integer(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def sometimes(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.rng.permutation(rank)[: self.integer(least, rank)]
        return [int(axis) - rank * self.chance(0.3) for axis in chosen]

    def count(self, low=1, high=6):
        """A size that is the same in every run."""
        if self.chance(0.25):
            return max(low, self.pick(*_AWKWARD_SIZES))
        return self.integer(low, high)

    def size(self, low=0, high=6):
        """A size that may change from run to run."""

        def draw():
            return self.count(low if self.chance(0.3) else max(low, 1), high)

        changes = self.is_symbolic and self.chance()
        return np.array([draw() for _ in range(RUNS)] if changes else [draw()] * RUNS)

    def sizes(self, rank, low=0):
        return [self.size(low) for _ in range(rank)]

    # Tensors

    def numbers(self, shape, dtype, low=None, high=None):
        """Normal floats or small integers; or uniform ones, from `low` up to `high`."""
        if np.prod(shape) > _MOST_ELEMENTS:
            raise RejectedError("too large")
        kind = np.dtype(dtype).kind
        if kind == "b":
            values = self.rng.random(shape) < 0.5
        elif kind == "f" and low is None:
            values = self.rng.standard_normal(shape)
        elif kind == "f":
            values = self.rng.uniform(low, high, shape)
        elif low is None and np.dtype(dtype).itemsize == 1:
            values = self.rng.integers(0, 256, shape)
        elif low is None:
            values = self.rng.integers(0 if kind == "u" else -9, 10, shape)
        else:
            values = self.rng.integers(low, max(low + 1, high), shape)
        return np.asarray(values).astype(dtype)

    def input(self, shape, dtype="float32", low=None, high=None):
        def for_run(run):
            limits = (None if x is None else per_run(x)[run] for x in (low, high))
            return self.numbers([per_run(size)[run] for size in shape], dtype, *limits)

        return self.feed(map(for_run, range(RUNS)))

    def feed(self, arrays):
        value = Value(self.new_name(), tuple(arrays))
        dims = list(map(self._declare, value.shape))
        info = helper.make_tensor_value_info(value.name, type_code(value.dtype), dims)
        self.graph.input.append(info)
        for feeds, array in zip(self.feeds, value.arrays, strict=True):
            feeds[value.name] = array
        return value

    def _declare(self, size):
        if is_fixed(size):
            return fixed(size)
        return self.prefix + "_".join(map(str, size)) if self.chance(0.7) else None

    def constant(self, array):
        value = Value(self.new_name(), (np.asarray(array),) * RUNS)
        self.graph.initializer.append(numpy_helper.from_array(value.arrays[0], value.name))
        return value

    def operand(self, shape, dtype="float32", low=None, high=None):
        """Mostly a weight, if its shape allows."""
        if all(map(is_fixed, (*shape, low, high))) and self.chance(0.7):
            limits = (None if x is None else per_run(x)[0] for x in (low, high))
            return self.constant(self.numbers(list(map(fixed, shape)), dtype, *limits))
        return self.input(shape, dtype, low, high)

    def new_name(self):
        self._names += 1
        return f"{self.prefix}t{self._names}"

    # Nodes

    def add(self, op_type, *inputs, outputs=1, **named):
        """Adds a node. A keyword is an attribute or an input, whichever this opset makes it.

        Those that it does not know, and None, are left out.
        """
        if not onnx.defs.has(op_type, self.opset):
            raise RejectedError(f"opset {self.opset} has no {op_type}")
        schema = onnx.defs.get_schema(op_type, self.opset)
        later = [named.get(formal.name) for formal in schema.inputs[len(inputs) :]]
        names = ["" if each is None else self._as_value(each).name for each in (*inputs, *later)]
        while names and not names[-1]:
            names.pop()
        results = [self.new_name() for _ in range(outputs)]
        node = helper.make_node(op_type, names, results, results[0])
        for name, value in named.items():
            if name in schema.attributes and value is not None:
                kind = onnx.AttributeProto.AttributeType.Value(schema.attributes[name].type.name)
                node.attribute.append(helper.make_attribute(name, _plain(value), attr_type=kind))
        self.graph.node.append(node)
        try:
            values = self._run(results)
        except RejectedError:
            self.graph.node.pop()
            raise
        self.results += values
        return values[0] if outputs == 1 else values

    def _as_value(self, operand):
        """A list of sizes is a constant if it can be, and otherwise an input."""
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, list):
            return self.constant(operand)
        by_run = np.array(list(map(per_run, operand)), "int64").reshape(-1, RUNS).T.copy()
        return self.constant(by_run[0]) if all(map(is_fixed, operand)) else self.feed(by_run)

    def _run(self, names):
        try:
            session = cpu_session(self.model(names))
            runs = [session.run(None, feeds, QUIET) for feeds in self.feeds]
        except Exception as error:
            raise RejectedError(str(error)) from None
        if any(array.size > _MOST_ELEMENTS for run in runs for array in run):
            raise RejectedError("too large")
        return list(map(Value, names, zip(*runs, strict=True)))

    def model(self, outputs):
        graph = onnx.GraphProto()
        graph.CopyFrom(self.graph)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        imports = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def _plain(attribute):
    if isinstance(attribute, Value):
        raise RejectedError("an attribute cannot be computed")
    if isinstance(attribute, list):
        return [fixed(item) if isinstance(item, np.ndarray) else item for item in attribute]
    return attribute.tolist() if isinstance(attribute, np.ndarray | np.generic) else attribute
