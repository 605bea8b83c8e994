"""The knobs that a tuning record may set, by kernel family. Every value listed is valid."""

_SPLIT = {"task_size": (14, 16, 18, 20, 22, 40)}  # a task has at least 2**n multiply-adds
_OPERANDS = {"operands": (0, 1, 2)}  # float32, int16, bfloat16, where matmul_precision allows
_GEMM = {
    "vectors": (1, 2, 3, 4),  # the register tile's width; its height follows
    "row_block": (24, 48, 96, 144, 288, 576),  # rows that pass over one panel of weights
    "depth_block": (64, 128, 256, 512, 1024, 2048),
    **_SPLIT,
    **_OPERANDS,
}

SPACES: dict[str, dict[str, tuple[int, ...]]] = {
    "gemm": _GEMM,
    "winograd": {
        "outputs": (1, 2, 4),  # along each axis of a tile; 1 is the direct convolution
        **_GEMM,
        "tile_block": (6, 12, 18, 24, 48, 96),
    },
    "attention": {
        "vectors": (1, 2, 3, 4),
        "query_block": (6, 12, 24, 48, 96),
        **_SPLIT,
    },
    "recurrent": {"vectors": (1, 2, 3, 4), **_SPLIT, **_OPERANDS},
    "layer": {"precision": (0, 1, 2)},  # a node's own ceiling: highest, high or medium
}
