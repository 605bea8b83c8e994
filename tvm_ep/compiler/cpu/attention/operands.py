"""Attention's keys and values. The sizes of a run decide in which way each is multiplied."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm_ep.compiler.cpu.attention.masks import steepness
from tvm_ep.compiler.cpu.formats.int16_blocks import Int16Blocks
from tvm_ep.compiler.cpu.formats.precision import ceiling
from tvm_ep.compiler.cpu.matmul.in_place import InPlace
from tvm_ep.compiler.cpu.matmul.microkernel import Tile
from tvm_ep.compiler.cpu.matmul.operands import Operand, Range, Rows
from tvm_ep.compiler.cpu.matmul.panels import Matrix, Panels
from tvm_ep.compiler.cpu.matmul.rounded_panels import RoundedPanels
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.attention import Attention
from tvm_ep.compiler.ir.expr import FALSE, TRUE, Expr, below
from tvm_ep.compiler.ir.sizes import Size, maximum, minimum, round_up, terms_of, typical

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_LARGEST_GROUP = 8  # of queries whose sums are in registers together
_KEY_BLOCK = 128  # whose weights share a scale in 16 bits, if their number is not known
_SMALLEST_ROUNDED_HEAD = 32
_WORTH_ROUNDING = 8192  # a head's size times its queries or its keys, whichever are fewer


@dataclass(frozen=True)
class Tiles:
    """The tiles for one of attention's two products."""

    plain: Tile
    rounded: Tile | None = None
    is_rounded: Expr = FALSE
    ceiling: float = 0.0  # on the error that rounding may cause, over the largest output

    @staticmethod
    def for_keys(step: Attention, target: Target, vectors: int | None) -> Tiles:
        if not (vectors or isinstance(step.key.extent, int)) and target.vector_bytes == 64:
            vectors = 1 if target.splits_vectors else 2  # a short text would not fill a wider panel
        plain = Tile.choose(target, step.score.dtype, step.key.extent, vectors)
        size = step.depth.extent
        if not (isinstance(size, int) and _may_round(step, size) and steepness(step)):
            return Tiles(plain)
        rounded = Tile.choose(target, Int16Blocks.of(target, size), step.key.extent)
        return Tiles(plain, rounded, _is_long(step, size, rounded, target), ceiling())

    @staticmethod
    def for_values(step: Attention, target: Target) -> Tiles:
        size, keys = step.feature.extent, step.key.extent
        plain = Tile.choose(target, step.score.dtype, size)
        if not _may_round(step, size):
            return Tiles(plain)
        is_whole = isinstance(keys, int) and (step.first_key, step.end_key) == (0, keys)
        blocks = Int16Blocks.of(target, max(typical(keys), 1) if is_whole else _KEY_BLOCK)
        rounded, seen = Tile.choose(target, blocks, size), step.likely_keys
        fills_blocks = ~below(4 * seen, 3 * round_up(seen, blocks.block))
        is_long = _is_long(step, size, rounded, target)
        return Tiles(
            plain, rounded, is_long if is_long is FALSE else is_long & fills_blocks, ceiling()
        )


def group_of(queries: Size) -> int:
    """How many queries are multiplied together by a matrix that is not packed."""
    factor = math.gcd(*terms_of(queries).values())
    return max(n for n in range(1, _LARGEST_GROUP + 1) if factor % n == 0)


def _may_round(step: Attention, size: Size) -> bool:
    return (
        ceiling() > 0 and step.score.dtype == "float32" and typical(size) >= _SMALLEST_ROUNDED_HEAD
    )


def _is_long(step: Attention, size: Size, tile: Tile, target: Target) -> Expr:
    """Whether the products save more than the rounding costs."""
    cost = tile.format.dot.cost_on(target)
    if cost >= 1:
        return FALSE
    slowness = 1 if cost <= 0.5 else 2
    shortest = max(slowness * _WORTH_ROUNDING // typical(size), _KEY_BLOCK // 2)
    return ~below(minimum(step.query.extent, step.likely_keys), shortest)


class KeysOrValues:
    """Declares its scratch. It multiplies `rows` at once, and packs for more than `few`."""

    def __init__(
        self, code: CodeWriter, step: Attention, matrix: Matrix, tiles: Tiles, rows: int, few: int
    ) -> None:
        self._code, self._key, self.matrix = code, step.key, matrix
        queries = step.query.extent
        self._group = group_of(queries)
        self.is_packed = below(few, queries)
        room = step.key.extent * minimum(maximum(queries - few, 0), 1)
        (_, depth), (_, columns) = self._ranges((0, room))
        self._rounded: RoundedPanels | None = None
        self._plain: Panels | None = None
        self._is_rounded = tiles.is_rounded
        if tiles.rounded and tiles.is_rounded is not FALSE:
            self._rounded = RoundedPanels.declare(code, tiles.rounded, depth, columns, rows)
        if self.is_packed is not FALSE:
            self._plain = Panels.declare(code, tiles.plain, depth, columns)
        self._lacks_plain = code.variable(TRUE)
        # The ranges of a product start at multiples of these, and reach up to the next ones.
        used = [panels.tile for panels in (self._rounded, self._plain) if panels]
        self.column_unit = math.lcm(*(tile.width for tile in used))
        self.depth_unit = math.lcm(*(tile.format.chunk_depth for tile in used))

    def _ranges(self, keys: Range) -> list[Range]:
        """The ranges of the depth and of the columns that hold those keys."""
        axes = self.matrix.depth, self.matrix.column
        return [keys if axis is self._key else (0, axis.extent) for axis in axes]

    def part(self, keys: Range) -> Matrix:
        return self.matrix.part(self._key, *keys)

    def pack(self, keys: Range) -> None:
        """Rounds those keys, if that pays. They are packed in floats when first needed so."""
        if self._rounded:
            with self._code.when(self._is_rounded):
                self._rounded.pack(self._code, self.part(keys))

    def multiply(
        self, rows: Rows, keys: Range, packed: Range, allowed_error: Callable[[Size], Expr]
    ) -> None:
        """In 16 bits only if no row then errs by more than it is allowed, and else in floats."""
        code, is_pending = self._code, TRUE
        among_packed = keys[0] - packed[0], keys[1]
        if self._rounded:
            is_pending = code.variable(~self._is_rounded)
            with code.when(self._is_rounded):
                self._multiply(self._rounded, rows, among_packed)
                with code.loop(rows.count) as i:
                    error = code.variable(self._rounded.error(code, i, rows.table.depth))
                    is_close = (error < math.inf) & (error <= allowed_error(i))
                    code.assign(is_pending, is_pending | ~is_close)
        if self._plain:
            with code.when(self.is_packed & is_pending):
                with code.when(self._lacks_plain):
                    self._plain.pack(code, self.part(packed))
                    code.assign(self._lacks_plain, FALSE)
                self._multiply(self._plain, rows, among_packed)
        if self.is_packed is not TRUE:
            with code.when(~self.is_packed):
                self._multiply(InPlace(self.matrix, self._group), rows, keys)

    def _multiply(self, operand: Operand, rows: Rows, keys: Range) -> None:
        (start, _), columns = self._ranges(keys)
        operand.multiply(self._code, dataclasses.replace(rows, start=start), columns)
