"""Attention's keys and values. The sizes of a run decide in which way each is multiplied."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.attention.halves import RoundedPanels
from tvm_ep.compiler.cpu.formats.precision import in_halves
from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.cpu.matmul.panels import Matrix, Panels, Range, Rows
from tvm_ep.compiler.cpu.matmul.unpacked import multiply_unpacked
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.attention import Attention
from tvm_ep.compiler.ir.expr import FALSE, TRUE, Expr, below
from tvm_ep.compiler.ir.graph import current
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum, round_up, terms_of, typical

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_LARGEST_GROUP = 8  # of queries whose sums are in registers together
_KEY_BLOCK = 128  # whose weights share a scale in 16 bits, if their number is not known
_SMALLEST_ROUNDED_HEAD = 32
_WORTH_ROUNDING = 8192  # a head's size times its queries or its keys, whichever are fewer


@dataclass(frozen=True)
class Tiles:
    """For one of the two products."""

    plain: Tile
    rounded: Tile | None = None
    is_rounded: Expr = FALSE

    @staticmethod
    def for_keys(step: Attention, target: Target, vectors: int | None) -> Tiles:
        if not (vectors or isinstance(step.key.extent, int)) and target.vector_bytes == 64:
            vectors = 1 if target.splits_vectors else 2  # a short text would not fill a wider panel
        plain = Tile.choose(target, step.score.dtype, step.key.extent, vectors)
        size = step.depth.extent
        if not (isinstance(size, int) and _may_round(step, size)):
            return Tiles(plain)
        rounded = Tile.choose(target, in_halves(target, size), step.key.extent)
        return Tiles(plain, rounded, _is_long(step, size, rounded, target))

    @staticmethod
    def for_values(step: Attention, target: Target) -> Tiles:
        size, keys = step.feature.extent, step.key.extent
        plain = Tile.choose(target, step.score.dtype, size)
        if not _may_round(step, size):
            return Tiles(plain)
        is_whole = isinstance(keys, int) and (step.first_key, step.end_key) == (0, keys)
        blocks = in_halves(target, max(typical(keys), 1) if is_whole else _KEY_BLOCK)
        rounded, seen = Tile.choose(target, blocks, size), step.likely_keys
        fills_blocks = ~below(4 * seen, 3 * round_up(seen, blocks.block))
        is_long = _is_long(step, size, rounded, target)
        return Tiles(plain, rounded, is_long if is_long is FALSE else is_long & fills_blocks)


def group_of(queries: Size) -> int:
    """How many of them are multiplied together by a matrix that is not packed."""
    factor = math.gcd(*terms_of(queries).values())
    return max(n for n in range(1, _LARGEST_GROUP + 1) if factor % n == 0)


def _may_round(step: Attention, size: Size) -> bool:
    is_allowed = current().settings.precision_of(current().nodes) != "highest"
    return is_allowed and step.score.dtype == "float32" and typical(size) >= _SMALLEST_ROUNDED_HEAD


def _is_long(step: Attention, size: Size, tile: Tile, target: Target) -> Expr:
    """Whether the products save more than the rounding costs."""
    cost = tile.arithmetic.dot.cost_on(target)
    if cost >= 1:
        return FALSE
    slowness = 1 if cost <= 0.5 else 2
    shortest = max(slowness * _WORTH_ROUNDING // typical(size), _KEY_BLOCK // 2)
    return ~below(minimum(step.query.extent, step.likely_keys), shortest)


class Operand:
    """Declares its scratch. It multiplies `rows` at once, and packs for more than `few`."""

    def __init__(
        self, code: CodeWriter, step: Attention, matrix: Matrix, tiles: Tiles, rows: int, few: int
    ) -> None:
        self._code, self._key, self.matrix = code, step.key, matrix
        queries = step.query.extent
        self._group = group_of(queries)
        self.is_packed = below(few, queries)
        room = step.key.extent * minimum(maximum(queries - few, 0), 1)
        (_, steps), (_, columns) = self._ranges((0, room))
        self._ways: list[tuple[Expr, Panels | RoundedPanels]] = []
        if tiles.rounded and tiles.is_rounded is not FALSE:
            rounded = RoundedPanels.declare(code, tiles.rounded, steps, columns, rows)
            self._ways.append((tiles.is_rounded, rounded))
        if self.is_packed is not FALSE and tiles.is_rounded is not TRUE:
            plain = Panels.declare(code, tiles.plain, steps, columns)
            self._ways.append((self.is_packed & ~tiles.is_rounded, plain))
        # The ranges of a product start at multiples of these, and reach up to the next ones.
        self.column_unit = math.lcm(*(panels.tile.width for _, panels in self._ways))
        self.step_unit = math.lcm(*(p.tile.arithmetic.step_depth for _, p in self._ways))

    def _ranges(self, keys: Range) -> list[Range]:
        """Of the steps and of the columns."""
        axes = self.matrix.step, self.matrix.column
        return [keys if axis is self._key else (0, axis.extent) for axis in axes]

    def part(self, keys: Range) -> Matrix:
        return self.matrix.part(self._key, *keys)

    def pack(self, keys: Range) -> None:
        for is_taken, panels in self._ways:
            with self._code.when(is_taken):
                panels.pack(self._code, self.part(keys))

    def multiply(self, rows: Rows, keys: Range, first_packed: Size) -> None:
        for is_taken, panels in self._ways:
            with self._code.when(is_taken):
                steps, columns = self._ranges((keys[0] - first_packed, keys[1]))
                panels.multiply(self._code, rows, steps, columns)
        if self.is_packed is not TRUE:
            with self._code.when(~self.is_packed):
                multiply_unpacked(self._code, rows, self.part(keys), self._group)
