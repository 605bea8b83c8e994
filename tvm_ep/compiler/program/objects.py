"""Compiles functions with LLVM, side by side, and links them into one image."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.dump import dump
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.program import linker, stack
from tvm_ep.compiler.program.kernel_functions import (
    Instance,
    TirFunction,
    emit_kernel,
    emit_routine,
)
from tvm_ep.compiler.program.object_file import ObjectFile, read_object
from tvm_ep.compiler.tir.code import Routine, symbol_for
from tvm_ep.runtime.host import c_library, interruptions, memory_file
from tvm_ep.runtime.host.lock import forks_held_off

_REMEMBERED = 2048  # functions, so that a variant or a retuned model compiles only what is new
_MOST_THREADS = 8
_ELF_OVERHEAD = 4096  # bytes, beyond which an object is smaller than its assembly text


@dataclass(frozen=True)
class _Compiled:
    code: Future[ObjectFile]
    routines: dict[Routine, int]
    scratch_bytes: Size


_remembered: OrderedDict[tuple[Target, str], _Compiled] = OrderedDict()


class ObjectFiles:
    """The object files of one program."""

    def __init__(self, target: Target, pool: ThreadPoolExecutor) -> None:
        self.target, self._pool = target, pool
        self._functions: dict[str, _Compiled] = {}
        self._glue: list[Future[ObjectFile]] = []
        self.kernels: dict[str, int] = {}  # each one's number, by its symbol

    def add_kernel(self, instance: Instance) -> Size:
        """Starts to compile a kernel, if it is new. Returns the scratch bytes of each task."""
        self.kernels.setdefault(instance.symbol, len(self.kernels))
        compiled = self._add(instance.symbol, lambda: emit_kernel(instance, self.target))
        return instance.in_caller(compiled.scratch_bytes)

    def add_glue(self, functions: Sequence[Any]) -> None:
        """Starts to compile long, straight code, on which optimisation would be wasted."""
        self._glue.append(self._pool.submit(_compile, functions, self.target, 1))

    def _add(self, symbol: str, emit: Callable[[], TirFunction]) -> _Compiled:
        interruptions.checkpoint()
        if symbol not in self._functions:
            compiled = _remembered.get((self.target, symbol))
            if compiled is None:
                with forks_held_off():
                    source = emit()
                code = self._pool.submit(_compile, [source.function], self.target, 2)
                compiled = _Compiled(code, source.routines, source.scratch_bytes)
            self._functions[symbol] = compiled
            for routine, arity in compiled.routines.items():
                self._add(
                    symbol_for(repr(routine)), partial(emit_routine, routine, arity, self.target)
                )
        return self._functions[symbol]

    def link(self, progress: Callable[[int, int], None]) -> tuple[bytes, dict[str, int]]:
        """The image, and the offset of each function in its code."""
        pending = [compiled.code for compiled in self._functions.values()] + self._glue
        objects = []
        for code in pending:
            interruptions.checkpoint()
            objects.append(code.result())
            progress(len(objects), len(pending))
        self._remember()
        if self.target.architecture == "x86_64":
            objects.append(stack.PROBE)
        return linker.link(objects, self.target.architecture)

    def _remember(self) -> None:
        for symbol, compiled in self._functions.items():
            _remembered[self.target, symbol] = compiled
            _remembered.move_to_end((self.target, symbol))
        while len(_remembered) > _REMEMBERED:
            _remembered.popitem(last=False)


@contextmanager
def building_library(target: Target) -> Iterator[ObjectFiles]:
    pool = ThreadPoolExecutor(min(c_library.usable_cores(b""), _MOST_THREADS))
    try:
        yield ObjectFiles(target, pool)
    finally:
        pool.shutdown(cancel_futures=True)


@forks_held_off()
def _compile(functions: Sequence[Any], target: Target, level: int) -> ObjectFile:
    if target.architecture == "x86_64":
        functions = list(map(stack.guarded, functions))
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f for f in functions})
    dump(f"{functions[0].attrs['global_symbol']}.tir", module)
    built = tvm.get_global_func("target.build.llvm")(module, target.to_tvm(**{"opt-level": level}))
    return read_object(
        memory_file.saved(built, "o", lambda: len(built.inspect_source("asm")) + _ELF_OVERHEAD)
    )
