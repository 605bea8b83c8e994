"""What a caller may ask of the compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvm_ep.runtime.tuning.knobs import qualified

PRECISIONS = ("highest", "high", "medium")


@dataclass(frozen=True)
class Settings:
    """All that shapes the code, beside the graph."""

    executor: str = "graph"
    target: str = ""  # the host; or a CPU's name, a JSON object, or "llvm -mcpu=..."
    weight_dtype: str = "float32"
    knobs: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by workload
    profile: bool = False
    matmul_precision: str = PRECISIONS[0]
    rounds_before_blocked_weights: bool = True  # where ORT would make a MatMulNBits at level 4

    def key_of(self, workload: str) -> str:
        """In `knobs`, and in a tuning log."""
        return qualified(workload, self.weight_dtype, self.matmul_precision)

    def precision_of(self, nodes: Sequence[str]) -> str:
        """The option's, unless a record of one of these layers keeps it wider."""
        asked = PRECISIONS.index(self.matmul_precision)
        kept = (self.knobs.get(f"layer {node}", {}).get("precision", asked) for node in nodes)
        return PRECISIONS[min(asked, *kept)] if nodes else self.matmul_precision
