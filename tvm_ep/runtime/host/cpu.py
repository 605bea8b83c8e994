"""What this CPU can run, learnt without the compiler."""

import functools
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tvm_ep.runtime.host.c_library import has_feature


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


FEATURES: dict[str, dict[str, str]] = {
    "x86_64": {
        **_same("ssse3 popcnt movbe avx avx2 fma fma4 xop tbm f16c bmi2 adx sse4a gfni"),
        **_same("avx512f avx512cd avx512bw avx512dq avx512vl avx512ifma avx512vbmi"),
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
        "avxifma": "avx_ifma",
        "avxvnniint8": "avx_vnni_int8",
        "avxvnniint16": "avx_vnni_int16",
        "avxneconvert": "avx_ne_convert",
        "avx512vnni": "avx512_vnni",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512bitalg": "avx512_bitalg",
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avx512bf16": "avx512_bf16",
        "avx512fp16": "avx512_fp16",
        "avx10.2": "avx10_2",
        "egpr": "apx",
    },
    "aarch64": {
        **_same("sve sve2 i8mm bf16 sha3"),
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "rdm": "asimdrdm",
        "complxnum": "fcma",
    },
}
"""The features that generated code may use: LLVM's name for each, and Linux's."""


@dataclass(frozen=True)
class Cpu:
    architecture: str
    model: str
    features: frozenset[str]

    def lacks(self, architecture: str, features: Iterable[str]) -> list[str]:
        """What keeps this CPU from running such code; empty if it can."""
        if architecture != self.architecture:
            return [architecture]
        return sorted(set(features) - self.features)


@functools.cache
def host() -> Cpu:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    architecture = platform.machine()
    known = FEATURES.get(architecture, {})
    identity = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    model = "-".join(fields[key] for key in identity if key in fields)
    # Under an emulator or a debugger, the file describes another CPU than the one that answers.
    features = (name for name in known if known[name] in flags and has_feature(name.encode()))
    return Cpu(architecture, model, frozenset(features))
