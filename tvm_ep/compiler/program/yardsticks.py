"""Two bare loops whose rates no kernel can pass, compiled for this machine and ready to call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm

from tvm_ep.compiler.cpu.target import Target, resolve_target
from tvm_ep.compiler.ir.expr import Pointer, fma
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.tir.code import CodeWriter
from tvm_ep.runtime.host.lock import forks_held_off

_STREAMS = 4  # which keep more cache misses in flight than one


@dataclass(frozen=True)
class Yardstick:
    """`run` takes the address of floats and a count of rounds. Each round does `amount` of work."""

    run: Callable[[int, int], object]
    amount: int


def _arguments(code: CodeWriter) -> tuple[Pointer, Size]:
    """In tvm-ffi's convention, each follows its type's tag."""
    packed = Pointer(code.arguments[1], "int64")
    return Pointer(code.integer(packed[1]), "float32"), code.integer(packed[3])


@forks_held_off()
def _compiled(code: CodeWriter, target: Target) -> Any:
    module = tvm.IRModule({"__tvm_ffi_run": code.finish("__tvm_ffi_run")})
    return tvm.get_global_func("target.build.llvm")(module, target.to_tvm())["run"]


def multiply_adds() -> Yardstick:
    """Enough independent multiply-adds to fill every pipeline. Its amount is in operations."""
    code = CodeWriter(4, target := resolve_target())
    (floats, rounds), lane = _arguments(code), code.lane(code.lanes, code.lanes)
    places = [floats[number * code.lanes + lane] for number in range(target.registers * 3 // 4)]
    factor, *chains = code.variables([places[0] * 0.5, *places])
    with code.loop(rounds):
        for chain in chains:
            code.assign(chain, fma(chain, factor, factor))
    for place, chain in zip(places, chains, strict=True):
        code.store(place, chain)
    return Yardstick(_compiled(code, target), 2 * len(chains) * code.lanes)


def reads() -> Yardstick:
    """Sums the floats, and leaves the sum at their start. Its amount is in bytes."""
    code = CodeWriter(4, target := resolve_target())
    (floats, rounds), lane = _arguments(code), code.lane(code.lanes, code.lanes)
    total = code.variable(floats[lane])
    with code.loop(rounds) as number:
        a, b, c, d = (floats[(s * rounds + number) * code.lanes + lane] for s in range(_STREAMS))
        code.assign(total, total + ((a + b) + (c + d)))
    code.store(floats[lane], total)
    return Yardstick(_compiled(code, target), _STREAMS * target.vector_bytes)
