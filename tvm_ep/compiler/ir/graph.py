"""Tensors, the steps that write them, and the graph that is being built."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeVar

import numpy as np

from tvm_ep.compiler.ir.assumptions import Assumptions, UnsupportedError
from tvm_ep.compiler.ir.computation import Computation
from tvm_ep.compiler.ir.expr import Expr, Load, accumulator, node
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, Symbol, product, ravel
from tvm_ep.compiler.ir.term import find, parts, rewrite
from tvm_ep.compiler.settings import Settings
from tvm_ep.runtime.host.lock import computed_once
from tvm_ep.runtime.program.program import Fault
from tvm_ep.runtime.program.recipe import Array, Recipe

T = TypeVar("T")

MOST_ELEMENTS = 1 << 56
"""No memory holds more, and offsets up to here cannot overflow."""


@dataclass(frozen=True)
class Derivation:
    """How a tensor was made from others, for a pass that looks through it."""

    operation: str  # a `Recipe`'s; or "dequantise", or "select", whose argument makes it anew
    operands: tuple[Tensor, ...]
    argument: tuple[Any, ...] = ()


class Tensor:
    """`tensor[i, j]` is the expression for one element."""

    def __init__(self, shape: Sequence[Size], dtype: str, name: str = "") -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.name = name
        self.order: tuple[int, ...] | None = None  # its axes in memory, outermost first
        self.content: Array | None = None  # its elements as numbers or sizes, if small and known
        self.recipe: Recipe | None = None  # how to make it at load, if only weights go into it
        self.derivation: Derivation | None = None
        self.unrounded: Tensor | None = None  # the float32 result that this float16 one rounds
        self.texts: tuple[str, ...] = ()  # of an output of strings, whose elements number these
        self.is_weight = False  # whether it is made that way, and no step writes it
        if isinstance(self.size, int) and self.size > MOST_ELEMENTS:
            raise UnsupportedError(f"a tensor of {self.size} elements is too large")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @computed_once
    def size(self) -> Size:
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape of a tensor that `is_static`, as plain integers."""
        assert self.is_static
        return tuple(size for size in self.shape if isinstance(size, int))

    def source(self, operation: str) -> Tensor | None:
        """The one tensor from which that operation made it, if it did."""
        derivation = self.derivation
        return derivation.operands[0] if derivation and derivation.operation == operation else None

    def __getitem__(self, index: Size | Sequence[Size]) -> Expr:
        index = index if isinstance(index, Sequence) else (index,)
        pairs = zip(index, self.shape, strict=True)
        return node(Load, self.dtype, self, tuple(0 if size == 1 else i for i, size in pairs))

    def offset(self, index: Sequence[Size]) -> Size:
        order = self.order or range(self.rank)
        return ravel([index[axis] for axis in order], [self.shape[axis] for axis in order])

    def __repr__(self) -> str:
        return f"{self.name or f't{id(self) % 99991}'}:{self.dtype}{list(self.shape)}"


def weight(recipe: Recipe) -> Tensor:
    tensor = Tensor(recipe.shape, recipe.dtype)
    tensor.recipe, tensor.is_weight = recipe, True
    return tensor


def loads(value: Any) -> list[Load]:
    return find(Load, value)


def redirect_loads(value: T, elements: Mapping[Tensor, Callable[[Shape], Expr]]) -> T:
    """Replaces each load of these tensors with what that tensor's function gives for its index."""

    def replace(term: Any, visit: Callable[[Any], Any]) -> Expr | None:
        if isinstance(term, Load) and term.tensor in elements:
            return elements[term.tensor](visit(term.index))
        return None

    return rewrite(value, replace)


@dataclass(frozen=True)
class TensorOperation(Computation):
    """A computation on whole tensors, which are its fields. `store` only names its result.

    A backend or a pass replaces it with steps over indices.
    """

    @staticmethod
    def into(result: Tensor) -> tuple[Expr, Expr]:
        """The first two fields of one that makes this tensor."""
        return result[[0] * result.rank], accumulator(result.dtype)


def _tensors_in(field: object) -> list[Tensor]:
    if isinstance(field, Tensor):
        return [field]
    return [tensor for part in parts(field) for tensor in _tensors_in(part)]


WHILE: Final = "while"
Side = bool | Literal["while"]

Branch = tuple[tuple[Tensor, Side], ...]
"""The conditions of the enclosing `If` nodes, outermost first, and the value each must have.

`Graph.status` is a condition too, which is true once the run has a fault. After the passes, a
loop's steps have its condition with `WHILE`: they run again and again while it holds.
"""


