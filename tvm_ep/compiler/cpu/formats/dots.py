"""The table of dot instructions: each way that a CPU has to multiply and add.

An instruction takes a word from a row and a word from each column of a panel, multiplies the
elements within them in pairs, and adds the products to a total. One of another shape takes
several rows and words at once. To add an instruction, add a row to `DOTS`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.formats.shapes import Add, Square, Vector
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, Invocation, Pointer, apply, const, fma, node
from tvm_ep.compiler.ir.sizes import Size

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_PMADDWD = "x86.sse2.pmadd.wd", "x86.avx2.pmadd.wd", "x86.avx512.pmaddw.d.512"
_PMADDUBSW = "x86.ssse3.pmadd.ub.sw.128", "x86.avx2.pmadd.ub.sw", "x86.avx512.pmaddubs.w.512"
_LANES = 4, 8, 16
_COST_OF_A_TWIN = 8
_VECTOR = Vector()


@dataclass(frozen=True)
class Dot:
    name: str
    left: str  # the format of a row's elements
    right: str  # and of a panel's
    features: tuple[str, ...] = ()  # for vectors of 4, 8 and 16 lanes; "a|b" needs either
    intrinsics: tuple[str, ...] = ()  # likewise; with none, the portable twin runs
    result: str = "total"  # or "products", still to be added; or "int16", two such sums
    keeps_int16: bool = False  # through a whole block, and only then adds the two together
    cost: float = 1.0  # its time, over that of a vector's multiply-add
    cost_on_intel: float = 0.0  # if that differs
    is_swapped: bool = False  # the instruction takes the panel first
    shape: Vector = _VECTOR
    for_odd_row: Dot | None = None  # what multiplies a row that is left over from the shape's

    @property
    def accumulator(self) -> str:
        return DTYPES[self.left].accumulator

    @property
    def group(self) -> int:
        """The products that go into a lane."""
        return DTYPES[self.accumulator].bits // DTYPES[self.left].bits

    @property
    def word(self) -> str:
        """The format in which a lane's elements are loaded together."""
        return self.left if self.group == 1 else "int32"

    @property
    def spare_registers(self) -> int:
        """The registers for products, and for the ones by which int16 sums are added together."""
        return (self.result != "total") + (self.result == "int16" and not self.keeps_int16)

    def twin(self) -> Dot:
        """The same products in plain arithmetic, which any CPU runs."""
        odd = self.for_odd_row and self.for_odd_row.twin()
        return dataclasses.replace(
            self,
            features=(),
            intrinsics=(),
            cost=_COST_OF_A_TWIN,
            cost_on_intel=0.0,
            for_odd_row=odd,
        )

    def swapped(self) -> Dot:
        return dataclasses.replace(self, left=self.right, right=self.left, is_swapped=True)

    def cost_on(self, target: Target) -> float:
        """The time of one product in each lane, over that of a vector's multiply-add."""
        cost = self.cost if target.is_amd else self.cost_on_intel or self.cost
        return cost / (self.group * self.shape.words)

    def runs_on(self, target: Target) -> bool:
        if self.for_odd_row and not self.for_odd_row.runs_on(target):
            return False
        needs = dict(zip(_LANES, self.features, strict=False)).get(target.lanes(), "")
        return not self.intrinsics or not {target.architecture, *target.features}.isdisjoint(
            needs.split("|")
        )

    def is_exact_for(self, left: range, right: range, block: int = 0) -> bool:
        """Whether it is exact for integers in those ranges. A `block` limits a sum's length."""
        pairs = zip((left, right), (self.left, self.right), strict=True)
        if not all(end in DTYPES[dtype].values for r, dtype in pairs for end in (r[0], r[-1])):
            return False
        largest = max(-left[0], left[-1]) * max(-right[0], right[-1])
        if self.keeps_int16:
            return 0 < block // 2 * largest < 2**15
        return self.result != "int16" or 2 * largest < 2**15

    def add(self, left: Expr, right: Expr, total: Expr, lanes: int) -> Expr:
        if not self.intrinsics:
            products = zip(_elements(left, self.left), _elements(right, self.right), strict=True)
            for a, b in products:
                total = fma(a, b, total)
            return total
        name = self.intrinsics[_LANES.index(lanes)]
        operands = (right, left) if self.is_swapped else (left, right)
        elements = " ".join([self.left.removeprefix("u")] * 2)
        if self.result == "total":
            signature = f"{total.dtype} {total.dtype} {elements}"
            return node(Invocation, total.dtype, name, signature, (total, *operands))
        if self.result == "products":
            total += node(Invocation, "int32", name, f"int32 {elements}", tuple(operands))
        else:
            pairs = node(Invocation, "int32", name, f"int16 {elements}", tuple(operands))
            if self.keeps_int16:
                total = apply("add_int16s", total, pairs)
            else:
                total += _sum_of_int16(pairs, lanes)
        return apply("opaque", total)  # regrouped, the sums would not fit the registers

    def add_tile(
        self,
        code: CodeWriter,
        totals: Sequence[Expr],
        rows: Sequence[Pointer],
        word: Size,
        rights: Sequence[Sequence[Expr]],
    ) -> None:
        """Adds the products of the rows, from that word on, by a list of vectors for each word."""
        add: Add = functools.partial(self.add, lanes=code.width_of(totals[0]))
        whole = len(rows) - len(rows) % self.shape.rows
        if whole:
            add = add if self.intrinsics else self.shape.by_lanes(code, add)
            self.shape.add(code, add, totals, rows[:whole], word, rights)
        if self.for_odd_row and rows[whole:]:
            rest = totals[whole * len(rights[0]) :]
            self.for_odd_row.add_tile(code, rest, rows[whole:], word, rights)

    def finish(self, total: Expr, lanes: int) -> Expr:
        """A block's total, as one number a lane."""
        return _sum_of_int16(total, lanes) if self.keeps_int16 and self.intrinsics else total


