"""Products of uint8 and int8, in fours, giving int32.

Where the CPU has no instruction for that, its fast way saturates unless the weights are small. So
that way is taken only if they turn out to be, and otherwise the rows are widened to 16 bits.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvm_ep.compiler.backend import Knobs
from tvm_ep.compiler.cpu.gemm import Gemm
from tvm_ep.compiler.cpu.microkernel import Tile
from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.ir.expr import FALSE, TRUE, Expr, Pointer, lift
from tvm_ep.compiler.ir.graph import weight
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.runtime.recipe import Recipe

if TYPE_CHECKING:
    from tvm_ep.compiler.tir.code import CodeWriter

_SMALL_WEIGHT = 2**15 // (2 * 255)  # two products of it fit 16 bits
_LOW_BYTES = 0x00FF00FF00FF00FF


@dataclass(frozen=True)
class ByteGemm(Gemm):
    takes_bytes: Expr = FALSE  # whether the fast way is exact

    def scheduled(self, target: Target, knobs: Knobs) -> Gemm:
        recipe = self.right.element.args[0].recipe
        takes_bytes = TRUE if target.has_byte_dot else FALSE
        if recipe and target.has_saturating_byte_dot and not target.has_byte_dot:
            takes_bytes = weight(Recipe("magnitude", (), "int32", (recipe,)))[()] <= _SMALL_WEIGHT
        return Gemm.scheduled(dataclasses.replace(self, takes_bytes=takes_bytes), target, knobs)

    def _prepare_rows(self, code: CodeWriter, table: Pointer, rows: Size) -> None:
        """Each word becomes two: one of its even bytes, and one of its odd ones."""
        if self.takes_bytes is TRUE:
            return
        steps = self.depth.extent // 4
        copies = code.scratch("int64", self.tap.extent * self.row_block * steps)
        with code.when(~self.takes_bytes), code.loop(self.tap.extent) as tap, code.loop(rows) as i:
            entry = tap * self.row_block + i
            words, copy = Pointer(code.integer(table[entry]), "uint32"), copies + entry * steps
            for step in code.vectors(steps):
                word = words[step].astype("int64")
                code.store(copy[step], (word | word << 24) & _LOW_BYTES)
            code.store(table[entry], lift(copy.address))

    def _multiply(self, code: CodeWriter, tile: Tile, *operands: Any) -> None:
        ways = {"dot_of_bytes": self.takes_bytes, "dot_of_pairs": ~self.takes_bytes}
        for operation, condition in ways.items():
            if condition is not FALSE:
                with code.when(condition):
                    own = dataclasses.replace(tile, operation=operation)
                    super()._multiply(code, own, *operands)
