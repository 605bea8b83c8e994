"""A fused node: its variants, and the answers to the shim's rare questions during a run."""

import ctypes
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from tvm_ep.build.builder import Builder
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import CompileError, InvalidInputError, TvmEpError
from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim, values
from tvm_ep.provider.ort_api import Handle
from tvm_ep.runtime.host.lock import ProcessLock, computed_once
from tvm_ep.runtime.loading import library, wire
from tvm_ep.runtime.program.program import MOST_VARIANTS, Entry, Program
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.digest import digest
from tvm_ep.runtime.weights.weights import Weight, pack

logger = logging.getLogger(__name__)

_REFUSALS_REMEMBERED = 1024
_MAX_SHAPING_INTEGERS = 64
_MAX_SHAPING_FLOATS = 16


class LoadedProgram:
    """A program, loaded when first needed: an export for another CPU never loads it."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program = program
        self.settings = settings

    @computed_once
    def image(self) -> library.Image:
        library.require_runnable(self.program.architecture, self.program.cpu_features)
        return library.Image(self.program.image)


@dataclass(frozen=True)
class Code:
    """One entry of a program."""

    loaded: LoadedProgram
    entry: Entry
    packed: Sequence[Array] = ()  # its weights, if they lie in a context model

    @property
    def program(self) -> Program:
        return self.loaded.program


@dataclass(frozen=True)
class Compiled:
    """A partition and its first variants, from the compiler, the cache or a context model alike."""

    model: onnx.ModelProto
    weights: Mapping[str, Weight]
    late_weights: tuple[str, ...]  # those that stay with ORT, and show only in a run
    codes: tuple[Code, ...]

    @property
    def entry(self) -> Entry:
        return self.codes[0].entry

    @property
    def settings(self) -> Settings:
        return self.codes[0].loaded.settings


@dataclass(frozen=True)
class Socket:
    """An input or output of ORT's node. An output that nothing reads has the index -1."""

    index: int = -1
    label: str = ""  # its name in ORT's graph


@dataclass(frozen=True)
class FusedNode:
    """ORT's node for a partition. Its inputs and outputs go by their names in the partition."""

    name: str
    inputs: Mapping[str, Socket]
    outputs: Mapping[str, Socket]

    @classmethod
    def read(cls, node: Handle) -> "FusedNode":
        inputs, outputs = (
            {name: Socket(index, name) for index, name in enumerate(map(values.name_of, infos))}
            for infos in (api.handles(f"Node_Get{kind}", node) for kind in ("Inputs", "Outputs"))
        )
        return cls(api.text("Node_GetName", node), inputs, outputs)


@dataclass(frozen=True)
class Shared:
    """What the partitions of a session have in common."""

    native: shim.NativeProvider
    builder: Builder


@dataclass
class Variant:
    """Keeps alive all that the shim's variant points to."""

    code: Code
    weights: Sequence[Array]
    description: bytes = b""
    signature: str = ""  # of the inputs that it was compiled for
    vms: list[object] = field(default_factory=list)


