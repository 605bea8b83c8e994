"""GRU, LSTM and RNN: one product projects all the inputs, and one kernel runs the time loop."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm_ep.compiler.frontend.ops import elementwise
from tvm_ep.compiler.frontend.ops.indexing import checked_lengths
from tvm_ep.compiler.frontend.ops.operands import expect, expect_shape, supported_if
from tvm_ep.compiler.frontend.ops.quantised import dynamic_quantize_linear, real
from tvm_ep.compiler.frontend.ops.registry import lowers
from tvm_ep.compiler.ir.computation import Row
from tvm_ep.compiler.ir.expr import Expr, apply, below, clamp, const, fma, guarded, lift, reduce
from tvm_ep.compiler.ir.graph import Tensor, current, sizes
from tvm_ep.compiler.ir.products import matmul
from tvm_ep.compiler.ir.quantised import Quantised, dequantise
from tvm_ep.compiler.ir.recurrence import Recurrence, Stage, gate, state
from tvm_ep.compiler.ir.sizes import Axis
from tvm_ep.compiler.ir.tensors import at_load, compute, crop, move_axis, reshape

Activation = Callable[[Expr], Expr]

# Each takes its alpha and then its beta, as far as it has them.
_ACTIVATIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "relu": (0, elementwise.relu),
    "tanh": (0, lambda x: apply("tanh", x)),
    "sigmoid": (0, lambda x: apply("sigmoid", x)),
    "softsign": (0, elementwise.softsign),
    "softplus": (0, elementwise.softplus),
    "leakyrelu": (1, lambda x, alpha: elementwise.leaky_relu(x, alpha=alpha)),
    "thresholdedrelu": (1, lambda x, alpha: elementwise.thresholded_relu(x, alpha=alpha)),
    "elu": (1, lambda x, alpha: elementwise.elu(x, alpha=alpha)),
    "affine": (2, lambda x, alpha, beta: fma(x, alpha, beta)),
    "scaledtanh": (2, lambda x, alpha, beta: apply("tanh", x * beta) * alpha),
    "hardsigmoid": (2, lambda x, alpha, beta: elementwise.hard_sigmoid(x, alpha=alpha, beta=beta)),
}
_DEFAULTS = {
    "leakyrelu": (0.01,),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
}


@dataclass(frozen=True)
class _Attributes:
    hidden_size: int = 0
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()


class _Layer:
    """What the three operators share. Their gates are numbered in ONNX's order."""

    def __init__(
        self,
        gates: int,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        attributes: dict[str, Any],
    ) -> None:
        unknown = attributes.keys() - _Attributes.__annotations__.keys()
        supported_if(not unknown, f"the attributes {sorted(unknown)} are not supported")
        self.given = given = _Attributes(**attributes)
        expect(x.rank == r.rank == 3, "X or R is not of rank 3")
        x = move_axis(x, 0, given.layout)
        (duration, batch, features), self.gates, self.dtype = x.shape, gates, x.dtype
        units = given.hidden_size or sizes().fixed(r.shape[2], "the hidden size")
        directions = 2 if given.direction == "bidirectional" else 1
        expect_shape(w, (directions, gates * units, features), "W")
        expect_shape(r, (directions, gates * units, units), "R")
        if bias:
            expect_shape(bias, (directions, 2 * gates * units), "B")
        self.axes = Axis(directions), Axis(duration), Axis(batch), Axis(units)
        self.direction, self.time, self.sequence, self.unit = self.axes
        self.length, needed = lift(duration), None
        if lengths:
            length_of = checked_lengths(lengths, batch, duration)
            self.length = length_of(self.sequence)
            needed = compute((), lambda: reduce("max", [batch], length_of) * batch)
        rows = reshape(x, (duration * batch, features))
        self.projected = matmul(rows, move_axis(w, 1, 2), needed_rows=needed)
        self.recurrent, self.bias = move_axis(r, 1, 2), bias

    def by_gate(self, values: Tensor | None, number: int) -> Expr:
        column = number * self.unit.extent + self.unit
        return values[self.direction, column] if values else const(0, self.dtype)

    def from_input(self, number: int) -> Expr:
        row = self.time * self.sequence.extent + self.sequence
        product = self.projected[self.direction, row, number * self.unit.extent + self.unit]
        return product + self.by_gate(self.bias, number)

    def from_state(self, number: int, in_stage: int | None = None) -> Expr:
        product = gate(number if in_stage is None else in_stage, self.dtype)
        return product + self.by_gate(self.bias, self.gates + number)

    def total(self, number: int) -> Expr:
        return self.from_input(number) + self.from_state(number)

    def clipped(self, x: Expr) -> Expr:
        return x if self.given.clip is None else clamp(x, -self.given.clip, self.given.clip)

    def activations(self, *defaults: str) -> list[Activation]:
        count = len(defaults) * int(self.direction.high + 1)
        names = [name.lower() for name in self.given.activations or defaults * 2][:count]
        expect(len(names) == count, "there are too few activations")
        numbers = iter(self.given.activation_alpha), iter(self.given.activation_beta)

        def make(name: str) -> Activation:
            supported_if(name in _ACTIVATIONS, f"the activation {name} is not supported")
            arity, function = _ACTIVATIONS[name]
            is_open = name == "thresholdedrelu" and not operator.length_hint(numbers[0])
            supported_if(not is_open, "ORT and ONNX disagree on ThresholdedRelu's default alpha")
            values = list(map(next, numbers[:arity], _DEFAULTS.get(name, (0.0, 0.0))))
            return lambda x: function(x, *values)

        def either(first: Activation, second: Activation) -> Activation:
            is_first = below(self.direction, 1)
            return lambda x: (
                first(x) if first(x) is second(x) else guarded(is_first, first(x), second(x))
            )

        functions = list(map(make, names))
        return list(map(either, functions[: len(defaults)], functions[-len(defaults) :]))

    def stage(self, source: int, gates: range, updates: dict[int, Expr]) -> Stage:
        units = self.unit.extent
        matrices = at_load(crop(self.recurrent, 2, gates.start * units, len(gates) * units))
        return Stage(
            source, len(gates), Row(matrices[self.direction, 0, 0]), tuple(updates.items())
        )

    def run(self, initial: Sequence[Tensor | None], *stages: Stage) -> list[Tensor]:
        directions, duration, batch, units = (axis.extent for axis in self.axes)
        layout, at = self.given.layout, (self.direction, self.sequence, self.unit)
        starts = [const(0, self.dtype)] * (1 + max(n for s in stages for n, _ in s.updates))
        for number, given in enumerate(initial):
            if given:
                given = move_axis(given, 0, layout)
                expect_shape(given, (directions, batch, units), "an initial state")
                starts[number] = given[at]
        y = Tensor((duration, directions, batch, units), self.dtype)
        ends = [Tensor((directions, batch, units), self.dtype) for _ in initial]
        is_reversed = self.direction if directions == 2 else int(self.given.direction == "reverse")
        states = tuple(starts), tuple(end[at] for end in ends)
        output = y[(self.time, *at)], state(0, self.dtype)
        current().add(Recurrence(*output, *self.axes, is_reversed, self.length, *states, stages))
        return [move_axis(y, 2, 0) if layout else y, *(move_axis(end, 0, layout) for end in ends)]


