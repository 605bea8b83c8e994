"""The kernel of a tree ensemble. Its code serves any forest, and chooses its way in each run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.target import current_target
from tvm_ep.compiler.cpu.trees.lanes import TreesInLanes, byte_shuffle
from tvm_ep.compiler.cpu.trees.masks import Masks
from tvm_ep.compiler.cpu.trees.tables import Tables
from tvm_ep.compiler.cpu.trees.walks import Walks
from tvm_ep.compiler.ir.expr import below, where
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum
from tvm_ep.compiler.ir.trees import TreeEnsemble
from tvm_ep.runtime.program.trees.layout import Header

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_STEP = 64  # in multiply-adds


@dataclass(frozen=True)
class MasksOrWalks(Schedule[TreeEnsemble]):
    """Tasks share the rows, or the trees if the rows are too few. The bits are the same."""

    strategy = "masks or walks"

    def work(self, ensemble: TreeEnsemble) -> Size:
        forest = ensemble.forest
        return ensemble.row.extent * (forest.steps + forest.probes) * _COST_OF_A_STEP

    def emit(self, code: CodeWriter, ensemble: TreeEnsemble) -> None:
        tables, rows = Tables(code, ensemble), ensemble.row.extent
        shuffle = byte_shuffle(current_target())  # without one, a lone row is always walked
        masks, lanes = Masks(tables), TreesInLanes(tables, shuffle)
        walks, steps = Walks(tables, masks.block), tables.count(Header.STEPS)
        row_steps = ensemble.forest.steps if shuffle else steps
        is_walked = ~below(row_steps, steps)
        with code.when(is_walked & below(0, rows) & below(rows, code.tasks)):
            _share_trees(code, tables, walks)
        with code.otherwise(), _own_blocks(code, rows, masks.block) as (first, count):
            tables.clear_results(first, count)
            with code.when(masks.are_faster(count * row_steps)):
                masks.add_votes(first, count)
            with code.otherwise():
                with code.when(is_walked):
                    walks.find_leaves((first, count), (0, ensemble.forest.trees), keep=False)
                if shuffle:
                    with code.otherwise(), code.loop(count, first) as row:
                        lanes.add_votes(row)


@contextlib.contextmanager
def _own_blocks(code: CodeWriter, rows: Size, block: int) -> Iterator[tuple[Size, Size]]:
    """Loops over this task's blocks of rows, as a start and a length. Of many, each is full."""
    unit = code.integer(where(below(rows, code.tasks * block), 1, block))
    # Each piece would leave a block part empty.
    code.pieces = code.integer(where(below(unit, block), 1, code.pieces))
    with code.shared([], ceildiv(rows, unit), split_runs=True) as (_, start, length):
        end = code.index(minimum((start + length) * unit, rows))
        with code.loop(ceildiv(end - start * unit, block)) as number:
            first = code.index(start * unit + number * block)
            yield first, code.index(minimum(end - first, block))


def _share_trees(code: CodeWriter, tables: Tables, walks: Walks) -> None:
    """In the first round the tasks find the leaves, and in the second one adds up their votes."""
    rows, trees = (0, tables.ensemble.row.extent), tables.forest.trees
    code.ask_for_rounds(2, 1)
    with code.when(below(code.round, 1)):
        walks.find_leaves(rows, code.share(trees), keep=True)
    with code.otherwise():
        tables.clear_results(*rows)
        with code.loop(code.tasks) as task:
            first, end = (code.index(trees * (task + i) // code.tasks) for i in (0, 1))
            walks.add_votes(rows, (first, end - first), code.in_other_scratch(task, walks.leaves))
