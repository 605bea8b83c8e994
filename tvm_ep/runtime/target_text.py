"""Reading the `target` option in all its spellings, without the compiler."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from tvm_ep.errors import OptionError

EXAMPLES = "such as 'haswell' or 'llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1'"

_THIS_CPU = ("host", "native", "cpu")
_ARCHITECTURE_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}
_WITHOUT_EFFECT = re.compile(
    r"keys|tag|device|model|libs|host|num-cores|opt-level|link-params|system-lib|runtime"
    r"|unpacked-api|interface-api|mfloat-abi|jit|fast-math.*|feature\..*"
)
"""What TVM, old or new, prints in a target beside the CPU."""


@dataclass(frozen=True)
class TargetText:
    """What the `target` option says. Each field is empty if it was not given."""

    name: str = ""
    architecture: str = ""
    attributes: tuple[str, ...] = ()


def read_target(text: str) -> TargetText:
    """Reads "" or "host", a CPU's name, a JSON object, or "llvm -mcpu=... -mattr=..."."""
    try:
        fields = _fields(text.strip().lower())
    except (ValueError, RecursionError) as error:
        raise OptionError(f"target '{text}' cannot be read; give a CPU, {EXAMPLES}") from error
    if fields.pop("kind", "llvm") != "llvm":
        raise OptionError(f"target '{text}': only kind 'llvm' is known")
    name, triple, attributes = (fields.pop(key, "") for key in ("mcpu", "mtriple", "mattr"))
    if unknown := [key for key in fields if not _WITHOUT_EFFECT.fullmatch(key)]:
        raise OptionError(f"target '{text}': '{unknown[0]}' is not mcpu, mtriple or mattr")
    if not isinstance(attributes, list):
        attributes = str(attributes).replace(",", " ").split()
    architecture = str(triple).partition("-")[0]
    return TargetText(
        "" if name in _THIS_CPU else str(name),
        _ARCHITECTURE_ALIASES.get(architecture, architecture),
        tuple(map(str, attributes)),
    )


def _fields(text: str) -> dict[str, Any]:
    if text.startswith("{"):
        return dict(json.loads(text))
    if text.split()[:1] != ["llvm"]:
        return {"mcpu": text}
    flags: list[list[str]] = []
    for word in shlex.split(text)[1:]:
        if word.startswith("-"):
            flags.append(word.lstrip("-").split("=", 1))
        elif flags and len(flags[-1]) == 1:  # as in "-num-cores 4"
            flags[-1].append(word)
        else:
            raise ValueError(f"{word} is no flag")
    return dict(flag for flag in flags if not _WITHOUT_EFFECT.fullmatch(flag[0]))
