"""Random graphs, which put views, pointwise steps and reductions around the heavy kernels."""

import contextlib

import onnx
from onnx import helper

from tests.compiler.fuzz.operators import FAMILIES
from tests.compiler.fuzz.sketch import RejectedError

_LIGHT = ("elementwise",) * 4 + ("movement",) * 4 + ("reduction", "normalisation", "indexing")
_HEAVY = ("convolution",) * 2 + ("matmul",) * 2 + ("pooling", "attention", "resize", "recurrent")
_LARGEST = 50  # beyond it, a sine or a softmax would magnify rounding errors


def _step(s, x):
    family = FAMILIES[s.pick(*(_HEAVY if s.chance(0.3) else _LIGHT))]
    choices = [generator for generator in family if generator.is_smooth and generator.takes(x)]
    if not choices:
        raise RejectedError("no operator of the family takes it")
    y = s.pick(*choices).apply(s, x)
    if not all((abs(array) < _LARGEST).all() for array in y.arrays):
        raise RejectedError("its values are too large")
    return y


def _branches(s, x):
    """An If whose sides read values from outside. Its condition is an input, a size or data."""

    def side(*names):
        middle, result = s.new_name(), s.new_name()
        nodes = [
            helper.make_node(names[0], [x.name], [middle]),
            helper.make_node(names[1], [middle, x.name], [result]),
        ]
        return helper.make_graph(nodes, result, [], [onnx.ValueInfoProto(name=result)])

    measure = s.pick("Size", "ReduceSum", None)
    if measure:
        amount = s.add(measure, x, keepdims=0)
        condition = s.add("Greater", amount, s.numbers((), amount.dtype, 1, 60))
    else:
        condition = s.input((), "bool")
    sides = side(s.pick("Softmax", "Tanh"), "Add"), side(s.pick("Relu", "Sigmoid"), "Mul")
    return s.add("If", condition, then_branch=sides[0], else_branch=sides[1])


def random_graph(s):
    """Its outputs are the values that nothing reads, and some that are read."""
    shape = s.sizes(s.pick(2, 3, 4, 4, 4), low=int(s.chance(0.9)))
    shape[1] = s.count()
    values, unread = [s.input(shape)], set()
    wanted = s.integer(3, 9)
    for _ in range(5 * wanted):
        x = values[-1] if s.chance(0.75) else s.pick(*values)
        with contextlib.suppress(RejectedError):
            values.append(_branches(s, x) if s.chance(0.03) else _step(s, x))
            unread = unread - {x} | {values[-1]}
        if len(values) > wanted:
            break
    if not unread:
        raise RejectedError("it made no node")
    return [value.name for value in values[1:] if value in unread or s.chance(0.1)]
