"""Links object files into an image: flat code that runs at any address, and a few words to fix.

`runtime/native/loader/image.c` loads it. No C toolchain is involved, whatever the architecture.
"""

import struct
from collections.abc import Sequence

from tvm_ep.compiler.program.object_file import ObjectFile, Relocation
from tvm_ep.errors import CompileError
from tvm_ep.runtime.host import c_library
from tvm_ep.runtime.loading import wire

_PAGE_BITS = 12

# A jump to the address in the word that follows.
_STUBS = {
    "x86_64": bytes.fromhex("ff25 02000000 cccc"),  # jmp [rip + 2]
    "aarch64": struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}
_THROUGH_A_WORD = ("GOTPCREL", "GOTPCRELX", "REX_GOTPCRELX", "ADR_GOT_PAGE", "LD64_GOT_LO12_NC")
_SCALES_OF_LOW_BITS = {
    "ADD_ABS_LO12_NC": 1,
    "LD64_GOT_LO12_NC": 8,
    **{f"LDST{8 * size}_ABS_LO12_NC": size for size in (1, 2, 4, 8, 16)},
}


def link(objects: Sequence[ObjectFile], architecture: str) -> tuple[bytes, dict[str, int]]:
    """The image, and the offset of each function in its code."""
    linker = _Linker(architecture)
    starts = [linker.add(each) for each in objects]
    for each, start in zip(objects, starts, strict=True):
        for relocation in each.relocations:
            linker.relocate(relocation, start)
    return wire.encode(bytes(linker.code), linker.fixups), linker.symbols


class _Linker:
    def __init__(self, architecture: str) -> None:
        self.code = bytearray()
        self.symbols: dict[str, int] = {}
        self.fixups: list[tuple[int, str]] = []  # a word, and the import to add or "" for the base
        self._stub = _STUBS[architecture]
        self._words: dict[int, int] = {}  # that hold the addresses of these offsets

    def add(self, file: ObjectFile) -> int:
        start = self._append(file.content, file.alignment)
        self.symbols.update((name, start + offset) for name, offset in file.symbols.items())
        return start

    def relocate(self, relocation: Relocation, start: int) -> None:
        kind, place, target = relocation.kind, start + relocation.offset, relocation.target
        value = start + target if isinstance(target, int) else self._find(target)
        if kind in _THROUGH_A_WORD:
            value = self._word_for(value)
        value += relocation.addend

        if kind in ("64", "ABS64"):
            struct.pack_into("<q", self.code, place, value)
            self.fixups.append((place, ""))
        elif kind in ("PC32", "PLT32", "PREL32") or "GOTPCREL" in kind:
            struct.pack_into("<i", self.code, place, value - place)
        elif kind in ("CALL26", "JUMP26"):
            self._set_bits(place, 0, _signed((value - place) // 4, 26))
        elif kind in ("ADR_PREL_PG_HI21", "ADR_GOT_PAGE"):
            pages = _signed((value >> _PAGE_BITS) - (place >> _PAGE_BITS), 21)
            self._set_bits(place, 29, pages & 3)
            self._set_bits(place, 5, pages >> 2)
        elif kind in _SCALES_OF_LOW_BITS:
            self._set_bits(place, 10, value % (1 << _PAGE_BITS) // _SCALES_OF_LOW_BITS[kind])
        else:
            raise CompileError(f"could not link: the relocation {kind} is not known")

    def _append(self, content: bytes, alignment: int) -> int:
        self.code += bytes(-len(self.code) % alignment) + content
        return len(self.code) - len(content)

    def _find(self, name: str) -> int:
        if name not in self.symbols:
            if not c_library.find_import(name.encode()):
                raise CompileError(f"could not link: the code needs {name}, which is no import")
            self.symbols[name] = self._append(self._stub + bytes(8), 16)
            self.fixups.append((self.symbols[name] + len(self._stub), name))
        return self.symbols[name]

    def _word_for(self, offset: int) -> int:
        if offset not in self._words:
            self._words[offset] = self._append(struct.pack("<q", offset), 8)
            self.fixups.append((self._words[offset], ""))
        return self._words[offset]

    def _set_bits(self, place: int, first: int, bits: int) -> None:
        (instruction,) = struct.unpack_from("<I", self.code, place)
        struct.pack_into("<I", self.code, place, instruction | bits << first)


def _signed(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise CompileError("could not link: the code is too large for AArch64's jumps")
    return value % (1 << bits)
