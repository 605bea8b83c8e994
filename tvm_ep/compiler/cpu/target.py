"""The CPU that code is generated for, and the facts about it from which tiles follow."""

import difflib
import functools
import json
import shlex
from dataclasses import dataclass
from typing import Any

from tvm_ep.errors import OptionError
from tvm_ep.runtime import cpu

_TRIPLES = {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu"}
_EXAMPLES = "such as 'haswell' or 'llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1'"


@dataclass(frozen=True)
class Target:
    architecture: str
    name: str
    attributes: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16

    @property
    def cache_bytes(self) -> int:
        """A core's second-level cache, at the low end for CPUs with such vectors."""
        return (1024 if "avx512f" in self.features else 256) * 1024

    @property
    def has_byte_dot(self) -> bool:
        return not self.features.isdisjoint(("avx512vnni", "avxvnni"))

    @property
    def has_saturating_byte_dot(self) -> bool:
        """For whole vectors. It adds each pair of products in 16 bits."""
        return {16: "ssse3", 32: "avx2", 64: "avx512bw"}[self.vector_bytes] in self.features

    @property
    def has_slow_denormals(self) -> bool:
        """Intel's cores take a hundred times as long over them. AMD's and Arm's do not."""
        return self.architecture == "x86_64" and not self.name.startswith("znver")

    @property
    def splits_vectors(self) -> bool:
        """Whether a full vector takes two turns, so that half a one costs half as much."""
        return self.name == "znver4" and self.vector_bytes == 64

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize

    def to_tvm(self, **more: Any) -> Any:
        import tvm

        fields = {"kind": "llvm", "mtriple": _TRIPLES[self.architecture], "mcpu": self.name}
        attributes = {"mattr": list(self.attributes)} if self.attributes else {}
        return tvm.target.Target({**fields, **attributes, **more})


@functools.cache
def resolve_target(text: str = "") -> Target:
    """From "" or "host", a CPU's name, a JSON object, or "llvm -mcpu=... -mattr=..."."""
    from tvm.target import codegen

    fields = _parse(text.strip())
    host = cpu.host()
    attributes = fields.get("mattr", ())
    attributes = tuple(attributes.split(",") if isinstance(attributes, str) else attributes)
    name = str(fields.get("mcpu", ""))
    architecture = _architecture(text, str(fields.get("mtriple", "")), name)
    is_host = name in ("", "host", "native") and architecture == host.architecture
    if is_host:
        name = str(codegen.llvm_get_system_cpu())
    name = name or "generic"
    if name == "generic" and architecture == "x86_64":
        name = "x86-64"
    if name not in _cpus(architecture):
        nearest = difflib.get_close_matches(name, [n for a in _TRIPLES for n in _cpus(a)], 1)
        hint = f"did you mean '{nearest[0]}'?" if nearest else f"name one, {_EXAMPLES}"
        raise OptionError(f"target '{text}': unknown CPU '{name}'; {hint}")
    if is_host:  # a hypervisor may hide features that the CPU's name implies
        hidden = _features(Target(architecture, name)) - host.features
        attributes = (*(f"-{feature}" for feature in sorted(hidden)), *attributes)
    for attribute in attributes:
        if str(attribute)[:1] not in "+-" or str(attribute)[1:] not in cpu.FEATURES[architecture]:
            raise OptionError(f"target '{text}': unknown mattr '{attribute}'; write it as '+avx2'")
    return Target(architecture, name, attributes, _features(Target(architecture, name, attributes)))


def _parse(text: str) -> dict[str, Any]:
    try:
        if text.startswith("{"):
            fields = dict(json.loads(text))
        elif text.split()[:1] == ["llvm"]:
            fields = dict(flag.lstrip("-").split("=", 1) for flag in shlex.split(text)[1:])
        else:
            fields = {"mcpu": text}
    except ValueError as error:
        raise OptionError(f"target '{text}' cannot be read; give a CPU, {_EXAMPLES}") from error
    unknown = set(fields) - {"kind", "keys", "mcpu", "mtriple", "mattr", "num-cores"}
    if unknown or fields.get("kind", "llvm") != "llvm":
        raise OptionError(
            f"target '{text}': only kind 'llvm' with mcpu, mtriple and mattr is known"
        )
    return fields


def _architecture(text: str, triple: str, name: str) -> str:
    host = cpu.host().architecture
    if triple:
        architecture = triple.split("-")[0]
    else:
        owners = [each for each in _TRIPLES if name in _cpus(each)]
        architecture = owners[0] if owners and host not in owners else host
    if architecture not in _TRIPLES:
        raise OptionError(f"target '{text}': only x86_64 and aarch64 work, not {architecture}")
    return architecture


@functools.cache
def _cpus(architecture: str) -> frozenset[str]:
    from tvm.target import codegen

    any_cpu = Target(architecture, "x86-64" if architecture == "x86_64" else "generic")
    names = frozenset(map(str, codegen.llvm_get_cpu_archlist(any_cpu.to_tvm())))
    if architecture != "x86_64":
        return names
    # LLVM aborts the process when asked for 64-bit code on a 32-bit CPU.
    return names - _32_BIT_CPUS | {"x86-64"}


_32_BIT_CPUS = frozenset(
    [
        "athlon",
        "athlon-4",
        "athlon-mp",
        "athlon-tbird",
        "athlon-xp",
        "c3",
        "c3-2",
        "geode",
        "i386",
        "i486",
        "i586",
        "i686",
        "k6",
        "k6-2",
        "k6-3",
        "lakemont",
        "pentium",
        "pentium-m",
        "pentium-mmx",
        "pentium2",
        "pentium3",
        "pentium3m",
        "pentium4",
        "pentium4m",
        "pentiumpro",
        "pentium_4",
        "pentium_4_sse3",
        "pentium_ii",
        "pentium_iii",
        "pentium_iii_no_xmm_regs",
        "pentium_m",
        "pentium_mmx",
        "pentium_pro",
        "prescott",
        "winchip-c6",
        "winchip2",
        "yonah",
    ]
)


def _features(target: Target) -> frozenset[str]:
    from tvm.target import codegen

    described = target.to_tvm()
    known = cpu.FEATURES[target.architecture]
    return frozenset(name for name in known if codegen.llvm_cpu_has_features(name, described))
