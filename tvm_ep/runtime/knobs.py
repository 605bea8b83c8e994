"""The knobs that a tuning record may set, by kernel family. Every value listed is valid."""

SPACES: dict[str, dict[str, tuple[int, ...]]] = {
    "gemm": {
        "vectors": (1, 2, 3, 4),  # the register tile's width; its height follows
        "row_block": (24, 48, 96, 144, 288, 576),  # rows that pass over one panel of weights
        "depth_block": (64, 128, 256, 512, 1024, 2048),
    },
    "winograd": {
        "outputs": (1, 2, 4),  # along each axis of a tile; 1 is the direct convolution
        "vectors": (1, 2, 3, 4),
        "tile_block": (6, 12, 18, 24, 48, 96),
    },
    "attention": {
        "vectors": (1, 2, 3, 4),
        "query_block": (6, 12, 24, 48, 96),
    },
    "recurrent": {
        "vectors": (1, 2, 3, 4),
    },
}
