"""A tree ensemble: each row goes down every tree, and the leaves' votes are combined."""

from dataclasses import dataclass

from tvm_ep.compiler.ir.computation import Computation, Row
from tvm_ep.compiler.ir.expr import accumulator
from tvm_ep.compiler.ir.graph import Tensor, current
from tvm_ep.compiler.ir.sizes import Axis, Size, Symbol
from tvm_ep.runtime.program.trees.layout import Header


@dataclass(frozen=True)
class PackedTrees:
    """A packed forest, and those of its sizes that a run's plan needs. They are read from it."""

    header: Row
    word: str
    votes_per_leaf: int
    is_sparse: bool  # it tests many columns, of which a row passes few
    trees: Size
    steps: Size  # what a lone row costs
    probes: Size
    ranks: Size

    @staticmethod
    def of(packed: Tensor, word: str, votes_per_leaf: int, is_sparse: bool) -> "PackedTrees":
        header = Tensor((len(Header),), packed.dtype)
        header.recipe, header.is_weight = packed.recipe, True
        fields = Header.TREES, Header.FEWEST_STEPS, Header.PROBES, Header.RANKS
        sizes = {Symbol(field.name.lower()): header[int(field)] for field in fields}
        current().sizes_in_weights.update(sizes)
        return PackedTrees(Row(header[0]), word, votes_per_leaf, is_sparse, *sizes)


@dataclass(frozen=True)
class TreeEnsemble(Computation):
    """Votes are combined in the order of the trees.

    A target that gets no vote is -0 for the kind "add", and NaN for "min" and "max".
    """

    x: Row
    forest: PackedTrees
    kind: str
    row: Axis
    target: Axis

    @property
    def nest(self) -> tuple[Axis, ...]:
        return self.row, self.target


def combined_votes(x: Tensor, forest: PackedTrees, targets: int, kind: str) -> Tensor:
    """The result for each row of a matrix and each target."""
    row, column, target = Axis(x.shape[0]), Axis(x.shape[1]), Axis(targets)
    result = Tensor((x.shape[0], targets), x.dtype)
    result.order = (0, 1)
    rows, store = Row(x[row, column], column), result[row, target]
    current().add(TreeEnsemble(store, accumulator(x.dtype), rows, forest, kind, row, target))
    return result
