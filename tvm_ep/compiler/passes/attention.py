"""Finds a product, a softmax and a product in a row, however their epilogues scale and mask."""

from tvm_ep.compiler.ir.attention import Attention, Softmax
from tvm_ep.compiler.ir.expr import TRUE, Expr
from tvm_ep.compiler.ir.graph import Graph, Step
from tvm_ep.compiler.ir.products import Product
from tvm_ep.compiler.ir.sizes import Axis, Size, ravel
from tvm_ep.compiler.ir.term import substitute
from tvm_ep.compiler.passes.uses import Uses, joined


def fuse_attention(graph: Graph) -> None:
    uses = Uses(graph)
    replaced: dict[Step, Step | None] = {}
    for first in graph.steps:
        middle = uses.only_reader(first) if first not in replaced else None
        last = uses.only_reader(middle) if middle else None
        if middle and last and last not in replaced and (kernel := _match(first, middle, last)):
            fused = Step(kernel, joined(first, middle, last), last.branch)
            if {*first.writes, *middle.writes}.isdisjoint(fused.reads):
                replaced |= {first: None, middle: None, last: fused}
    graph.replace(replaced)


def _is_plain(kernel: Product) -> bool:
    """Whether it multiplies two activations, with no taps and no padding."""
    is_weight = kernel.right.element.args[0].recipe is not None
    return (
        kernel.tap.extent == 1 and kernel.inside_input & kernel.is_stored is TRUE and not is_weight
    )


def _match(first: Step, middle: Step, last: Step) -> Attention | None:
    scores, weights, mix = first.computation, middle.computation, last.computation
    if not (
        isinstance(scores, Product) and isinstance(weights, Softmax) and isinstance(mix, Product)
    ):
        return None
    pairs = {scores.batch: mix.batch, scores.row: mix.row, scores.column: mix.depth}
    dtypes = {scores.left.element.dtype, weights.score.dtype, mix.left.element.dtype}
    if not (_is_plain(scores) and _is_plain(mix)) or len(dtypes) > 1:
        return None
    if any(ours.extent != theirs.extent for ours, theirs in pairs.items()):
        return None
    score_at: Expr = substitute(scores.store, pairs)
    row = ravel(score_at.args[1:-1], first.writes[0].shape[:-1])
    in_row: dict[Axis, Size] = {weights.row: row, weights.column: mix.depth}
    if not (
        _same_element(substitute(weights.score, in_row), score_at)
        and _same_element(substitute(weights.store, in_row), mix.left.element)
        and weights.column.extent == mix.depth.extent
    ):
        return None
    axes = mix.batch, mix.row, mix.depth, scores.depth, mix.column
    queries, keys, score = substitute((scores.left, scores.right.element, scores.value), pairs)
    functions = score, substitute(weights.value, in_row)
    return Attention(mix.store, mix.value, *axes, queries, keys, mix.right.element, *functions)


def _same_element(a: Expr, b: Expr) -> bool:
    tensor = a.args[0]
    if a.op != "load" or tensor is not b.args[0]:
        return False
    return ravel(a.args[1:], tensor.shape) == ravel(b.args[1:], tensor.shape)
