"""What the linker needs of an ELF object file."""

import io
from dataclasses import dataclass

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_AARCH64, ENUM_RELOC_TYPE_x64
from elftools.elf.relocation import RelocationSection

_KINDS = {
    architecture: {number: name.removeprefix(prefix) for name, number in names.items()}
    for architecture, prefix, names in (
        ("EM_X86_64", "R_X86_64_", ENUM_RELOC_TYPE_x64),
        ("EM_AARCH64", "R_AARCH64_", {**ENUM_RELOC_TYPE_AARCH64, "LDST128_ABS_LO12_NC": 299}),
    )
}


@dataclass(frozen=True)
class Relocation:
    offset: int
    kind: str  # as the architecture's ABI names it, without the prefix
    target: str | int  # a global symbol, or an offset in the same object
    addend: int


@dataclass(frozen=True)
class ObjectFile:
    """An object file's code and constants, in one piece."""

    content: bytes
    alignment: int
    symbols: dict[str, int]
    relocations: tuple[Relocation, ...]


def read_object(data: bytes) -> ObjectFile:
    """Reads an ELF object, without its tables for unwinding. An image can hold no variables."""
    elf = ELFFile(io.BytesIO(data))
    sections = list(elf.iter_sections())
    content, alignment, starts = bytearray(), 1, {}
    for number, section in enumerate(sections):
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section.name.startswith(
            (".text", ".rodata", ".data.rel.ro")
        ):
            alignment = max(alignment, section["sh_addralign"])
            content += bytes(-len(content) % max(section["sh_addralign"], 1))
            starts[number] = len(content)
            content += section.data()

    symbols: dict[str, int] = {}
    targets: list[str | int] = []
    table = next(section for section in sections if section["sh_type"] == "SHT_SYMTAB")
    for symbol in table.iter_symbols():  # type: ignore[attr-defined]
        is_here = symbol["st_shndx"] in starts
        targets.append(starts[symbol["st_shndx"]] + symbol["st_value"] if is_here else symbol.name)
        if is_here and symbol["st_info"]["bind"] != "STB_LOCAL":
            symbols[symbol.name] = int(targets[-1])

    kinds = _KINDS[elf["e_machine"]]
    relocations = tuple(
        Relocation(
            starts[section["sh_info"]] + each["r_offset"],
            kinds[each["r_info_type"]],
            targets[each["r_info_sym"]],
            each["r_addend"],
        )
        for section in sections
        if isinstance(section, RelocationSection) and section["sh_info"] in starts
        for each in section.iter_relocations()
    )
    return ObjectFile(bytes(content), alignment, symbols, relocations)
