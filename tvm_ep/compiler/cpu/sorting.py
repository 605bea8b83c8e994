"""Orders integer keys from the largest down, in linear time. Equal keys keep their order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.ir.dtypes import DTYPES
from tvm_ep.compiler.ir.expr import Expr, Pointer, below, const, lift
from tvm_ep.compiler.ir.sizes import Size, minimum

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_DIGITS = 256
_FEW_VECTORS = 12  # of keys, up to which comparing all pairs is the faster


@dataclass(frozen=True)
class Sort:
    """A routine that leaves the number of the largest key first in `order`, and so on.

    `order` and `spare` each have room for `count` int64.
    """

    dtype: str

    def emit(self, code: CodeWriter, keys: Size, count: Size, order: Size, spare: Size) -> None:
        given, lists = Pointer(keys, self.dtype), (Pointer(order, "int64"), Pointer(spare, "int64"))
        lanes = code.target.lanes(DTYPES[self.dtype].bits // 8)
        with code.when(below(count, _FEW_VECTORS * lanes + 1)):
            self._by_pairs(code, given, count, *lists, lanes)
        with code.otherwise():
            self._by_digits(code, given, count, *lists)

    def _by_pairs(
        self,
        code: CodeWriter,
        keys: Pointer,
        count: Size,
        order: Pointer,
        spare: Pointer,
        lanes: int,
    ) -> None:
        """A key's place is the number of keys that come before it."""
        places = Pointer(spare.address, self.dtype)
        lane = code.lane(count, 2 * lanes)
        for i in code.masked_vectors(count, lane):
            starts = keys[i], lift(i, self.dtype), const(0, self.dtype)
            own, number, place = code.variables(starts, i)
            first, end = code.index(i - lane), code.index(minimum(i - lane + 2 * lanes, count))
            # Only among a vector's own keys does it take the numbers to break a tie.
            with code.loop(first) as j:
                code.assign(place, place + (keys[j] >= own).astype(self.dtype))
            with code.loop(end - first, first) as j:
                is_earlier = keys[j].equals(own) & (lift(j, self.dtype) < number)
                code.assign(place, place + ((keys[j] > own) | is_earlier).astype(self.dtype))
            with code.loop(count - end, end) as j:
                code.assign(place, place + (keys[j] > own).astype(self.dtype))
            code.store(places[i], place)
        with code.loop(count) as i:
            code.store(order[code.integer(places[i])], lift(i))

    def _by_digits(
        self, code: CodeWriter, keys: Pointer, count: Size, order: Pointer, spare: Pointer
    ) -> None:
        """A radix sort. Its passes go to and fro, and their even number ends them in `order`."""
        bits, starts = DTYPES[self.dtype].bits, code.on_stack("int64", _DIGITS)
        for i in code.vectors(count):
            code.store(order[i], lift(i))
        with code.loop(bits // 8) as byte:
            gap = byte % 2 * (spare.address - order.address)
            source = Pointer(code.index(order.address + gap), "int64")
            destination = Pointer(code.index(spare.address - gap), "int64")

            def start_of(number: Size) -> Expr:
                falling = keys[number] ^ DTYPES[self.dtype].values[-1]
                return starts[code.integer(falling >> lift(8 * byte, self.dtype) & _DIGITS - 1)]

            for digit in code.vectors(_DIGITS):
                code.store(starts[digit], lift(0))
            with code.loop(count) as i:
                tally = start_of(i)
                code.store(tally, tally + 1)
            total = code.variable(lift(0))
            with code.loop(_DIGITS) as digit:
                size = code.variable(starts[digit])
                code.store(starts[digit], total)
                code.assign(total, total + size)
            with code.loop(count) as i:
                number = code.integer(source[i])
                start = start_of(number)
                place = code.integer(start)
                code.store(destination[place], lift(number))
                code.store(start, lift(place + 1))
