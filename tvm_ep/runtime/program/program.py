"""A compiled model: what the compiler makes, and what the cache and EPContext models store.

Each `Entry` has two functions, `<symbol>_plan` and `<symbol>_main`. Both take the address of the
same array, which has the addresses of the data and of the shape of each of these in turn:

    table, arena, *inputs, *weights, *outputs

All are dense, and only the inputs need shapes. `plan` reads the inputs, checks the guards and fills
the table, an int64 vector laid out as `Slot` says. The caller must have checked the inputs' ranks.
`main` then runs the kernels. Neither raises: each leaves a number in `Slot.FAULT`. `plan` is always
in the image. So is the graph executor's `main`, while the VM's is in `Program.bytecode`.
"""

from dataclasses import dataclass
from enum import IntEnum

from tvm_ep.runtime.program.recipe import Recipe

ABI = 2
"""Stored code runs wherever this is the same. It covers the convention above, what `wire` encodes,
and the imports. native/loader/loader.h repeats it, and the next two."""

MOST_VARIANTS = 64
"""The variants that a partition keeps loaded. A new one evicts the one that ran longest ago."""

ALIGNMENT = 64
"""The alignment of the arena and of packed weights, in bytes. It is only for speed."""

FIRST_INPUT = 2
"""The position of the first input among an entry's arguments."""

MOST_TASKS = 256
"""Into which one kernel is split."""

COUNTER_BYTES = 64
"""From one task's counter of pieces to the next, so that each has a line of the cache to itself."""

TASK_FUNCTION = "tvm_ep_task"
"""The image's `task(call, task, counters, round)`, which runs one task of any of its kernels."""

VM_BUILTINS = ("tvm_ep_call", "tvm_ep_test")
"""The functions of the image that the bytecode calls."""


class Slot(IntEnum):
    """Positions in an entry's table."""

    TASKS = 0  # set by the caller: the most tasks that a kernel may have, at least 1
    FAULT = 1  # 0, or 1 + an index into `Entry.faults`
    FAULT_VALUE = 2  # the offending value, for a message with "{value}" in it
    ARENA_BYTES = 3
    LAYER_SCOPE_BYTES = 4  # the part of the arena that is kernels' scratch
    BYTES_WITHOUT_REUSE = 5
    OUTPUT_DIMS = 6  # each output's dimensions in turn; the slots after them are private


class CallField(IntEnum):
    """Positions in a call: the part of the table that `main` fills to start one kernel.

    It hands the call to the import `queue_kernel`. native/loader/launch.c does the rest.
    """

    KERNEL = 0
    TASKS = 1  # the most that it has scratch for, until the launch sets how many pay
    WORK = 2  # roughly, in multiply-adds
    TIMING = 3  # where to leave its nanoseconds, or 0
    PIECES = 4  # of each task's share; the launch sets it
    ROUNDS = 5  # how often its tasks are run. It is 1, unless the kernel sets it in the first round
    LATER_TASKS = 6  # how many of its tasks are run in the rounds after the first
    NEXT = 7  # the launch's own
    ARGUMENTS = 8  # the address of the scratch, its bytes for each task, and the kernel's own


@dataclass(frozen=True)
class Port:
    """An input or output of an entry. `dtype` is NumPy's name for the type."""

    name: str
    dtype: str
    rank: int
    texts: tuple[str, ...] = ()  # of an output of strings, for which kernels write int64 positions


@dataclass(frozen=True)
class Fault:
    """A check that can fail. A failed guard asks for another variant; the rest are bad input."""

    message: str
    is_guard: bool = False


@dataclass(frozen=True)
class Candidates:
    """The values that a knob can usefully take in one kernel."""

    knob: str
    values: tuple[int, ...]


@dataclass(frozen=True)
class KernelCall:
    """One step of an entry, for reports, profiles and the tuner."""

    symbol: str  # equal kernels share it
    nodes: tuple[str, ...]  # the ONNX nodes that it computes
    workload: str = ""  # its key in a tuning log, if it has knobs
    tuned: bool = False
    # In a program compiled for profiling, a run leaves nanoseconds, floating-point
    # operations and bytes touched in the three slots that start here.
    profile_slot: int | None = None
    candidates: tuple[Candidates, ...] = ()
    strategy: str = ""


@dataclass(frozen=True)
class Entry:
    """One partition, compiled under one set of guards."""

    symbol: str
    inputs: tuple[Port, ...]  # the partition's graph inputs, in order
    outputs: tuple[Port, ...]  # its graph outputs, in order
    weights: tuple[Recipe, ...]
    table_size: int
    faults: tuple[Fault, ...]
    calls: tuple[KernelCall, ...]
    # Pairs of an output's index and an input's, with each output in one pair at most. The caller
    # may give the two the very same memory. Kernels compare addresses, and are right either way.
    in_place: tuple[tuple[int, int], ...] = ()
    remarks: tuple[str, ...] = ()  # for the report


@dataclass(frozen=True)
class Program:
    """An image of machine code and the entries in it, one for each partition that was compiled."""

    image: bytes
    exports: tuple[tuple[str, int], ...]  # its functions, and their offsets in its code
    bytecode: bytes  # a Relax VM executable that calls the image; empty for the graph executor
    architecture: str
    cpu_features: tuple[str, ...]  # what the code needs, in the names of `host.cpu`
    entries: tuple[Entry, ...]
