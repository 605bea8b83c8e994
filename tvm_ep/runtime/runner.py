"""An entry that is ready to run: its code, its packed weights, and its callers' arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm_ffi

from tvm_ep.runtime.library import Library
from tvm_ep.runtime.program import Entry, Port, Slot
from tvm_ep.runtime.recipe import Array


@dataclass(frozen=True, eq=False)
class Runner:
    """All that one run at a time needs, for the graph executor and the VM alike.

    The tensors of the arena, the inputs and the outputs are placeholders. The caller points them at
    each run's memory, so a run copies no input and makes no object.
    """

    plan: tvm_ffi.Function
    main: tvm_ffi.Function
    plan_arguments: tvm_ffi.Array = field(repr=False)
    main_arguments: tvm_ffi.Array = field(repr=False)
    table: Array


class Variant:
    """One entry, and a runner for each run of it that was ever concurrent."""

    def __init__(
        self, library: Library, entry: Entry, weights: Sequence[Array], tasks: int
    ) -> None:
        self.entry = entry
        self.weights = weights
        self.runners: list[Runner] = []
        self._weight_tensors = [_tensor(array) for array in weights]
        self._library = library
        self._tasks = tasks

    def add_runner(self) -> Runner:
        table = np.zeros(self.entry.table_size, np.int64)
        table[Slot.TASKS] = self._tasks
        arena = _tensor(np.empty(1, np.uint8))
        inputs = [_placeholder(port) for port in self.entry.inputs]
        outputs = [_placeholder(port) for port in self.entry.outputs]
        runner = Runner(
            self._library.plan(self.entry),
            self._library.main(self.entry),
            tvm_ffi.Array([_tensor(table), *inputs]),
            tvm_ffi.Array([_tensor(table), arena, *inputs, *self._weight_tensors, *outputs]),
            table,
        )
        self.runners.append(runner)
        return runner


def _placeholder(port: Port) -> tvm_ffi.Tensor:
    return _tensor(np.empty((1,) * port.rank, port.dtype))


def _tensor(array: Array) -> tvm_ffi.Tensor:
    if array.dtype.isbuiltin != 1:  # NumPy cannot export bfloat16, and kernels do not look
        array = array.view(f"u{array.itemsize}")
    return tvm_ffi.from_dlpack(array)
