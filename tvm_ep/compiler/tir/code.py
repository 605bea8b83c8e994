"""The small language in which kernels are written: loops, vectors, registers and scratch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import xxhash
from tvm import tirx

from tvm_ep.compiler.ir import sizes
from tvm_ep.compiler.ir.axes import by_falling_stride, is_nearly_dense_along, merge_axes, split_axes
from tvm_ep.compiler.ir.expr import (
    FALSE,
    TRUE,
    Accumulator,
    Constant,
    Expr,
    Guarded,
    Pointer,
    Read,
    Reduction,
    Register,
    address_of,
    apply,
    below,
    identity_of,
    lift,
    node,
    operands_of,
    reductions,
    where,
)
from tvm_ep.compiler.ir.sizes import Axis, Shape, Size, Symbol
from tvm_ep.compiler.ir.term import Term, find, parts, substitute, walk
from tvm_ep.compiler.tir import operations, sharing
from tvm_ep.compiler.tir.function import Function
from tvm_ep.compiler.tir.math import POLYNOMIALS
from tvm_ep.compiler.tir.operations import OPERATIONS, Tir, constant
from tvm_ep.compiler.tir.target import VectorTarget
from tvm_ep.compiler.tir.values import Lane, Values, lane_of, width_of
from tvm_ep.runtime.program.program import ALIGNMENT, COUNTER_BYTES, CallField

CHAINS = 4
"""Vectors that a reduction keeps in flight, to hide the latency of an addition."""
_LONGEST_SUM = 512  # terms in a row; a longer sum is taken in parts, or it would drift
_FLUSH_INPUTS_AND_RESULTS = 0x8040  # in x86's MXCSR


class Routine(Protocol):
    """A function that kernels share. Its `repr` is its identity."""

    def emit(self, code: CodeWriter, *arguments: Any) -> None: ...


def symbol_for(text: str) -> str:
    return "k" + xxhash.xxh3_128_hexdigest(text.encode())


class CodeWriter(Values):
    def __init__(self, arity: int, target: VectorTarget) -> None:
        super().__init__(Function(arity), target)
        self.arguments = [self._name(parameter) for parameter in self.function.parameters]
        self.routines: dict[Routine, int] = {}  # those that it calls, with their arities
        self.task: Size = 0
        self.tasks: Size = 1
        self.pieces: Size = 1  # of each task's share
        self.round: Size = 0
        self.call_fields = Pointer(0, "int64")
        self.counters: Size | None = None  # the address of the launch's, until they are used
        self._was_certain = False
        self.scratch_stride: Size = 0  # from one task's to the next
        self.scratch_address: Size = 0
        self.scratch_bytes: Size = 0

    @property
    def lanes(self) -> int:
        """Of a vector of float32."""
        return self.target.lanes()

    @property
    def wide(self) -> int:
        """Lanes for a long computation. Its vectors overlap, which hides their latencies."""
        return CHAINS * self.lanes

    def _name(self, value: Tir, signed: bool = False) -> Symbol:
        symbol = Symbol(f"v{len(self.bound)}", signed)
        self.bound[symbol] = value
        return symbol

    def _now(self, value: Expr, lanes: int = 1) -> Tir:
        self.next_statement()
        return self.value(value, lanes)

    # Control

    @contextlib.contextmanager
    def loop(self, extent: Size, start: Size = 0) -> Iterator[Size]:
        if extent == 1:
            yield start
            return
        axis = Axis(extent)
        counters, self.counters = self.counters, None  # they can count only once
        with self.function.loop(self._now(lift(extent))) as self.bound[axis]:
            yield start + axis
        self.counters = counters

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        is_certain = condition is TRUE
        with contextlib.nullcontext() if is_certain else self.function.when(self._now(condition)):
            yield
        self._was_certain = is_certain

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other side of the `when` that has just ended."""
        return self.when(FALSE) if self._was_certain else self.function.otherwise()

    @contextlib.contextmanager
    def repeat(self, condition: Expr) -> Iterator[None]:
        """A while loop."""
        going = self.variable(condition)
        with self.function.repeat(self.value(going)):
            yield
            self.assign(going, condition)

    def ask_for_rounds(self, count: Size, later_tasks: Size) -> None:
        """Has the kernel run that many times, each with its `round`, and with a wait between them.

        After the first round only the first `later_tasks` run, and they may take no pieces from the
        counters. Scratch lasts from round to round.
        """
        with self.when(below(self.task + self.round, 1)):
            self.store(self.call_fields[CallField.ROUNDS], lift(count))
            self.store(self.call_fields[CallField.LATER_TASKS], lift(later_tasks))

    def share(self, count: Size) -> tuple[Size, Size]:
        """This task's even share of a range, as its start and length."""
        start = self.index(count * self.task // self.tasks)
        return start, self.index(count * (self.task + 1) // self.tasks - start)

    @contextlib.contextmanager
    def _pieces(self, count: Size, run: Size) -> Iterator[tuple[Size, Size]]:
        """Loops over the parts of a range that this task takes. They end where runs do."""
        counters, self.counters = self.counters, None
        if counters is None:
            yield self.share(count)
            return
        count, pieces = self.index(sizes.maximum(count, 0)), self.pieces
        shares = sizes.minimum(self.tasks, (pieces - 1) * sharing.HELPED_SHARES + 1)
        with self.loop(sizes.minimum(shares, sharing.HELPED_SHARES)) as turn:
            owner = self.index((self.task + turn) % self.tasks)
            first, end = (self.index(count * (owner + i) // self.tasks) for i in (0, 1))
            piece = self.variable(lift(-1))

            def take() -> None:
                with self.when(below(1, pieces)):
                    counter = self.size(counters + owner * COUNTER_BYTES)
                    self.assign(piece, lift(self._name(sharing.take_next(self.function, counter))))
                with self.otherwise():
                    self.assign(piece, piece + 1)

            def edge(number: Size) -> Size:
                even = self.index(first + (end - first) * number // pieces)
                is_last = below(pieces - 1, number)
                return self.integer(where(is_last, end, sizes.maximum(even // run * run, first)))

            take()
            with self.repeat(piece < pieces):
                number = self.integer(piece)
                start = edge(number)
                yield start, self.index(edge(number + 1) - start)
                take()

    @contextlib.contextmanager
    def shared(
        self, outer: Sequence[Size], inner: Size, split_runs: bool = False
    ) -> Iterator[tuple[Shape, Size, Size]]:
        """Loops over this task's part of a nest: an outer index, and a run's start and length.

        With `split_runs`, a run is cheap to start, so the pieces of the work may be shorter.
        """
        with (
            self._pieces(sizes.product(outer) * inner, 1 if split_runs else inner) as (
                start,
                count,
            ),
            self.when(below(0, count)),
        ):
            if sizes.product(outer) == 1:
                yield (0,) * len(outer), start, count
                return
            first = self.index(start // inner)
            with self.loop(sizes.ceildiv(start + count, inner) - first, first) as flat:
                begin = self.index(sizes.maximum(start - flat * inner, 0))
                end = sizes.minimum(start + count - flat * inner, inner)
                index = tuple(map(self.index, sizes.unravel(self.index(flat), outer)))
                yield index, begin, self.index(end - begin)

    def lane(self, extent: Size, width: int) -> Size:
        """The lanes with which to cover an extent: at most `width`."""
        while width > 1 and sizes.bounds(extent)[1] <= width // 2:
            width //= 2
        return Lane(width) if width > 1 else 0

    @staticmethod
    def width_of(value: Expr) -> int:
        return width_of(value)

    def width_for(self, value: Expr, extent: Size) -> int:
        """Of the vectors in which to compute a value: several at once, if its chain is long."""
        is_long = any(operands_of(term, *POLYNOMIALS, "level") for term in walk(value))
        if not is_long:
            return self.lanes
        return self.wide if isinstance(extent, int) else 2 * self.lanes  # a rest would be masked

    def vectors(self, extent: Size, width: int = 0, split: bool = False) -> Iterator[Size]:
        """Covers a range. The loop's body is emitted for the whole vectors and for the rest.

        With `split`, the range is shared between the tasks.
        """
        lane = self.lane(extent, width or self.lanes)
        if not isinstance(rest := extent % width_of(lane), int) or rest == 0:
            yield from self.masked_vectors(extent, lane, split)
            return
        yield from self.masked_vectors(extent - rest, lane, split)
        with self.when(self._is_last_task if split else TRUE):  # masks are slow on some CPUs
            if rest > self.lanes and rest.bit_count() > 1:  # LLVM narrows odd vectors badly
                first = 1 << rest.bit_length() - 1
                yield extent - rest + Lane(first)
                rest -= first
            yield extent - rest + (Lane(rest) if rest > 1 else 0)

    def masked_vectors(self, extent: Size, lane: Size, split: bool = False) -> Iterator[Size]:
        """As `vectors`, but the rest has the same lanes, so it can use the same registers."""
        width = width_of(lane)
        whole = extent // width
        if whole != 0:
            start, count = self.share(whole) if split else (0, whole)
            with self.loop(count, start) as vector:
                yield vector * width + lane
        rest = extent - whole * width
        if rest != 0:
            assert isinstance(lane, Lane)
            with self.when(below(0, rest) & (self._is_last_task if split else TRUE)):
                count = operations.cast(self.size(rest), "int32")
                numbers = tirx.Ramp(constant(0, "int32"), constant(1, "int32"), width)
                with self.masked(lane, tirx.LT(numbers, operations.spread(count, width))):
                    yield whole * width + lane

    @property
    def _is_last_task(self) -> Expr:
        return below(self.tasks - 2, self.task)

    def call(self, routine: Routine, *arguments: Size) -> None:
        self.routines[routine] = len(arguments)
        self.call_symbol(symbol_for(repr(routine)), *arguments)

    def call_symbol(self, symbol: str, *arguments: Size) -> None:
        self.next_statement()
        self.function.add(operations.extern(symbol, "int32", *map(self.size, arguments)))

    @contextlib.contextmanager
    def flushing_denormals(self, wanted: bool = True) -> Iterator[None]:
        """Takes denormals for zero where they would be slow, then restores the thread's mode."""
        if not (wanted and self.target.has_slow_denormals):
            yield
            return
        modes = self.on_stack("int32", 2)

        def move(instruction: str, place: Pointer) -> None:
            pointer = self.raw_pointer(place.address)
            self.function.add(operations.intrinsic(f"x86.sse.{instruction}", "void", pointer))

        move("stmxcsr", modes)
        self.store(modes[1], modes[0] | _FLUSH_INPUTS_AND_RESULTS)
        move("ldmxcsr", modes + 1)
        yield
        move("ldmxcsr", modes)

    # Registers

    def index(self, size: Size) -> Size:
        """Computes a size that is not negative here, once."""
        if isinstance(size, int | Symbol | Axis):
            return size
        return self._name(self._now(lift(size)))

    def integer(self, value: Expr) -> Size:
        """Reads an integer that is not negative here, once, for use as a size or an address."""
        return self._name(self._now(value.astype("int64")))

    def bind(self, symbol: Symbol, value: Expr) -> None:
        self.bound[symbol] = self._now(value.astype("int64"))

    def variable(self, initial: Expr, lane: Size = 0) -> Expr:
        """A register, which is a vector if its value or `lane` is."""
        return self.variables([initial], lane)[0]

    def variables(self, values: Sequence[Expr], lane: Size = 0) -> list[Expr]:
        """Several at once, so that what they share is computed once."""
        self.next_statement()
        return [
            self._register(
                self.function.keep(self.value(value, width_of(value, lane))), value, lane
            )
            for value in values
        ]

    def _register(self, variable: Tir, like: Expr, lane: Size) -> Expr:
        self.bound[handle := object()] = variable
        return node(Register, like.dtype, handle, lane_of(like, lane))

    def assign(self, variable: Expr, value: Expr) -> None:
        register, mask = self.bound[Register.of(variable).handle], self.masks.get(lane_of(variable))
        new = self._now(value, width_of(variable))
        self.function.assign(register, new if mask is None else tirx.Select(mask, new, register))

    def shuffle(self, a: Expr, b: Expr, picks: Sequence[int], lane: Size = 0) -> Expr:
        """Picks lanes from two vectors laid end to end. The result has `lane`, or else theirs."""
        mixed = operations.shuffle([self._now(a), self._now(b)], picks)
        return self._register(self.function.keep(mixed), lift(0, a.dtype), lane or lane_of(a) or 0)

    def intrinsic(self, name: str, *operands: Expr) -> Expr:
        """Calls one of LLVM's intrinsics, whose result is like its first operand."""
        given = [self._now(operand) for operand in operands]
        result = operations.intrinsic(name, str(given[0].ty.dtype), *given)
        return self._register(self.function.keep(result), operands[0], 0)

    def across(self, kind: str, vector: Expr) -> Expr:
        """The reduction of a vector's lanes."""
        total = self._across(kind, self._now(vector), width_of(vector))
        return self._register(total, lift(0, vector.dtype), 0)

    def _across(self, kind: str, vector: Tir, width: int) -> Tir:
        while width > 1:
            if width == 2 and kind in ("max", "min"):  # of scalars, LLVM would branch on the data
                both = OPERATIONS[kind](vector, operations.shuffle([vector], [1, 0]))
                return self.function.keep(operations.shuffle([both], [0]))
            assert width % 2 == 0 or kind in ("max", "min"), "the middle lane would count twice"
            width, second = -(-width // 2), width // 2
            halves = (operations.shuffle([vector], range(i, i + width)) for i in (0, second))
            vector = self.function.keep(OPERATIONS[kind](*halves))
        return vector

    def hoist(self, value: Any, only_reductions: bool = False) -> None:
        """Computes here, for the rest of the block, the parts of a value that can be."""

        def is_ready(term: Term) -> bool:
            if not isinstance(term, Expr):
                return False
            if not all(axis in self.bound or isinstance(axis, Lane) for axis in term.axes):
                return False
            if find(Accumulator, term):
                return False
            return bool(reductions(term)) if only_reductions else True

        def is_open(term: Term) -> bool:
            return not is_ready(term) and not isinstance(term, Guarded)

        for term in walk(parts(value) if isinstance(value, tuple) else value, is_open):
            if is_ready(term) and not isinstance(term, Constant | Register):
                self.function.remember(term, self.value(term))

    def reduce(self, value: Reduction) -> Tir:
        kind, body = value.kind, value.body
        self.hoist(body, only_reductions=True)
        body, axes = split_axes(body, value.over)
        body, axes = merge_axes(body, by_falling_stride(body, axes))
        outer_lane, last = lane_of(value), axes[-1]
        along = outer_lane is None and is_nearly_dense_along(body, last)
        lane = self.lane(last.extent, self.wide) if along else 0
        width = width_of(outer_lane, lane)
        total = self.function.keep(self.value(identity_of(kind, value.dtype), width))
        so_far = self._register(total, value, lane)
        terms, part = sizes.product(axis.extent for axis in axes), _LONGEST_SUM * width_of(lane)
        is_long = kind == "add" and value.is_float and sizes.bounds(terms)[1] > part
        with contextlib.ExitStack() as loops:
            index = {axis: loops.enter_context(self.loop(axis.extent)) for axis in axes[:-1]}
            first: Size = 0
            count, partial = last.extent, so_far
            if is_long:
                first = loops.enter_context(self.loop(sizes.ceildiv(count, part))) * part
                count = sizes.minimum(count - first, part)
                partial = self.variable(identity_of(kind, value.dtype), lane_of(so_far) or 0)
            for position in self.masked_vectors(count, lane):
                item = substitute(body, index | {last: first + position})
                if kind == "add" and (factors := operands_of(item, "mul")):
                    self.assign(partial, apply("fma", *factors, partial))
                else:
                    self.assign(partial, apply(kind, partial, item))
            if is_long:
                self.assign(so_far, so_far + partial)
        return self._across(kind, total, width_of(lane))

    # Memory

    def store(self, place: Expr, value: Expr) -> None:
        self.next_statement()
        self.write(Read.of(place), value)

    def copy(self, destination: Expr, source: Expr, count: Size) -> None:
        """That many elements, from those two on."""
        self.next_statement()
        pointers = (self.raw_pointer(address_of(each)) for each in (destination, source))
        size = self.size(count * np.dtype(source.dtype).itemsize)
        is_volatile = constant(False, "bool")
        self.function.add(operations.intrinsic("memmove", "void", *pointers, size, is_volatile))

    def scratch(self, dtype: str, count: Size) -> Pointer:
        """Declares a layer-scope tensor of this task's own. The planner places it in the arena."""
        pointer = Pointer(self.scratch_address + self.scratch_bytes, dtype)
        self.scratch_bytes += sizes.round_up(count * np.dtype(dtype).itemsize, ALIGNMENT)
        return pointer

    def in_other_scratch(self, distance: Size, own: Pointer) -> Pointer:
        """Where the task that many further on has what this one has at a place in its scratch."""
        return Pointer(self.index(own.address + distance * self.scratch_stride), own.dtype)

    def on_stack(self, dtype: str, count: int) -> Pointer:
        first = tirx.BufferLoad(self.function.local(dtype, count), [constant(0)])
        address = operations.call("reinterpret", "int64", tirx.address_of(first))
        return Pointer(self._name(address), dtype)

    def prefetch(self, address: Size) -> None:
        """Starts to bring a line into the second-level cache.

        Any address is safe. But on Intel's CPUs one in a page that is not mapped, or not yet
        touched, costs a walk of the page tables every time.
        """
        for_reading, second_level, data = (constant(value, "int32") for value in (0, 2, 1))
        pointer = self.raw_pointer(address)
        self.function.add(
            operations.intrinsic("prefetch", "void", pointer, for_reading, second_level, data)
        )

    def finish(self, symbol: str) -> tirx.PrimFunc:
        self.function.leave()
        return self.function.finish(symbol)
