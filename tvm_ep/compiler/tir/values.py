"""Turns expressions into TIR. One that depends on a `Lane` becomes a vector."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from tvm import ir, tirx

from tvm_ep.compiler.ir.expr import (
    Computed,
    Constant,
    Expr,
    Guarded,
    Invocation,
    IsNegative,
    Operation,
    Pointer,
    Read,
    Reduction,
    Register,
    SizeValue,
    address_of,
    operands_of,
)
from tvm_ep.compiler.ir.sizes import (
    Axis,
    Monomial,
    Polynomial,
    Shape,
    Size,
    SizeFunction,
    Sym,
    never_negative,
    stride,
)
from tvm_ep.compiler.ir.term import Term, find, substitute
from tvm_ep.compiler.tir import math, operations
from tvm_ep.compiler.tir.function import Function
from tvm_ep.compiler.tir.intrinsics import call_on_words, looked_up, nearest_bytes, opaque
from tvm_ep.compiler.tir.operations import OPERATIONS, Tir, constant, spread, vector_type
from tvm_ep.compiler.tir.scattered_reads import find_runs, read_runs
from tvm_ep.compiler.tir.target import VectorTarget


class Lane(Axis):
    """An axis whose indices are the lanes of a vector."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.width = width


def lane_of(*values: Any) -> Lane | None:
    axes = (axis for value in values if isinstance(value, Term) for axis in value.axes)
    return next((axis for axis in axes if isinstance(axis, Lane)), None)


def width_of(*values: Any) -> int:
    lane = lane_of(*values)
    return lane.width if lane else 1


def _in_every_lane(condition: Expr, lane: Lane) -> Expr | None:
    """A scalar test of whether a condition holds in all lanes, if the first and last tell that."""
    if lane not in condition.axes:
        return condition
    if both := operands_of(condition, "and"):
        a, b = (_in_every_lane(part, lane) for part in both)
        return a and b and a & b
    if isinstance(condition, IsNegative) and isinstance(slope := stride(condition.size, lane), int):
        return substitute(condition, {lane: lane.width - 1 if slope > 0 else 0})
    return None


def _place_in_a_table(read: Read) -> Expr | None:
    """The uint8 that is the whole offset of a byte. Only a table of 256 bytes may be read so."""
    if read.dtype in ("uint8", "int8") and isinstance(read.offset, Computed):
        for operand in operands_of(read.offset.value, "cast"):
            return operand if operand.dtype == "uint8" else None
    return None


