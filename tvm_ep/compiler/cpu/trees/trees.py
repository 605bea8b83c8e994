"""The kernel of a tree ensemble. Its code serves any forest, and chooses its way in each run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.cpu.trees.masks import Masks
from tvm_ep.compiler.cpu.trees.tables import Tables
from tvm_ep.compiler.cpu.trees.walks import Walks
from tvm_ep.compiler.ir.expr import below, where
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum
from tvm_ep.compiler.ir.trees import TreeEnsemble

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_COST_OF_A_STEP = 32  # in multiply-adds


@dataclass(frozen=True)
class MasksOrWalks(Schedule[TreeEnsemble]):
    """Tasks share the rows, or the trees if the rows are too few. The bits are the same."""

    strategy = "masks or walks"

    def work(self, ensemble: TreeEnsemble) -> Size:
        forest = ensemble.forest
        return ensemble.row.extent * (forest.steps + forest.probes) * _COST_OF_A_STEP

    def emit(self, code: CodeWriter, ensemble: TreeEnsemble) -> None:
        tables, rows = Tables(code, ensemble), ensemble.row.extent
        masks = Masks(tables)
        walks = Walks(tables, masks.block)
        with code.when(below(rows, code.tasks)), code.when(below(0, rows)):
            _share_trees(code, tables, walks)
        with code.otherwise():
            _share_rows(code, tables, masks, walks)


def _share_rows(code: CodeWriter, tables: Tables, masks: Masks, walks: Walks) -> None:
    rows, block = tables.ensemble.row.extent, masks.block
    unit = code.integer(where(below(rows, 4 * code.tasks * block), 1, block))
    with code.shared([], ceildiv(rows, unit), split_runs=True) as (_, start, length):
        end = code.index(minimum((start + length) * unit, rows))
        with code.loop(ceildiv(end - start * unit, block)) as number:
            first = code.index(start * unit + number * block)
            count = code.index(minimum(end - first, block))
            tables.clear_results(first, count)
            with code.when(masks.are_faster(count)):
                masks.add_votes(first, count)
            with code.otherwise():
                walks.find_leaves((first, count), (0, tables.forest.trees), keep=False)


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