def _by_width(stem: str) -> tuple[str, ...]:
    return tuple(f"{stem}.{32 * lanes}" for lanes in _LANES)


_VNNI = "", "avxvnni|avx512vnni", "avx512vnni"
_PAIRS, _BYTES = ("x86_64", "avx2", "avx512bw"), ("ssse3", "avx2", "avx512bw")
_SDOT = Dot("sdot", "int8", "int8", ("dotprod",), ("aarch64.neon.sdot",))

DOTS = (
    *(Dot("fma", each.name, each.name) for each in DTYPES.values() if each.bits >= 32),
    Dot("vpmaddwd", "int16", "int16", _PAIRS, _PMADDWD, "products", cost=1.15),
    Dot("vpdpwssd", "int16", "int16", _VNNI, _by_width("x86.avx512.vpdpwssd")),
    Dot("vpdpbusd", "uint8", "int8", _VNNI, _by_width("x86.avx512.vpdpbusd")),
    Dot("vpmaddubsw", "uint8", "int8", _BYTES, _PMADDUBSW, "int16", cost=2.0),
    Dot("vpmaddubsw, vpaddw", "uint8", "int8", _BYTES, _PMADDUBSW, "int16", True, cost=1.15),
    Dot(
        "vdpbf16ps",
        *("bfloat16", "bfloat16", ("", "avx512bf16", "avx512bf16")),
        _by_width("x86.avx512bf16.dpbf16ps"),
        cost_on_intel=3.0,
    ),
    _SDOT,
    Dot("usdot", "uint8", "int8", ("i8mm",), ("aarch64.neon.usdot",)),
    Dot(
        "smmla",
        "int8",
        "int8",
        ("i8mm",),
        ("aarch64.neon.smmla",),
        shape=Square(),
        for_odd_row=_SDOT,
    ),
)

_PORTABLE_PAIRS = Dot("pairs", "int16", "int16").twin()


def available(target: Target) -> Iterator[Dot]:
    for dot in (*DOTS, _PORTABLE_PAIRS):
        if dot.runs_on(target):
            yield dot
            if dot.left != dot.right:
                yield dot.swapped()


def multiply_add(dtype: str) -> Dot:
    """The instruction for a format of 32 bits or more."""
    return next(dot for dot in DOTS if dot.left == dtype)


def for_integers(target: Target, left: range, right: range, block: int = 0) -> Dot:
    """The fastest that is exact for integers of at most 16 bits, in those ranges."""
    narrow = (dot for dot in available(target) if dot.group > 1 and dot.accumulator == "int32")
    exact = (dot for dot in narrow if dot.is_exact_for(left, right, block))
    return min(exact, key=lambda dot: dot.cost_on(target))


def _sum_of_int16(pairs: Expr, lanes: int) -> Expr:
    ones = const(0x00010001, "int32")
    name = _PMADDWD[_LANES.index(lanes)]
    return node(Invocation, "int32", name, "int32 int16 int16", (pairs, ones))


def _elements(word: Expr, dtype: str) -> list[Expr]:
    """The elements within a word, each in the format of its accumulator."""
    element = DTYPES[dtype]
    if element.bits >= 32:
        return [word]
    starts, rest = range(0, 32, element.bits), 32 - element.bits
    if element.is_float:
        return [(word >> start << rest).reinterpret("float32") for start in starts]
    if element.is_signed:
        return [word << rest - start >> rest for start in starts]
    return [word >> start & (1 << element.bits) - 1 for start in starts]
