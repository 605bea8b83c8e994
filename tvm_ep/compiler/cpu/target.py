"""The CPU that code is generated for, and the facts about it from which tiles follow."""

import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm_ep.compiler.ir.graph import current
from tvm_ep.compiler.tvm_import import import_tvm
from tvm_ep.errors import OptionError
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.target_text import EXAMPLES, TargetText, read_target

_BASELINE = {"x86_64": "x86-64", "aarch64": "generic"}  # the CPU whose code every other runs
_REQUIRED = ("64bit", "64bit-mode", "cmov", "sse", "sse2", "x87", "fp-armv8", "neon")
_X86_LEVELS: dict[str, set[str]] = {
    "x86-64-v4": {"avx512f"},
    "x86-64-v3": {"avx2"},
    "x86-64-v2": {"sse4.2"},
    "x86-64": set(),
}
_NO_INSTRUCTION = re.compile(
    r"^(fast|faster|slow|false-deps|prefer|no|use|allow|tuning|idiv[lq]|lea|fuse|zc[mz]|disable"
    r"|max|avoid|alu|aggressive|predictable)-|fusion$|dep-breaking$|^(ermsb|fsrm|CONTEXTIDREL2)$"
    r"|^(neoverse|cortex-|apple-|ampere|a\d+$)"
)
"""LLVM's features that only say what is quick. To miss one costs a little speed, and no safety."""

_SECOND_LEVEL_KILOBYTES = {
    r"znver[1-3]|icelake-client|rocketlake|cortex-x\d+": 512,
    r"znver\d+|x86-64-v4|skylake-avx512|(cascade|cooper)lake|neoverse-\w+|grace": 1024,
    r"icelake-server|(tiger|alder|raptor)lake": 1280,
    r"\w+rapids(-d)?|(meteor|arrow|lunar|panther)lake(-s)?": 2048,
}
"""By LLVM's name for a CPU, with the first match counting. A name that covers cores of several
sizes has the least, and any other has 256, as Haswell does."""


@dataclass(frozen=True)
class Target:
    architecture: str
    name: str
    attributes: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()
    cache_line_bytes: int = 64

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16

    @property
    def cache_bytes(self) -> int:
        """The size of a core's own second-level cache."""
        for pattern, kilobytes in _SECOND_LEVEL_KILOBYTES.items():
            if re.fullmatch(pattern, self.name):
                return kilobytes * 1024
        return 256 * 1024

    @property
    def has_byte_dot(self) -> bool:
        return not self.features.isdisjoint(("avx512vnni", "avxvnni"))

    @property
    def can_look_up_bytes(self) -> bool:
        """Whether shuffles read a table for 32 bytes at once."""
        return "avx2" in self.features

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("znver")

    @property
    def has_slow_denormals(self) -> bool:
        """Intel's cores take a hundred times as long over them. AMD's and Arm's do not."""
        return self.architecture == "x86_64" and not self.is_amd

    @property
    def splits_vectors(self) -> bool:
        """Whether a full vector takes two turns, so that half a one costs half as much."""
        return self.name == "znver4" and self.vector_bytes == 64

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize

    def to_tvm(self, **more: Any) -> Any:
        import tvm

        fields = {"kind": "llvm", "mtriple": f"{self.architecture}-linux-gnu", "mcpu": self.name}
        attributes = {"mattr": list(self.attributes)} if self.attributes else {}
        return tvm.target.Target({**fields, **attributes, **more})


@functools.cache
def resolve_target(text: str = "") -> Target:
    """From any spelling of the `target` option."""
    given = read_target(text)
    import_tvm()
    with forks_held_off():
        architecture = _architecture(text, given)
        _check_attributes(text, architecture, given.attributes)
        if not given.name and architecture == cpu.host().architecture:
            from tvm.target import codegen

            return target_for(cpu.host(), str(codegen.llvm_get_system_cpu()), given.attributes)

        name = _BASELINE[architecture] if given.name in ("", "generic") else given.name
        if not _is_cpu(architecture, name):
            nearest = difflib.get_close_matches(name, [n for a in _BASELINE for n in _cpus(a)], 1)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"name one, {EXAMPLES}"
            raise OptionError(f"target '{text}': unknown CPU '{name}'; {hint}")
        return _restricted(architecture, name, given.attributes)