class Partition:
    """One of ORT's fused nodes. The shim runs it, and asks here for whatever it lacks."""

    def __init__(
        self, number: int, compiled: Compiled, fused: FusedNode, shared: Shared, node: Handle = 0
    ) -> None:
        """`node` is given if the shim has loaded the partition's codes by itself."""
        self.compiled = compiled
        self.fused = fused
        self.variants: dict[int, Variant] = {}  # numbered as they were added
        self._shared = shared
        self._lock = ProcessLock()
        self._refusals: dict[str, tuple[type[TvmEpError], str]] = {}
        self.node = node or self._new_node(number)
        for index, code in enumerate(compiled.codes if node else ()):
            self.variants[index] = Variant(code, code.packed)

    def prepare(self) -> None:
        """Loads the code now, and not in the first run, so that its errors come early."""
        for code in self.compiled.codes[len(self.variants) :]:
            self._install(code)

    def add_variant(self, added: int, context: Handle) -> None:
        """Adds a variant for a run's inputs, which fitted none when that many had been added."""
        with self._lock:
            if added < shim.variants_added(self.node):
                return  # another thread was here first
            if added < len(self.compiled.codes):
                self._install(self.compiled.codes[added])
            else:
                self._specialise(added, context)

    def equip_runner(self, number: int, context: Handle, weights_at: int, vm_at: int) -> None:
        """Gives a variant's new runner what only Python can make: late weights, and a VM."""
        variant, compiled = self.variants[number], self.compiled
        if compiled.late_weights:
            with self._lock:
                if not variant.weights:
                    late = {
                        name: self._late_weight(name, context) for name in compiled.late_weights
                    }
                    variant.weights = pack(variant.code.entry.weights, compiled.weights, late)
            arguments = api.array_at(weights_at, 2 * len(variant.weights))  # data and shape in turn
            arguments[::2] = [array.ctypes.data for array in variant.weights]
        if variant.code.program.bytecode:
            variant.vms.append(vm := library.new_vm(variant.code.program, variant.code.entry))
            api.array_at(vm_at, 2)[:] = vm.addresses

    def latest_run(self) -> tuple[Entry, Array | None]:
        """The variant that ran last and its table; before any run, the first variant."""
        with self._lock:
            number = ctypes.c_int64()
            if not (arguments := shim.latest_run(self.node, ctypes.byref(number))):
                return self.compiled.entry, None
            entry = self.variants[number.value].code.entry
            return entry, np.array((ctypes.c_int64 * entry.table_size).from_address(arguments[0]))

    def _new_node(self, number: int) -> Handle:
        inputs = [self.fused.inputs[port.name].index for port in self.compiled.entry.inputs]
        outputs = [self.fused.outputs[port.name].index for port in self.compiled.entry.outputs]
        indexes = api.array(inputs + outputs, ctypes.c_int64)
        counts = len(inputs), len(outputs)
        node = shim.new_node(self._shared.native.handle, number, *counts, indexes, len(indexes))
        if not node:
            raise MemoryError
        return node

    def _install(self, code: Code, signature: str = "") -> None:
        image, are_late = code.loaded.image, bool(self.compiled.late_weights)
        weights = [] if are_late else pack(code.entry.weights, self.compiled.weights, {})
        description = wire.describe(code.entry, code.program)
        number = shim.variants_added(self.node)
        addresses = None if are_late else api.array([array.ctypes.data for array in weights])
        needs_python = are_late or bool(code.program.bytecode)
        # Ours first: a run may use it at once, and a signal or a fork may come at any point.
        self.variants[number] = Variant(code, weights, description, signature)
        arguments = description, len(description), image.native, addresses, needs_python
        if not shim.add_variant(self.node, *arguments, ctypes.byref(evicted := ctypes.c_int64(-1))):
            raise TvmEpError("there is no room for another variant")
        if gone := self.variants.pop(evicted.value, None):
            self._refusals.pop(gone.signature, None)
        if number == MOST_VARIANTS:
            logger.warning(
                "a partition has needed more than %d variants, so from now on each new one evicts "
                "the one that ran longest ago; pad its inputs to fewer shapes, or leave the nodes "
                "whose code depends on them to ORT with exclude_ops",
                MOST_VARIANTS,
            )

    def _specialise(self, number: int, context: Handle) -> None:
        inputs = self._inputs(context)
        signature = _signature(list(inputs.values()))
        if signature in self._refusals:
            kind, message = self._refusals[signature]
            raise kind(message)

        example = {name: array.copy() for name, array in inputs.items()}
        model, settings = self.compiled.model, self.compiled.settings
        shapes = ", ".join(f"{name}: {list(array.shape)}" for name, array in inputs.items())
        shapes = f" (with the shapes {shapes})"
        # Past the limit the cache goes by the inputs, so that an evicted variant is found again.
        label = number if number < MOST_VARIANTS else signature
        try:
            program, is_new = self._shared.builder.variant(model, settings, label, example)
        except InvalidInputError as error:
            self._refuse(signature, InvalidInputError, f"{error}{shapes}")
            raise InvalidInputError(f"{error}{shapes}") from error
        code = Code(LoadedProgram(program, settings), program.entries[0])
        self._install(code, signature)
        if is_new or label == signature:  # should these inputs come again, compiling would not help
            self._refuse(signature, CompileError, f"a variant fails its own guards{shapes}")

    def _refuse(self, signature: str, kind: type[TvmEpError], message: str) -> None:
        if len(self._refusals) >= _REFUSALS_REMEMBERED:
            del self._refusals[next(iter(self._refusals))]
        self._refusals[signature] = kind, message

    def _late_weight(self, name: str, context: Handle) -> Weight:
        value = api.get("KernelContext_GetInput", context, self.fused.inputs[name].index)
        declared = next(each for each in self.compiled.model.graph.initializer if each.name == name)
        given, expected = (
            f"{onnx.helper.tensor_dtype_to_np_dtype(each.data_type)}{list(each.dims)}"
            for each in (values.header(value), declared)
        )
        if given != expected:
            raise InvalidInputError(
                f"add_initializer gave {given} for {name!r}, which the model has as {expected}"
            )
        return Weight.of(name, values.view(value))

    def _input(self, name: str, context: Handle) -> Array:
        return values.view(
            api.get("KernelContext_GetInput", context, self.fused.inputs[name].index)
        )

    def _inputs(self, context: Handle) -> dict[str, Array]:
        return {port.name: self._input(port.name, context) for port in self.compiled.entry.inputs}


def _signature(inputs: Sequence[Array]) -> str:
    """All that the compiler can learn from an example: shapes, and values that may be shapes."""
    return digest(repr([(each.shape, _may_shape_code(each) and each.tobytes()) for each in inputs]))


def _may_shape_code(array: Array) -> bool:
    if np.issubdtype(array.dtype, np.floating):
        return array.ndim <= 1 and array.size <= _MAX_SHAPING_FLOATS
    return array.size <= _MAX_SHAPING_INTEGERS
