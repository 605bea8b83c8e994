"""A TIR function under construction: its statements, registers and memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tvm import ir, tirx

from tvm_ep.compiler.tir.operations import Tir, constant, type_of, vector_type


class Function:
    """A C function of 64-bit integers that returns 0. Pointers travel as integers."""

    def __init__(self, arity: int) -> None:
        self.parameters = [tirx.Var(f"p{i}", "int64") for i in range(arity)]
        self._declarations: list[Tir] = []
        self._blocks: list[list[Tir]] = [[]]
        self._known: list[dict[Any, Tir]] = [{}]
        self._imported: dict[str, None] = {}

    def add(self, statement: Tir) -> None:
        is_statement = isinstance(statement, tirx.Stmt)
        self._blocks[-1].append(statement if is_statement else tirx.Evaluate(statement))

    def remember(self, key: Any, value: Tir) -> None:
        """Keeps a value for the rest of the current block."""
        self._known[-1][key] = value

    def recall(self, key: Any) -> Tir:
        return next((known[key] for known in reversed(self._known) if key in known), None)

    @contextlib.contextmanager
    def block(self, wrap: Callable[[Tir], Tir]) -> Iterator[None]:
        self._blocks.append([])
        self._known.append({})
        yield
        self._known.pop()
        self.add(wrap(_sequence(self._blocks.pop())))

    def when(self, condition: Tir) -> contextlib.AbstractContextManager[None]:
        return self.block(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other side of the `when` that has just ended."""
        last = self._blocks[-1].pop()
        return self.block(lambda body: tirx.IfThenElse(last.condition, last.then_case, body))

    @contextlib.contextmanager
    def loop(self, extent: Tir) -> Iterator[Tir]:
        index = tirx.Var("i", "int64")
        # Through a register, so that TVM's analyser does not work on the extent.
        extent = extent if isinstance(extent, tirx.IntImm) else self.keep(extent)
        with self.block(
            lambda body: tirx.For(index, constant(0), extent, tirx.ForKind.SERIAL, body)
        ):
            yield index

    def repeat(self, condition: Tir) -> contextlib.AbstractContextManager[None]:
        return self.block(lambda body: tirx.While(condition, body))

    def local(self, dtype: str, count: int = 1) -> Tir:
        """A few values on the stack, which LLVM keeps in registers where it can."""
        buffer = tirx.decl_buffer((constant(count),), dtype, "register", scope="local", layout=None)
        self._declarations.append(tirx.AllocBuffer(buffer))
        return buffer

    def variable(self, dtype: str, lanes: int) -> Tir:
        """A register, as the expression that reads it. TVM stores truth values as bytes."""
        stored = self.local(vector_type("uint8" if dtype == "bool" else dtype, lanes))
        value = tirx.BufferLoad(stored, [_ZERO])
        return tirx.Cast(vector_type(dtype, lanes), value) if dtype == "bool" else value

    def assign(self, variable: Tir, value: Tir) -> None:
        if isinstance(variable, tirx.Cast):
            variable, value = variable.value, tirx.Cast(variable.value.ty, value)
        self.add(tirx.BufferStore(variable.source, value, [_ZERO]))

    def keep(self, value: Tir) -> Tir:
        """Computes a value here, once. `tirx.Bind` would have TVM's analyser expand it again."""
        variable = self.variable(*type_of(value))
        self.assign(variable, value)
        return variable

    def memory(self, address: Tir, dtype: str) -> Tir:
        stored = "uint8" if dtype == "bool" else dtype
        buffer = tirx.decl_buffer((constant(1),), stored, "m", data_alignment=1, layout=None)
        self.add(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, address)))
        return buffer

    def import_llvm(self, *lines: str) -> None:
        """Functions in LLVM's own language, for what TIR cannot say. Calls to them are inlined."""
        self._imported["\n".join(lines)] = None

    def leave(self) -> None:
        self.add(tirx.Return(constant(0, "int32")))

    def finish(self, symbol: str) -> tirx.PrimFunc:
        body = _sequence([*self._declarations, *self._blocks[0]])
        for text in self._imported:
            body = tirx.AttrStmt(_ZERO, "pragma_import_llvm", ir.StringImm(text), body)
        function = tirx.PrimFunc(self.parameters, body, ir.PrimType("int32"))
        return function.with_attr("global_symbol", symbol)


_ZERO = constant(0)


def _sequence(statements: list[Tir]) -> Tir:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(_ZERO)
