"""Compiles functions with LLVM, side by side, and links them into one library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from tvm_ep.compiler.cpu.target import Target
from tvm_ep.compiler.dump import dump
from tvm_ep.compiler.ir.sizes import Size
from tvm_ep.compiler.program.kernel_functions import (
    Instance,
    TirFunction,
    emit_kernel,
    emit_routine,
)
from tvm_ep.compiler.tir.code import Routine, symbol_for
from tvm_ep.errors import CompileError
from tvm_ep.runtime import cpu

_REMEMBERED = 2048  # functions, so that a variant or a retuned model compiles only what is new
_MOST_THREADS = 8


@dataclass(frozen=True)
class _Compiled:
    code: Future[bytes]
    routines: dict[Routine, int]
    scratch_bytes: Size


_remembered: OrderedDict[tuple[Target, str], _Compiled] = OrderedDict()


class ObjectFiles:
    """The object files of one program."""

    def __init__(self, target: Target, pool: ThreadPoolExecutor) -> None:
        self.target, self._pool = target, pool
        self._functions: dict[str, _Compiled] = {}
        self._glue: list[Future[bytes]] = []
        self.kernels: dict[str, int] = {}  # each one's number, by its symbol

    def add_kernel(self, instance: Instance) -> Size:
        """Starts to compile it, if it is new. Returns the scratch bytes of each of its tasks."""
        self.kernels.setdefault(instance.symbol, len(self.kernels))
        compiled = self._add(instance.symbol, lambda: emit_kernel(instance, self.target))
        return instance.in_caller(compiled.scratch_bytes)

    def add_glue(self, functions: Sequence[Any]) -> None:
        """Long, straight code, on which optimisation would be wasted."""
        self._glue.append(self._pool.submit(_compile, functions, self.target, 1))

    def _add(self, symbol: str, emit: Callable[[], TirFunction]) -> _Compiled:
        if symbol not in self._functions:
            compiled = _remembered.get((self.target, symbol))
            if compiled is None:
                source = emit()
                code = self._pool.submit(_compile, [source.function], self.target, 2)
                compiled = _Compiled(code, source.routines, source.scratch_bytes)
            self._functions[symbol] = compiled
            for routine, arity in compiled.routines.items():
                self._add(
                    symbol_for(repr(routine)), partial(emit_routine, routine, arity, self.target)
                )
        return self._functions[symbol]

    def link(self, progress: Callable[[int, int], None]) -> bytes:
        pending = [compiled.code for compiled in self._functions.values()] + self._glue
        with tempfile.TemporaryDirectory(prefix="tvm_ep_") as folder:
            objects = [Path(folder, f"{number}.o") for number in range(len(pending))]
            for done, (path, code) in enumerate(zip(objects, pending, strict=True), 1):
                path.write_bytes(code.result())
                progress(done, len(pending))
            self._remember()
            return _link(objects, Path(folder, "program.so"), self.target)

    def _remember(self) -> None:
        for symbol, compiled in self._functions.items():
            _remembered[self.target, symbol] = compiled
            _remembered.move_to_end((self.target, symbol))
        while len(_remembered) > _REMEMBERED:
            _remembered.popitem(last=False)


@contextmanager
def building_library(target: Target) -> Iterator[ObjectFiles]:
    linker(target)  # better to hear of it before the compile than after
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        yield ObjectFiles(target, pool)
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(functions: Sequence[Any], target: Target, level: int) -> bytes:
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f for f in functions})
    dump(f"{functions[0].attrs['global_symbol']}.tir", module)
    built = tvm.get_global_func("target.build.llvm")(module, target.to_tvm(**{"opt-level": level}))
    with tempfile.TemporaryDirectory(prefix="tvm_ep_") as folder:
        built.write_to_file(path := f"{folder}/function.o")
        return Path(path).read_bytes()


def linker(target: Target) -> list[str]:
    if target.architecture == cpu.host().architecture:
        choices = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    else:
        choices = [f"{target.architecture}-linux-gnu-gcc"]
    for command in map(shlex.split, choices):
        if command and shutil.which(command[0]):
            return command
    raise CompileError(
        f"no C toolchain to link with: looked for {', '.join(choices)}. "
        "Install gcc or clang (on Debian: apt install gcc), or set CC"
    )


def _link(objects: Sequence[Path], library: Path, target: Target) -> bytes:
    listing = library.with_suffix(".txt")  # a command line would be too short for them all
    listing.write_text("\n".join(path.name for path in objects))
    flags = ["-shared", "-s", "-Wl,-Bsymbolic", "-Wl,-z,noexecstack", "-o", library.name]
    command = [*linker(target), *flags, f"@{listing.name}", "-lm"]
    result = subprocess.run(
        command, cwd=library.parent, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise CompileError(
            f"the C toolchain ({command[0]}) could not link: {result.stderr[-2000:]}"
        )
    return library.read_bytes()
