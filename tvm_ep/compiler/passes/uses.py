"""Who writes and who reads each tensor."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tvm_ep.compiler.ir.expr import Expr, Load
from tvm_ep.compiler.ir.graph import Graph, Step, Tensor
from tvm_ep.compiler.ir.loops import Loops
from tvm_ep.compiler.ir.sizes import Axis, Size, SizeFunction
from tvm_ep.compiler.ir.term import find, substitute

MOST_OPERATIONS = 160
"""A limit on a fused kernel, which keeps compile time linear, and the recursion shallow."""

MOST_DIVISIONS = 8
"""The divisions that the indices of one fused tensor may hold."""


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.pinned = graph.pinned
        self.position = {step: number for number, step in enumerate(graph.steps)}
        self.readers: dict[Tensor, list[Step]] = defaultdict(list)
        self.writers: dict[Tensor, list[Step]] = defaultdict(list)
        for step in graph.steps:
            for tensor in step.reads:
                self.readers[tensor].append(step)
            for tensor in step.writes:
                self.writers[tensor].append(step)

    def is_definition(self, step: Step) -> bool:
        """Whether the step alone says what each element of its tensor is."""
        return isinstance(step.computation, Loops) and len(self.writers[step.writes[0]]) == 1

    def writes_alone(self, step: Step) -> bool:
        """Whether any other step that writes its tensor is on the other side of a branch."""
        opposites = {(flag, not side) for flag, side in step.branch if isinstance(side, bool)}
        others = (other for other in self.writers[step.writes[0]] if other is not step)
        return all(not opposites.isdisjoint(other.branch) for other in others)

    def only_reader(self, step: Step) -> Step | None:
        """The one step, in the same branch, that needs what this one writes."""
        readers = self.readers[step.writes[0]]
        is_alone = len(readers) == 1 and step.writes[0] not in self.pinned
        return readers[0] if is_alone and readers[0].branch == step.branch else None


def value_at(step: Step, index: Sequence[Size]) -> Expr:
    """What a definition gives the element at an index."""
    pairs = zip(step.computation.result_index, index, strict=True)
    return substitute(
        step.computation.value, {axis: i for axis, i in pairs if isinstance(axis, Axis)}
    )


def count_operations(value: Any) -> int:
    return len(find(Expr, value))


def count_divisions(value: Any) -> int:
    """The divisions in a value's indices, which multiply along a chain of reshapes."""
    return sum(bool(term.axes) for term in find(SizeFunction, value))


def is_rearrangement(value: Expr) -> bool:
    """Whether a value is just another tensor's element, at an index that is cheap to compute."""
    is_lone_load = isinstance(value, Load) and count_operations(value) == 1
    return is_lone_load and count_divisions(value) <= MOST_DIVISIONS


def joined(*steps: Step) -> tuple[str, ...]:
    """The nodes that a fusion of these steps stands for."""
    return tuple(dict.fromkeys(name for step in steps for name in step.nodes))
