"""What a caller may ask of the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """All that shapes the code, beside the graph."""

    executor: str = "graph"
    target: str = ""  # the host; or a CPU's name, a JSON object, or "llvm -mcpu=..."
    weight_dtype: str = "float32"
    knobs: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by workload
    profile: bool = False
