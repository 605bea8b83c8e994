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


@dataclass(frozen=True)
class Quantised:
    """(codes - zero) * scale.

    The scale and the zero point have the codes' rank, and broadcast against them, except that
    along `block_axis` they have one value for each `block` codes.
    """

    codes: Tensor
    scale: Tensor  # float32
    zero: Tensor
    block: int = 0
    block_axis: int = 0
    narrow_bits: int = 0  # if the codes, which are then uint8, need fewer than 8
    levels: tuple[float, ...] = ()  # if given, a code stands for one of these
    rounds_rows: bool = False  # a product by it first rounds each block of the rows to 8 bits

    @staticmethod
    def of(codes: Tensor, scale: Tensor, zero: Tensor, **more: object) -> "Quantised":
        """With a scale and a zero point that may lack leading axes."""
        scale, zero = (reshape(x, (*[1] * (codes.rank - x.rank), *x.shape)) for x in (scale, zero))
        return Quantised(codes, cast(scale, "float32"), zero, **more)  # type: ignore[arg-type]

    @property
    def bits(self) -> int:
        return self.narrow_bits or DTYPES[self.codes.dtype].bits

    def is_even_along(self, *axes: int) -> bool:
        """Whether the scale and the zero point stay the same along those axes."""
        return all(x.shape[axis] == 1 for x in (self.scale, self.zero) for axis in axes)

    @property
    def is_per_tensor(self) -> bool:
        return self.is_even_along(*range(self.codes.rank))

    def unsigned(self) -> "Quantised":
        """The same weights with codes of uint8."""
        if self.codes.dtype == "uint8":
            return self
        codes = arithmetic("add", cast(self.codes, "uint8"), filled(128, "uint8"))
        if (value := known_value(self.zero)) is not None:
            zero = reshape(filled(value + 128, "float32"), [1] * codes.rank)
        else:
            zero = precomputed(lambda each: each.astype("float32") + 128, self.zero)
        return dataclasses.replace(self, codes=codes, zero=zero)


@dataclass(frozen=True)
class Quantise(TensorOperation):
    """Rounds real / scale + zero to the zero point's format. Both broadcast against `real`."""

    real: Tensor
    scale: Tensor
    zero: Tensor


@dataclass(frozen=True)
class BlockedMatMul(TensorOperation):
    """A stack of float32 matrices by a matrix of weights, which stay small in memory.

    Their codes are unsigned, and any blocks run along the depth.
    """

    left: Tensor
    weights: Quantised


def quantise(real: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    codes = Tensor(real.shape, zero.dtype)
    current().add(Quantise(*Quantise.into(codes), real, scale, zero))
    return codes


def dequantise(quantised: Quantised) -> Tensor:
    """As float32. The quantisation pass spares most readers from reading it so."""
    codes = quantised.codes
    scale, zero = (
        by_element(x, codes.shape, quantised.block_axis, quantised.block)
        for x in (quantised.scale, cast(quantised.zero, "float32"))
    )
    if quantised.levels:
        table = constant(np.array(quantised.levels, "float32"))
        values = compute(codes.shape, lambda *index: table[as_index(codes[index])])
        values = derived(values, "take", table, codes)
    else:
        values = cast(codes, "float32")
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
        x.content is None and x.derivation and x.derivation.step in ("reshape", "transpose", "cast")
    ):
        (x,) = x.derivation.operands
    values = set() if x.content is None else set(x.content.flat)
    value = values.pop() if len(values) == 1 else None
    return value if isinstance(value, int | float) else None
