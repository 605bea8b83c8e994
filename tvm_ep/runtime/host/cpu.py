"""What this CPU is and what it can run, as native/host/cpu.c learns it from the CPU itself."""

import ctypes
import functools
import itertools
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_size_t
from dataclasses import dataclass

from tvm_ep.runtime.host.c_library import declare

_architecture = declare("architecture", c_char_p)
_cpu_model = declare("cpu_model", None, c_char_p, c_size_t)
_feature_name = declare("feature_name", c_char_p, c_char_p, c_size_t)
_has_feature = declare("has_feature", c_bool, c_char_p)


@functools.cache
def known_features(architecture: str) -> frozenset[str]:
    """LLVM's names for the features that generated code may use on x86_64 or on aarch64."""
    names = (_feature_name(architecture.encode(), number) for number in itertools.count())
    return frozenset(name.decode() for name in itertools.takewhile(bool, names))


@dataclass(frozen=True)
class Cpu:
    architecture: str
    model: str  # such as "AuthenticAMD-25-17", by which tuning records know it
    features: frozenset[str]

    def lacks(self, architecture: str, features: Iterable[str]) -> list[str]:
        """What keeps this CPU from running code for that architecture with those features."""
        if architecture != self.architecture:
            return [architecture]
        return sorted(set(features) - self.features)


@functools.cache
def host() -> Cpu:
    architecture, model = _architecture().decode(), ctypes.create_string_buffer(64)
    _cpu_model(model, len(model))
    features = (name for name in known_features(architecture) if _has_feature(name.encode()))
    return Cpu(architecture, model.value.decode(errors="replace"), frozenset(features))
