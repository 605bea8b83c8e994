"""Number formats. A tensor names its own, as NumPy does, and `DTYPES` has the facts about it."""

from dataclasses import dataclass

LONGEST_SUM = 256
"""The most floats to add in a row. Their roundings come to 1.6e-5 of their magnitudes' sum."""


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    is_signed: bool = True
    is_float: bool = False

    @property
    def accumulator(self) -> str:
        """The format in which its products are summed."""
        if self.bits >= 32:
            return self.name
        return "float32" if self.is_float else "int32"

    @property
    def values(self) -> range:
        """The integers that an integer format holds."""
        low = -(1 << self.bits - 1) if self.is_signed else 0
        return range(low, low + (1 << self.bits))


def unsigned(bits: int) -> DType:
    return DType(f"uint{bits}", bits, is_signed=False)


DTYPES = {
    each.name: each
    for each in (
        *(DType(f"float{bits}", bits, is_float=True) for bits in (16, 32, 64)),
        DType("bfloat16", 16, is_float=True),
        *(DType(f"int{bits}", bits) for bits in (2, 4, 8, 16, 32, 64)),
        *map(unsigned, (2, 4, 8, 16, 32, 64)),
    )
}
