"""The knobs that a tuning record may set, by kernel family. Every value listed is valid."""

STRATEGIES = (
    *("packed", "streamed", "dot products", "scaled rows"),
    *("vectors", "boxes", "short rows", "squares", "column reductions", "sliding window"),
    *("all keys", "skipped keys", "selection", "threshold"),
    "skipped taps",
)
"""What the values of the knob "strategy" stand for. Logs hold numbers, so add at the end."""

_STRATEGY = {"strategy": tuple(range(len(STRATEGIES)))}
_SPLIT = {"task_size": (14, 16, 18, 20, 22, 40)}  # a task has at least 2**n multiply-adds
_OPERANDS = {"operands": (0, 1, 2)}  # float32, int16, bfloat16, where matmul_precision allows
_GEMM = {
    "vectors": (1, 2, 3, 4),  # the register tile's width; its height follows
    "row_block": (24, 48, 96, 144, 288, 576),  # rows that pass over one panel of weights
    "depth_block": (64, 128, 256, 512, 1024, 2048),
    **_SPLIT,
    "planes": (0, 1),  # of a convolution: whether its channels stay in planes, or come last
    "spread": (0, 1),  # of a transposed one: whether each input meets all its taps at once
    **_STRATEGY,
    **_OPERANDS,
}

SPACES: dict[str, dict[str, tuple[int, ...]]] = {
    "gemm": _GEMM,
    "experts": {knob: _GEMM[knob] for knob in ("vectors", "row_block", "depth_block", *_SPLIT)},
    "depthwise": {"planes": (0, 1), **_SPLIT},
    "winograd": {
        "outputs": (1, 2, 4),  # along each axis of a tile; 1 is the direct convolution
        **_GEMM,
        "tile_block": (6, 12, 18, 24, 48, 96),
    },
    "attention": {
        "vectors": (1, 2, 3, 4),
        "query_block": (6, 12, 24, 48, 96),
        "few_queries": (0, 12, 48),  # up to which the keys and values are read unpacked
        **_STRATEGY,
        **_SPLIT,
    },
    "recurrent": {"vectors": (1, 2, 3, 4), **_SPLIT, **_OPERANDS},
    "loops": _STRATEGY,
    "top_k": _STRATEGY,
    "layer": {"precision": (0, 1, 2)},  # a node's own ceiling: highest, high or medium
    "partition": {"on_ort": (0, 1)},
}

LARGE_CHOICES = ("strategy", "planes", "spread", "outputs", "operands", "few_queries", "task_size")
"""Of an algorithm, an instruction or a split. The other knobs only size tiles, and gain less."""

FOR_ONE_THREAD_COUNT = ("task_size", "on_ort")
"""What was best with some number of threads says nothing of another."""


def qualified(workload: str, weight_dtype: str, matmul_precision: str) -> str:
    """A workload's key in a session with those options, which make other kernels of it."""
    if workload.split()[1:2] != ["float32"] or workload.startswith("layer"):
        return workload
    is_plain = weight_dtype == "float32" or workload.startswith("attention")
    weights = "" if is_plain else f" weights={weight_dtype}"
    return workload + weights + ("" if matmul_precision == "highest" else f" {matmul_precision}")
