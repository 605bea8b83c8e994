"""The one kind of quantised tensor, to which every operator's spelling of it is lowered."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import as_index
from tvm_ep.compiler.ir.graph import Derivation, Tensor, TensorOperation, current
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.ir.tensors import (
    arithmetic,
    cast,
    compute,
    constant,
    derived,
    filled,
    precomputed,
    replaced,
    reshape,
)
from tvm_ep.runtime.program.narrow import EXACT_IN_FLOAT16

_KEEP_THEIR_VALUES = ("reshape", "transpose", "cast", "slice", "repeat")


@dataclass(frozen=True)
class Quantised:
    """(levels - zero) * scale.

    The scale and the zero point have the levels' rank, and broadcast against them, except that
    along `block_axis` they have one value for each `block` levels.
    """

    levels: Tensor
    scale: Tensor  # float32
    zero: Tensor
    block: int = 0
    block_axis: int = 0
    narrow_bits: int = 0  # if the levels, which are then uint8, need fewer than 8
    table: tuple[float, ...] = ()  # if given, a level stands for the number at its place here
    rounds_rows: bool = False  # a product by it first rounds each block of the rows to 8 bits

    @staticmethod
    def of(levels: Tensor, scale: Tensor, zero: Tensor, **more: object) -> "Quantised":
        """With a scale and a zero point that may lack leading axes."""
        scale, zero = (reshape(x, (*[1] * (levels.rank - x.rank), *x.shape)) for x in (scale, zero))
        return Quantised(levels, cast(scale, "float32"), zero, **more)  # type: ignore[arg-type]

    @property
    def bits(self) -> int:
        return self.narrow_bits or DTYPES[self.levels.dtype].bits

    def is_even_along(self, *axes: int) -> bool:
        """Whether the scale and the zero point stay the same along those axes."""
        return all(x.shape[axis] == 1 for x in (self.scale, self.zero) for axis in axes)

    @property
    def is_per_tensor(self) -> bool:
        return self.is_even_along(*range(self.levels.rank))

    def unsigned(self) -> "Quantised":
        """The same weights with levels of uint8."""
        if self.levels.dtype == "uint8":
            return self
        levels = arithmetic("add", cast(self.levels, "uint8"), filled(128, "uint8"))
        if (value := known_value(self.zero)) is not None:
            zero = reshape(filled(value + 128, "float32"), [1] * levels.rank)
        else:
            zero = precomputed(lambda each: each.astype("float32") + 128, self.zero)
        return dataclasses.replace(self, levels=levels, zero=zero)


@dataclass(frozen=True)
class Quantise(TensorOperation):
    """Rounds real / scale + zero to the zero point's format. Both broadcast against `real`."""

    real: Tensor
    scale: Tensor
    zero: Tensor


@dataclass(frozen=True)
class BlockedMatMul(TensorOperation):
    """A stack of float32 matrices by a matrix of weights, which stay small in memory.

    Their levels are unsigned, and any blocks run along the depth.
    """

    left: Tensor
    weights: Quantised


def quantise(real: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    levels = Tensor(real.shape, zero.dtype)
    current().add(Quantise(*Quantise.into(levels), real, scale, zero))
    return levels


def dequantise(quantised: Quantised) -> Tensor:
    """As float32. The quantisation pass spares most readers from reading it so."""
    levels = quantised.levels
    scale, zero = (
        by_element(x, levels.shape, quantised.block_axis, quantised.block)
        for x in (quantised.scale, cast(quantised.zero, "float32"))
    )
    if quantised.table:
        table = constant(np.array(quantised.table, "float32"))
        values = compute(levels.shape, lambda *index: table[as_index(levels[index])])
        values = derived(values, "take", table, levels)
    else:
        values = cast(levels, "float32")
        values = values if known_value(quantised.zero) == 0 else arithmetic("sub", values, zero)
    real = arithmetic("mul", values, scale)
    real.derivation = Derivation("dequantise", (), (quantised,))
    return real


def by_element(values: Tensor, shape: Sequence[Size], axis: int, block: int) -> Tensor:
    """A value for each block along an axis, as one for each element."""
    if not block or values.shape[axis] == 1:
        return values
    spread = compute(
        replaced(values.shape, axis, shape[axis]),
        lambda *index: values[replaced(index, axis, index[axis] // block)],
    )
    return derived(spread, "repeat", values, argument=(block, axis))


def known_value(x: Tensor) -> float | None:
    """What all its elements are, if the compiler knows them to be one number."""
    while (
        x.content is None
        and x.derivation
        and x.derivation.operation in ("reshape", "transpose", "cast")
    ):
        (x,) = x.derivation.operands
    values = set() if x.content is None else set(x.content.flat)
    value = values.pop() if len(values) == 1 else None
    return value if isinstance(value, int | float) else None


def is_exact_in_float16(x: Tensor) -> bool:
    """Whether the compiler knows that float16 holds each of its elements."""
    while x.dtype not in ("float16", "uint8", "int8"):
        if x.derivation is None or x.derivation.operation not in _KEEP_THEIR_VALUES:
            return x.derivation is not None and x.derivation.operation == EXACT_IN_FLOAT16
        (x,) = x.derivation.operands
    return True