class Values:
    def __init__(self, function: Function, target: VectorTarget) -> None:
        self.function, self.target = function, target
        self.bound: dict[Any, Tir] = {}  # symbols, loop axes and registers
        self.masks: dict[Lane | None, Tir] = {}  # the lanes that may touch memory, if not all
        # A store may change what an expression reads, so results are shared within a statement.
        self._statement = object()

    def next_statement(self) -> None:
        self._statement = object()

    @contextlib.contextmanager
    def masked(self, lane: Lane, mask: Tir) -> Iterator[None]:
        outer = self.masks
        self.masks = outer | {lane: self.function.keep(self._within_mask(lane, mask))}
        yield
        self.masks = outer

    def _within_mask(self, lane: Lane, mask: Tir) -> Tir:
        return tirx.And(self.masks[lane], mask) if lane in self.masks else mask

    def size(self, size: Size) -> Tir:
        if isinstance(size, int):
            return constant(size)
        if size in self.bound:
            return self.bound[size]
        if isinstance(size, Lane):
            return tirx.Ramp(constant(0), constant(1), size.width)
        if isinstance(size, Computed):
            return self.value(size.value)
        if (known := self.function.recall(size)) is not None:
            return known
        if isinstance(size, Polynomial):
            return self._polynomial(size)
        assert isinstance(size, SizeFunction), f"{size} has no value here"
        result = self.function.keep(self._call(size))
        if not find(Computed, size):
            self.function.remember(size, result)
        return result

    def _polynomial(self, size: Polynomial) -> Tir:
        def combine(make: Any, items: list[Tir]) -> Tir:
            items.sort(key=lambda item: operations.type_of(item)[1])  # scalars first
            return functools.reduce(
                lambda a, b: make(spread(a, operations.type_of(b)[1]), b), items
            )

        def term(atoms: Monomial, coefficient: int) -> Tir:
            factors: Shape = atoms if atoms and coefficient == 1 else (*atoms, coefficient)
            return combine(tirx.Mul, list(map(self.size, factors)))

        return combine(tirx.Add, list(itertools.starmap(term, size.terms.items())))

    def _call(self, size: SizeFunction) -> Tir:
        lanes = width_of(size)
        a, b = (spread(self.size(side), lanes) for side in (size.left, size.right))
        if size.name != "floordiv":
            return (tirx.Min if size.name == "minimum" else tirx.Max)(a, b)
        dividend, divisor = size.left, size.right
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return tirx.RShift(a, constant(divisor.bit_length() - 1, lanes=lanes))
        if isinstance(divisor, Sym):
            b = tirx.Max(b, constant(1, lanes=lanes))
        if never_negative(dividend):
            unsigned = vector_type("uint64", lanes)
            return tirx.Cast(a.ty, tirx.Div(tirx.Cast(unsigned, a), tirx.Cast(unsigned, b)))
        # -1 where the remainder is negative
        return tirx.Add(tirx.Div(a, b), tirx.RShift(tirx.Mod(a, b), constant(63, lanes=lanes)))

    def value(self, value: Expr, lanes: int = 1) -> Tir:
        if isinstance(value, Constant):
            return constant(value.value, value.dtype, lanes)
        if isinstance(value, Register):
            return spread(self.bound[value.handle], lanes)
        key = (self._statement, value)
        result = self.function.recall(value)
        result = self.function.recall(key) if result is None else result
        if result is None:
            result = self._compute(value)
            result = result if operations.is_register(result) else self.function.keep(result)
            self.function.remember(key, result)
        return spread(result, lanes)

    def _compute(self, value: Expr) -> Tir:
        lanes = width_of(value)
        match value:
            case SizeValue():
                return self.size(value.size)
            case IsNegative():
                return tirx.LT(self.size(value.size), constant(0, lanes=lanes))
            case Read():
                return self._read(value)
            case Guarded():
                return self._guarded(value)
            case Reduction():
                # Its own statements store nothing, so what this one has computed still holds.
                statement, total = self._statement, self.reduce(value)
                self._statement = statement
                return total
            case Invocation(name=name, signature=signature):
                operands = [self.value(x, lanes) for x in value.operands]
                if not signature:
                    return operations.library_call(name, operands)
                return call_on_words(self.function, name, signature, value.dtype, operands)
        return self._operation(Operation.of(value), lanes)

    def _operation(self, value: Operation, lanes: int) -> Tir:
        # Before a polynomial too, so that the recursion does not go through it to reach them.
        operands = [self.value(operand, lanes) for operand in value.operands]
        is_whole_avx = self.target.lanes() == 8 and lanes % 8 == 0
        match value.name:
            case "cast":
                return operations.cast(operands[0], value.dtype)
            case "reinterpret":
                return operations.call("reinterpret", vector_type(value.dtype, lanes), *operands)
            case "opaque":
                return opaque(self.function, *operands)
            case "level" if value.dtype in ("uint8", "int8") and is_whole_avx:
                return nearest_bytes(self.function, *operands)
            case name if name in OPERATIONS:
                return OPERATIONS[name](*operands)
        return self.value(math.expand(value.name, value.operands))

    def reduce(self, value: Reduction) -> Tir:
        raise NotImplementedError

    def _guarded(self, value: Guarded) -> Tir:
        condition, then, otherwise = value.condition, value.then, value.otherwise
        lane, lanes = lane_of(condition), width_of(value)
        result = self.function.variable(value.dtype, lanes)
        if lane is None:
            with self.function.when(self.value(condition)):
                self.function.assign(result, self.value(then, lanes))
            with self.function.otherwise():
                self.function.assign(result, self.value(otherwise, lanes))
            return result
        everywhere = _in_every_lane(condition, lane)
        if everywhere is None or find(Guarded, then):
            self._assign_masked(result, value, lane)
            return result
        with self.function.when(self.value(everywhere)):  # as it is, away from the borders
            self.function.assign(result, self.value(then, lanes))
        with self.function.otherwise():
            self._assign_masked(result, value, lane)
        return result

    def _assign_masked(self, result: Tir, value: Guarded, lane: Lane) -> None:
        flag = self.value(value.condition)
        self.function.assign(result, constant(0, value.dtype, lane.width))
        for mask, side in ((flag, value.then), (tirx.Not(flag), value.otherwise)):
            # With some lane active, the tensors that this side reads are not empty.
            active = self._within_mask(lane, mask)
            is_taken = operations.intrinsic("vector.reduce.or", "bool", active)
            skip = (
                contextlib.nullcontext()
                if isinstance(side, Constant)
                else self.function.when(is_taken)
            )
            with skip, self.masked(lane, mask):
                chosen = tirx.Select(mask, self.value(side, lane.width), result)
                self.function.assign(result, chosen)

    def _buffer(self, pointer: Pointer) -> Tir:
        if (buffer := self.function.recall(pointer)) is None:
            buffer = self.function.memory(self.size(pointer.address), pointer.dtype)
            self.function.remember(pointer, buffer)
        return buffer

    def raw_pointer(self, address: Size) -> Tir:
        return tirx.reinterpret(ir.PointerType(ir.PrimType("uint8")), self.size(address))

    def _index(self, offset: Size, lane: Lane | None) -> Tir:
        gap = stride(offset, lane) if lane else None
        if lane is None or gap is None or lane in self.masks:
            return self.size(offset)
        return tirx.Ramp(self.size(substitute(offset, {lane: 0})), self.size(gap), lane.width)

    def _read(self, read: Read) -> Tir:
        pointer, offset = read.pointer, read.offset
        lane, lanes = lane_of(offset), width_of(offset)
        stored = "uint8" if read.dtype == "bool" else read.dtype
        mask = self.masks.get(lane)
        load = functools.partial(self._load_run, pointer, stored)
        if lane and stride(offset, lane) == 1:
            loaded = load(substitute(offset, {lane: 0}), lanes, mask)
        elif lanes >= 16 and self.target.can_look_up_bytes and (byte := _place_in_a_table(read)):
            sixteenths = [load(start, 16, None) for start in range(0, 256, 16)]
            loaded = looked_up(self.function, sixteenths, self.value(byte))
        elif lane and (runs := find_runs(offset, lane, lanes, mask is not None)):
            loaded = read_runs(runs, mask, load)
        else:
            index = self._index(offset, lane)
            if mask is not None:
                index = tirx.Select(mask, index, constant(0, lanes=lanes))
            loaded = tirx.BufferLoad(self._buffer(pointer), [index])
        return loaded if stored == read.dtype else operations.cast(loaded, read.dtype)

    def _load_run(
        self, pointer: Pointer, dtype: str, start: Size, length: int, mask: Tir | None
    ) -> Tir:
        if mask is None:
            index = tirx.Ramp(self.size(start), constant(1), length)
            return tirx.BufferLoad(self._buffer(pointer), [index])
        address, zeros = self.raw_pointer((pointer + start).address), constant(0, dtype, length)
        return operations.intrinsic("masked.load", vector_type(dtype, length), address, mask, zeros)

    def write(self, place: Read, value: Expr) -> None:
        pointer, offset = place.pointer, place.offset
        lane, lanes = lane_of(offset), width_of(offset)
        stored, mask = self.value(value, lanes), self.masks.get(lane)
        stored = operations.cast(stored, "uint8") if place.dtype == "bool" else stored
        if lane is None or mask is None:
            index = self._index(offset, lane)
            self.function.add(tirx.BufferStore(self._buffer(pointer), stored, [index]))
        elif stride(offset, lane) == 1:
            start = self.raw_pointer(substitute(address_of(place), {lane: 0}))
            self.function.add(operations.intrinsic("masked.store", "void", stored, start, mask))
        else:
            self._scatter(self._buffer(pointer), self.size(offset), stored, mask)

    def _scatter(self, buffer: Tir, offsets: Tir, values: Tir, mask: Tir) -> None:
        spilled = []
        for vector in (offsets, values, operations.cast(mask, "uint8")):
            dtype, lanes = operations.type_of(vector)
            spilled.append(self.function.local(dtype, lanes))
            every_lane = tirx.Ramp(constant(0), constant(1), lanes)
            self.function.add(tirx.BufferStore(spilled[-1], vector, [every_lane]))
        with self.function.loop(constant(lanes)) as i:
            offset, value, active = (tirx.BufferLoad(each, [i]) for each in spilled)
            with self.function.when(operations.cast(active, "bool")):
                self.function.add(tirx.BufferStore(buffer, value, [offset]))