@lowers("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    layer = _Layer(1, x, w, r, bias, lengths, attributes)
    (f,) = layer.activations("tanh")
    stage = layer.stage(0, range(1), {0: f(layer.clipped(layer.total(0)))})
    return layer.run([initial], stage)


@lowers("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = _Layer(3, x, w, r, bias, lengths, attributes)
    f, g = layer.activations("sigmoid", "tanh")
    hidden = state(0, x.dtype)
    update, reset = (f(layer.clipped(layer.total(number))) for number in (0, 1))

    def mixed(update: Expr, from_state: Expr) -> Expr:
        candidate = g(layer.clipped(layer.from_input(2) + from_state))
        return fma(1.0 - update, candidate, update * hidden)

    if linear_before_reset:
        stages = [layer.stage(0, range(3), {0: mixed(update, reset * layer.from_state(2))})]
    else:
        stages = [
            layer.stage(0, range(2), {1: reset * hidden, 2: update}),
            layer.stage(1, range(2, 3), {0: mixed(state(2, x.dtype), layer.from_state(2, 0))}),
        ]
    return layer.run([initial], *stages)


@lowers("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = _Layer(4, x, w, r, bias, lengths, attributes)
    return layer.run([initial_h, initial_c], _lstm_stage(layer, peepholes, input_forget))


@lowers("com.microsoft.DynamicQuantizeLSTM", dtypes=("float32",))
def dynamic_quantize_lstm(*operands: Any, input_forget: int = 0, **attributes: Any) -> list[Tensor]:
    """An LSTM whose 8-bit weights have the gates last. Each sequence's state gets its own scale."""
    x, w, r, bias, lengths, initial_h, initial_c, peepholes, w_scale, w_zero, r_scale, r_zero = (
        operands
    )

    def by_direction(levels: Tensor, *values: Tensor) -> Quantised:
        supported_if(all(each.recipe for each in (levels, *values)), "its weights are not constant")
        expect(levels.rank == 3, "W or R is not of rank 3")
        for each in values:
            expect_shape(
                each,
                (levels.shape[0], levels.shape[2])[: max(each.rank, 1)],
                "a scale or a zero point",
            )
        scale, zero = (
            reshape(each, (levels.shape[0], 1, each.size // levels.shape[0])) for each in values
        )
        return Quantised(levels, scale, zero)

    weights = by_direction(w, w_scale, w_zero), by_direction(r, r_scale, r_zero)
    w, r = (move_axis(dequantise(each), 1, 2) for each in weights)
    layer = _Layer(4, real(*dynamic_quantize_linear(x)), w, r, bias, lengths, attributes)
    stage = dataclasses.replace(
        _lstm_stage(layer, peepholes, input_forget), levels=weights[1].unsigned()
    )
    return layer.run([initial_h, initial_c], stage)


def _lstm_stage(layer: _Layer, peepholes: Tensor | None, input_forget: int) -> Stage:
    f, g, h = layer.activations("sigmoid", "tanh", "tanh")
    if peepholes:
        expect_shape(peepholes, (layer.direction.extent, 3 * layer.unit.extent), "P")

    def opened(number: int, cell: Expr) -> Expr:
        total = layer.total(number)
        if peepholes:
            total = fma(layer.by_gate(peepholes, number), cell, total)
        return f(layer.clipped(total))

    old = state(1, layer.dtype)
    admitted = opened(0, old)
    kept = 1.0 - admitted if input_forget else opened(2, old)
    cell = fma(kept, old, admitted * g(layer.clipped(layer.total(3))))
    return layer.stage(0, range(4), {0: opened(1, cell) * h(cell), 1: cell})