@dataclass(frozen=True, eq=False)
class Step:
    computation: Computation
    nodes: tuple[str, ...]  # the ONNX nodes that it computes
    branch: Branch = ()
    # Of a step that only rearranges a tensor: where the element at an index of that tensor lands.
    inverse: Callable[[Sequence[Size]], Shape] | None = None
    # A backend's. The passes only carry it along, and keep the tensors that it reads in memory.
    schedule: Any = None
    workload: str = ""  # the key of its tuning record, or of that of the kernel that it serves

    @computed_once
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(Load.of(store).tensor for store in self.computation.stores)

    @computed_once
    def reads(self) -> tuple[Tensor, ...]:
        used = [load.tensor for load in loads((self.computation, self.schedule))]
        used += [flag for flag, _ in self.branch]
        if isinstance(self.computation, TensorOperation):
            used += _tensors_in(self.computation)
        return tuple(tensor for tensor in dict.fromkeys(used) if tensor not in self.writes)


@dataclass(eq=False)
class Graph:
    """Steps in the order in which they run. Lowering appends to it; passes replace its steps."""

    sizes: Assumptions
    settings: Settings = field(default_factory=Settings)
    steps: list[Step] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    # Outputs, and the input whose memory each may share.
    in_place: dict[Tensor, Tensor] = field(default_factory=dict)
    # Sizes that a run's plan reads from a weight, so that code does not depend on them.
    sizes_in_weights: dict[Symbol, Expr] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    # The run's table. A step that writes it reports a fault, and so is never dead.
    status: Tensor = field(default_factory=lambda: Tensor((3,), "int64", "status"))
    # What a new step is attributed to.
    nodes: tuple[str, ...] = ()
    branch: Branch = ()
    workload: str = ""
    remarks: list[str] = field(default_factory=list)  # for the report
    # What the backend has chosen among, by workload and then by knob.
    candidates: dict[str, dict[str, tuple[int, ...]]] = field(default_factory=dict)
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def add(self, computation: Computation, schedule: Any = None) -> None:
        self.steps.append(Step(computation, self.nodes, self.branch, None, schedule, self.workload))

    def nested(self, inputs: list[Tensor]) -> Graph:
        """An empty graph for a loop's steps. It shares this one's sizes, faults and remarks."""
        return dataclasses.replace(
            self, steps=[], inputs=inputs, outputs=[], in_place={}, branch=(), _made={}
        )

    def define(self, result: Tensor, make: Callable[[T], Tensor], argument: T) -> None:
        """Adds the steps of `make(argument)`, which write `result` in place of what it returns."""
        first = len(self.steps)
        made = make(argument)
        renamed = {made: result.__getitem__}
        added = self.steps[first:]
        if not any(made in step.writes for step in added):  # it was there before
            index = tuple(0 if size == 1 else Axis(size) for size in result.shape)
            axes = tuple(axis for axis in index if isinstance(axis, Axis))
            self.add(Loops(result[index], made[index], axes))
        self.steps[first:] = [
            dataclasses.replace(step, computation=redirect_loads(step.computation, renamed))
            if made in step.writes
            else step
            for step in added
        ]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What was made under this key before, in the same branch, or else what `make` gives."""
        if (key, self.branch) not in self._made:
            self._made[key, self.branch] = make()
        return self._made[key, self.branch]

    def stored_as(self, matrices: Tensor) -> str:
        """The type in which a matrix product's right-hand side is packed."""
        is_float_weight = matrices.recipe is not None and matrices.dtype == "float32"
        return self.settings.weight_dtype if is_float_weight else matrices.dtype

    @property
    def pinned(self) -> set[Tensor]:
        """The tensors that must be in memory, whoever else reads them."""
        flags = (flag for step in self.steps for flag, _ in step.branch)
        return {*self.outputs, *flags, self.status}

    def replace(self, replacements: Mapping[Step, Step | None]) -> None:
        """Puts other steps in the place of some. None removes one."""
        steps = (replacements.get(step, step) for step in self.steps)
        self.steps = [step for step in steps if step is not None]

    def rebuilding(self) -> Iterator[Step]:
        """Takes the steps out and yields them in turn, for a pass that adds each one back."""
        steps, self.steps = self.steps, []
        for step in steps:
            self.nodes, self.branch, self.workload = step.nodes, step.branch, step.workload
            self.sizes.is_reached = None if step.branch else 1
            yield step

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def __str__(self) -> str:
        lines = (f"{list(s.nodes)}\n    {s.computation}\n    {s.schedule}" for s in self.steps)
        return "\n".join(lines)


_current: ContextVar[Graph] = ContextVar("graph")


def current() -> Graph:
    return _current.get()


def sizes() -> Assumptions:
    return _current.get().sizes
