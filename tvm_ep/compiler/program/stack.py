"""Making x86 code treat its stack as Windows demands, so that one image runs on every system.

Windows grows a stack by one page at a time, so a larger frame must touch each page in turn. It may
also overwrite whatever lies below the stack pointer, where System V code keeps its "red zone".
"""

from typing import Any

from tvm import ir, tirx

from tvm_ep.compiler.program.object_file import ObjectFile
from tvm_ep.compiler.tir.operations import constant, extern

# With this attribute LLVM calls the probe for a large frame, and uses no red zone. TIR cannot give
# a function an attribute, but LLVM hands this one on from a function that is inlined.
_CARRIER = """
define i32 @guard_stack() "probe-stack"="probe_stack" {
  call void asm sideeffect "", ""()
  ret i32 0
}
"""

# It reads each page of the rax bytes below its caller's stack pointer, and keeps every register.
_PROBE_CODE = bytes.fromhex(
    "51 50"  # push rcx; push rax
    "488d4c2418"  # lea rcx, [rsp + 24]
    "483d00100000 7611"  # again: cmp rax, 4096; jbe last
    "4881e900100000 8509"  # sub rcx, 4096; test [rcx], ecx
    "482d00100000 ebe7"  # sub rax, 4096; jmp again
    "4829c1 8509"  # last: sub rcx, rax; test [rcx], ecx
    "58 59 c3"  # pop rax; pop rcx; ret
)

PROBE = ObjectFile(_PROBE_CODE, alignment=16, symbols={"probe_stack": 0}, relocations=())
"""What the code of `guarded` functions must be linked with."""


def guarded(function: Any) -> Any:
    """The same TIR function, with a probe for a large frame and with no red zone."""
    body = tirx.SeqStmt([tirx.Evaluate(extern("guard_stack", "int32")), function.body])
    imported = tirx.AttrStmt(constant(0), "pragma_import_llvm", ir.StringImm(_CARRIER), body)
    return function.with_body(imported)
