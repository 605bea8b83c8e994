"""However a size is simplified, it stands for the same integer."""

import itertools
import operator

from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.fuzz.scale import examples
from tests.compiler.ir.evaluation import M, N, evaluate
from tvm_ep.compiler.ir import sizes
from tvm_ep.compiler.ir.expr import Constant, below
from tvm_ep.compiler.ir.sizes import Axis, Symbol
from tvm_ep.compiler.ir.tensors import regroup

SIGNED = Symbol("s", signed=True)
ROW, LANE = Axis(N), Axis(4)
ATOMS = (N, M, SIGNED, ROW, LANE)


@st.composite
def assignments(draw):
    n = draw(st.integers(1, 12))
    limits = {M: (0, 12), SIGNED: (-12, 12), ROW: (0, n - 1), LANE: (0, 3)}
    return {N: n} | {atom: draw(st.integers(*ends)) for atom, ends in limits.items()}


ON_SIZES = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.floordiv: sizes.floordiv,
    operator.mod: operator.mod,
    min: sizes.minimum,
    max: sizes.maximum,
}
trees = st.recursive(
    st.sampled_from(ATOMS) | st.sampled_from((0, 1, 2, 3, 4, 6, 8, 16, -1, -3)),
    lambda inner: st.tuples(st.sampled_from(list(ON_SIZES)), inner, inner),
    max_leaves=10,
)


def build(tree, values):
    """The tree as a size, and as the integer that Python computes."""
    if not isinstance(tree, tuple):
        return tree, values.get(tree, tree)
    function, *operands = tree
    (a, x), (b, y) = (build(operand, values) for operand in operands)
    if function in (operator.floordiv, operator.mod) and y <= 0:
        return a, x
    return ON_SIZES[function](a, b), function(x, y)


@examples(400)
@given(trees, assignments())
def test_a_simplified_size_has_the_value_of_the_expression(tree, values):
    size, expected = build(tree, values)
    assert evaluate(size, values) == expected


@examples(400)
@given(trees, assignments())
def test_what_is_proved_of_a_size_is_true(tree, values):
    size, value = build(tree, values)
    low, high = sizes.bounds(size)
    assert low <= value <= high
    assert value >= 0 or not sizes.never_negative(size)
    test = below(size, 0)
    is_below = test.value if isinstance(test, Constant) else evaluate(test.size, values) < 0
    assert is_below == (value < 0)


@examples(200)
@given(trees, assignments())
def test_a_stride_is_the_step_between_neighbours(tree, values):
    size, _ = build(tree, values)
    step = sizes.stride(size, LANE)
    if step is not None:
        first, second = (evaluate(size, values | {LANE: i}) for i in (0, 1))
        assert second - first == evaluate(step, values)


@examples(40)
@given(st.lists(st.sampled_from((1, 2, 3, N, M, N + 1)), min_size=1, max_size=4), st.data())
def test_a_reshape_keeps_the_order_of_the_elements(factors, data):
    def grouped(order):
        cuts = sorted(data.draw(st.lists(st.integers(0, len(order)), max_size=2)))
        return [sizes.product(order[a:b]) for a, b in itertools.pairwise([0, *cuts, len(order)])]

    old, new = grouped(factors), grouped(data.draw(st.permutations(factors)))
    index, values = [Axis(size) for size in old], {N: 2, M: 3}
    moved = regroup(index, old, new)
    before, after = (
        itertools.product(*(range(evaluate(size, values)) for size in shape))
        for shape in (old, new)
    )
    for source, expected in zip(before, after, strict=True):
        at = values | dict(zip(index, source, strict=True))
        assert tuple(evaluate(i, at) for i in moved) == expected


def test_splitting_an_index_and_joining_it_again_cancels():
    shape, flat = (N, 12, M), Axis(N * 12 * M)
    assert sizes.ravel(sizes.unravel(flat, shape), shape) is flat
