"""A fused node: its variants, and the answers to the shim's rare questions during a run."""

import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tvm_ep.build.builder import Builder
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import CompileError, InvalidInputError, TvmEpError
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim, values
from tvm_ep.provider.ort_api import Handle
from tvm_ep.runtime.library import Library
from tvm_ep.runtime.lock import ProcessLock
from tvm_ep.runtime.program import Entry, Port, Program
from tvm_ep.runtime.recipe import Array
from tvm_ep.runtime.runner import Variant
from tvm_ep.runtime.weights import Weight, pack

_REFUSALS_REMEMBERED = 1024
_MAX_SHAPING_INTEGERS = 64
_MAX_SHAPING_FLOATS = 16


class LoadedProgram:
    """A program, loaded when first needed: an export for another CPU never loads it."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program = program
        self.settings = settings

    @functools.cached_property
    def library(self) -> Library:
        return Library(self.program, shim.PARALLEL_LAUNCH)


@dataclass(frozen=True)
class Compiled:
    """A partition and its first variant, from the compiler, the cache or a context model alike."""

    model: onnx.ModelProto
    weights: Mapping[str, Weight]
    late_weights: tuple[str, ...]  # those that stay with ORT, and show only in a run
    code: LoadedProgram
    entry: Entry


@dataclass(frozen=True)
class FusedNode:
    """ORT's node for a partition. Its inputs and outputs are in an order of ORT's choosing."""

    name: str
    inputs: Mapping[str, Handle]
    outputs: Mapping[str, Handle]

    @classmethod
    def read(cls, node: Handle) -> "FusedNode":
        inputs, outputs = (
            {values.name_of(info): info for info in api.handles(getter, node)}
            for getter in ("Node_GetInputs", "Node_GetOutputs")
        )
        return cls(api.text("Node_GetName", node), inputs, outputs)


@dataclass(frozen=True)
class Host:
    """What the partitions of a session have in common."""

    provider: Handle  # the shim's
    builder: Builder
    tasks: int
    zero_copy: bool


class Partition:
    def __init__(self, number: int, compiled: Compiled, fused: FusedNode, host: Host) -> None:
        self.name = fused.name
        self.compiled = compiled
        self.variants: list[Variant] = []
        self._host = host
        self._lock = ProcessLock()
        self._refusals: dict[object, tuple[type[TvmEpError], str]] = {}
        self._input_index = {name: index for index, name in enumerate(fused.inputs)}

        output_index = {name: index for index, name in enumerate(fused.outputs)}
        inputs = [_port(port, self._input_index) for port in compiled.entry.inputs]
        outputs = [_port(port, output_index) for port in compiled.entry.outputs]
        ports = api.array(inputs + outputs, shim.NativePort)
        self.node: Handle = shim.new_node(
            host.provider, number, host.zero_copy, len(inputs), len(outputs), ports
        )
        weakref.finalize(self, shim.free_node, self.node).atexit = False

    def prepare(self) -> None:
        """Does now whatever need not wait for a run, so that its errors come early."""
        library = self.compiled.code.library
        if not self.compiled.late_weights:
            self._install(library, self.compiled.entry, context=0)

    def add_variant(self, number: int, context: Handle) -> None:
        """The inputs fit none of the first `number` variants."""
        with self._lock:
            if number < len(self.variants):
                return  # another thread was here first
            if self.variants:
                self._specialise(context)
            else:
                self._install(self.compiled.code.library, self.compiled.entry, context)

    def add_runner(self, number: int, native_variant: Handle) -> None:
        """All of that variant's runners are busy."""
        runner = self.variants[number].add_runner()
        objects = runner.plan, runner.main, runner.plan_arguments, runner.main_arguments
        shim.add_runner(native_variant, *(each.__chandle__() for each in objects))

    def raise_fault(self, number: int, fault: int, value: int, context: Handle) -> None:
        """`context` is given for a fault of the plan, which is about the inputs' shapes."""
        message = self.variants[number].entry.faults[fault].describe(value)
        raise InvalidInputError(message + (self._describe_inputs(context) if context else ""))

    def raise_wrong_type(self, index: int, context: Handle) -> None:
        """ORT checks a run's inputs, but not what was given to `add_initializer`."""
        port = self.compiled.entry.inputs[index]
        given = values.header(self._input_value(port.name, context)).data_type
        raise InvalidInputError(
            f"{port.name!r} is {onnx.TensorProto.DataType.Name(given).lower()}, "
            f"and the model has it as {port.dtype}"
        )

    def latest_run(self) -> tuple[Entry, Array | None]:
        """The variant that ran last and its table; before any run, the first variant."""
        address = shim.latest_table(self.node)
        for variant in self.variants:
            for runner in variant.runners:
                if runner.table.ctypes.data == address:
                    return variant.entry, runner.table.copy()
        return self.compiled.entry, None

    def _install(self, library: Library, entry: Entry, context: Handle) -> None:
        late = {name: self._late_weight(name, context) for name in self.compiled.late_weights}
        weights = pack(entry.weights, self.compiled.weights, late)
        is_guard = api.array([fault.is_guard for fault in entry.faults], ctypes.c_bool)
        self.variants.append(Variant(library, entry, weights, self._host.tasks))
        pairs = dict(entry.in_place)
        in_place = api.array([pairs.get(i, -1) for i in range(len(entry.outputs))], ctypes.c_int)
        native_variant = shim.add_variant(self.node, in_place, is_guard, len(is_guard))
        self.add_runner(len(self.variants) - 1, native_variant)

    def _specialise(self, context: Handle) -> None:
        inputs = self._inputs(context)
        signature = _signature(list(inputs.values()))
        if signature in self._refusals:
            kind, message = self._refusals[signature]
            raise kind(message)

        example = {name: array.copy() for name, array in inputs.items()}
        model, settings = self.compiled.model, self.compiled.code.settings
        shapes = self._describe_inputs(context)
        try:
            program, is_new = self._host.builder.variant(
                model, settings, len(self.variants), example
            )
        except InvalidInputError as error:
            self._refuse(signature, InvalidInputError, f"{error}{shapes}")
            raise InvalidInputError(f"{error}{shapes}") from error
        self._install(Library(program, shim.PARALLEL_LAUNCH), program.entries[0], context)
        if is_new:  # should these inputs come here again, compiling once more would not help
            self._refuse(signature, CompileError, f"a variant fails its own guards{shapes}")

    def _refuse(self, signature: object, kind: type[TvmEpError], message: str) -> None:
        if len(self._refusals) >= _REFUSALS_REMEMBERED:
            del self._refusals[next(iter(self._refusals))]
        self._refusals[signature] = kind, message

    def _late_weight(self, name: str, context: Handle) -> Weight:
        array = self._input(name, context)
        declared = next(each for each in self.compiled.model.graph.initializer if each.name == name)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.data_type)
        if (array.shape, array.dtype) != (tuple(declared.dims), dtype):
            raise InvalidInputError(
                f"add_initializer gave {array.dtype}{list(array.shape)} for {name!r}, "
                f"which the model has as {dtype}{list(declared.dims)}"
            )
        return Weight.of(name, array)

    def _input_value(self, name: str, context: Handle) -> Handle:
        return api.get("KernelContext_GetInput", context, self._input_index[name])

    def _input(self, name: str, context: Handle) -> Array:
        return values.view(self._input_value(name, context))

    def _inputs(self, context: Handle) -> dict[str, Array]:
        return {port.name: self._input(port.name, context) for port in self.compiled.entry.inputs}

    def _describe_inputs(self, context: Handle) -> str:
        shapes = (f"{name}: {list(array.shape)}" for name, array in self._inputs(context).items())
        return f" (with the shapes {', '.join(shapes)})"


def _port(port: Port, ort_index: Mapping[str, int]) -> shim.NativePort:
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return shim.NativePort(ort_index[port.name], onnx_type)


def _signature(inputs: Sequence[Array]) -> object:
    """All that the compiler can learn from an example: shapes, and values that may be shapes."""
    return tuple((array.shape, _may_shape_code(array) and array.tobytes()) for array in inputs)


def _may_shape_code(array: Array) -> bool:
    if np.issubdtype(array.dtype, np.floating):
        return array.ndim <= 1 and array.size <= _MAX_SHAPING_FLOATS
    return array.size <= _MAX_SHAPING_INTEGERS
