"""The time loop of linear attention.

The columns of a state never meet. So a task takes a strip of a few vectors' width through all the
tokens, while that strip stays in the first-level cache. A token costs one pass over it, which
updates it, reads it for this token's query, and reads it for the next token's key.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tvm_ep.compiler.backend import Schedule
from tvm_ep.compiler.ir.expr import Expr, Pointer, Read, address_of, below, const, fma
from tvm_ep.compiler.ir.linear_attention import LinearAttention
from tvm_ep.compiler.ir.sizes import Size, ceildiv, minimum, product
from tvm_ep.compiler.ir.term import substitute

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_REGISTERS_FOR_A_VECTOR = 8  # of the strip's width: three sums, its element, and those they share
_COST_OF_A_COPY = 24  # in multiply-adds: a state has left the cache since the last run


@dataclass(frozen=True)
class StripsThroughTime(Schedule[LinearAttention]):
    strategy = "strips through time"

    def work(self, attention: LinearAttention) -> Size:
        return (
            attention.flops // 2 + product(axis.extent for axis in attention.nest) * _COST_OF_A_COPY
        )

    def emit(self, code: CodeWriter, attention: LinearAttention) -> None:
        width = code.lanes * max(code.target.registers // _REGISTERS_FOR_A_VECTOR, 1)
        memory = code.scratch(attention.value.dtype, attention.depth.extent * width)
        whole = attention.feature.extent // width
        rest = attention.feature.extent - whole * width
        with (
            code.flushing_denormals(),  # a state decays towards them
            code.shared([attention.head.extent], whole + minimum(rest, 1), split_runs=True) as part,
        ):
            (head,), first, count = part
            own = substitute(attention, {attention.head: head})
            with code.loop(count, first) as strip:
                for length, is_taken in (
                    (minimum(width, whole * width), below(strip, whole)),
                    (rest, ~below(strip, whole)),
                ):
                    with code.when(is_taken):
                        for column in code.vectors(length, width):
                            _Strip(code, own, strip * width, column, memory, width).run()


@dataclass(frozen=True)
class _Strip:
    """Some neighbouring columns of one head's state."""

    code: CodeWriter
    kernel: LinearAttention
    first: Size  # its first column in the state
    column: Size  # its columns from there on, as the lanes of a wide vector
    memory: Pointer
    pitch: int

    def _at(self, value: Expr, time: Size = 0, row: Size = 0, member: Size = 0) -> Expr:
        kernel = self.kernel
        axes = kernel.time, kernel.depth, kernel.member, kernel.feature
        index = time, row, member, self.first + self.column
        return substitute(value, dict(zip(axes, index, strict=True)))

    def _prefetch(self, element: Expr, count: Size, time: Size = 0, row: Size = 0) -> None:
        """Starts to fetch that many floats, from the strip's or the key's start."""
        start = replace(self, column=0)._at(element, time, row)
        if isinstance(start, Read):
            line = self.code.target.cache_line_bytes
            with self.code.loop(ceildiv(count * 4, line)) as number:
                self.code.prefetch(address_of(start) + number * line)

    def _state(self, row: Size) -> Expr:
        return self.memory[row * self.pitch + self.column]

    def _sum(self) -> Expr:
        return self.code.variable(const(0, self.memory.dtype), self.column)

    def run(self) -> None:
        code, kernel = self.code, self.kernel
        recalled = self._sum()
        with code.loop(kernel.depth.extent) as row:
            self._prefetch(kernel.store, self.pitch, row=row)
            code.store(self._state(row), self._at(kernel.value, row=row))
            with code.when(below(0, kernel.time.extent)):
                self._recall(recalled, self._state(row), 0, row)
        with code.loop(kernel.time.extent) as time:
            self._take_token(time, recalled)
        with code.loop(kernel.depth.extent) as row:
            code.store(self._at(kernel.store, row=row), self._state(row))

    @property
    def _decays_by_row(self) -> bool:
        return self.kernel.decay is not None and self.kernel.depth in self.kernel.decay.axes

    def _recall(self, total: Expr, state: Expr, time: Size, row: Size) -> None:
        """Adds a row's part of keys @ S. A decay of the whole state is applied to the sum."""
        kernel = self.kernel
        if kernel.rate:
            key = (
                kernel.keys * kernel.decay if kernel.decay and self._decays_by_row else kernel.keys
            )
            self.code.assign(total, fma(self._at(key, time, row), state, total))

    def _take_token(self, time: Size, recalled: Expr) -> None:
        code, kernel = self.code, self.kernel
        decay = kernel.decay
        if decay and not self._decays_by_row:
            decay = code.variable(self._at(decay, time))
        news = self._at(kernel.values.element, time)
        if kernel.rate:
            known = recalled * decay if decay and not self._decays_by_row else recalled
            news = (news - known) * self._at(kernel.rate, time)
        news, total = code.variable(news, self.column), self._sum()
        code.assign(recalled, const(0, recalled.dtype))
        following = code.index(minimum(time + 1, kernel.time.extent - 1))
        # Tokens lie too far apart for the CPU to foresee the next.
        later = code.index(minimum(time + 2, kernel.time.extent - 1))
        for element in (kernel.keys, kernel.queries):
            self._prefetch(element, kernel.depth.extent, later)
        for element in (kernel.values.element, kernel.output):
            self._prefetch(element, self.pitch, later)
        with code.loop(kernel.depth.extent) as row:
            old = self._state(row) * self._at(decay, time, row) if decay else self._state(row)
            new = code.variable(fma(self._at(kernel.keys, time, row), news, old))
            code.assign(total, fma(self._at(kernel.queries, time, row), new, total))
            self._recall(recalled, new, following, row)
            code.store(self._state(row), new)
        code.store(self._at(kernel.output, time), total * kernel.scale)
        if kernel.member.extent != 1:
            with code.loop(kernel.member.extent - 1, 1) as member:
                total = self._sum()
                with code.loop(kernel.depth.extent) as row:
                    query = self._at(kernel.queries, time, row, member)
                    code.assign(total, fma(query, self._state(row), total))
                code.store(self._at(kernel.output, time, member=member), total * kernel.scale)