def current_target() -> Target:
    """That of the graph which is being compiled."""
    return resolve_target(current().settings.target)


def target_for(host: cpu.Cpu, llvm_name: str, attributes: tuple[str, ...] = ()) -> Target:
    """Code that uses all that a CPU reports, and no more. LLVM's name only guides scheduling.

    A hypervisor may hide features that the name implies, or show a model older than its features.
    """
    architecture = host.architecture
    name = llvm_name if _is_cpu(architecture, llvm_name) else _BASELINE[architecture]
    if architecture == "x86_64":
        level = next(level for level in _X86_LEVELS if _X86_LEVELS[level] <= host.features)
        implied = _llvm_features(architecture, name)
        if name == "generic" or not _X86_LEVELS[level] <= implied:
            name = level
    reported = [f"+{feature}" for feature in sorted(host.features)]
    lacking = _llvm_features(architecture, name, reported) & cpu.known_features(architecture)
    masks = [f"-{feature}" for feature in sorted(lacking - host.features)]
    return _restricted(architecture, name, (*reported, *masks, *attributes))


def _restricted(architecture: str, name: str, attributes: tuple[str, ...]) -> Target:
    """Without the instructions that we could not check a CPU for before it runs the code."""
    known = cpu.known_features(architecture)
    everywhere = _llvm_features(architecture, _BASELINE[architecture])
    others = _llvm_features(architecture, name, attributes) - everywhere - known
    attributes += tuple(f"-{each}" for each in sorted(others) if not _NO_INSTRUCTION.search(each))
    features = frozenset(_llvm_features(architecture, name, attributes) & known)
    return Target(architecture, name, attributes, features)


def _architecture(text: str, given: TargetText) -> str:
    architecture = given.architecture or cpu.host().architecture
    if given.name and not given.architecture and not _is_cpu(architecture, given.name):
        architecture = next((each for each in _BASELINE if _is_cpu(each, given.name)), architecture)
    if architecture not in _BASELINE:
        raise OptionError(f"target '{text}': only x86_64 and aarch64 work, not {architecture}")
    return architecture


def _check_attributes(text: str, architecture: str, attributes: Sequence[str]) -> None:
    for attribute in attributes:
        sign, feature = attribute[:1], attribute[1:]
        is_known = feature in cpu.known_features(architecture) or any(
            feature in _llvm_features(architecture, name) for name in _cpus(architecture)
        )
        if sign not in ("+", "-") or not is_known:
            raise OptionError(f"target '{text}': unknown mattr '{attribute}'; write it as '+avx2'")
        if sign == "-" and feature in _REQUIRED:
            raise OptionError(f"target '{text}': no code can be made without {feature}")


def _is_cpu(architecture: str, name: str) -> bool:
    """LLVM lists only some of the names that it takes: not apple-m1, for one."""
    from tvm.target import codegen

    if architecture not in _BASELINE or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        return False
    if not codegen.llvm_is_valid_cpu(name, f"{architecture}-linux-gnu"):
        return False
    # LLVM aborts the process when asked for 64-bit code on a 32-bit CPU, so ask in 32-bit mode.
    return architecture != "x86_64" or "64bit" in _llvm_features("i686", name)


def _cpus(architecture: str) -> list[str]:
    from tvm.target import codegen

    names = codegen.llvm_get_cpu_archlist(Target(architecture, _BASELINE[architecture]).to_tvm())
    return [name for name in map(str, names) if _is_cpu(architecture, name)]


def _llvm_features(architecture: str, name: str, attributes: Sequence[str] = ()) -> set[str]:
    from tvm.target import codegen

    described = Target(architecture, name, tuple(attributes)).to_tvm()
    return set(map(str, codegen.llvm_get_cpu_features(described)))
