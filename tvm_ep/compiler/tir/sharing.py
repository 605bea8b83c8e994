"""How the tasks of a kernel deal out its work.

Each task has an even share, cut into pieces that it takes in turn from a counter. When its own are
gone it helps its neighbours, so a slow core holds up nobody. The pieces are the same whoever takes
them, and so are the bits of the answer.
"""

from tvm_ep.compiler.tir.function import Function
from tvm_ep.compiler.tir.operations import Tir, extern

HELPED_SHARES = 4  # a task's own included; more would cost more to look at than they save


def take_next(function: Function, counter: Tir) -> Tir:
    """Adds one to the int64 at an address, atomically. Returns what it was."""
    function.import_llvm(
        "define i64 @take_next(i64 %address) {",
        "%counter = inttoptr i64 %address to ptr",
        "%taken = atomicrmw add ptr %counter, i64 1 monotonic",
        "ret i64 %taken }",
    )
    return extern("take_next", "int64", counter)
