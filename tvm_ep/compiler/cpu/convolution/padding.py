"""How much of a convolution's work falls on its image, and not on the padding around it."""

import math
from collections.abc import Sequence

from tvm_ep.compiler.ir.sizes import typical
from tvm_ep.compiler.ir.windows import Window

WORTH_SKIPPING = 0.8
"""The share of its taps on the image, below which a convolution skips the others."""

_SMALL_SIDE = 16  # for a free one: skipping costs a large image nothing, and saves a small one much


def share_inside(windows: Sequence[Window]) -> float:
    return math.prod(map(_share_along, windows))


def share_of_work(windows: Sequence[Window]) -> float:
    """The share that is left after skipping, for a cost model."""
    return min(share_inside(windows) / WORTH_SKIPPING, 1)


def _share_along(window: Window) -> float:
    outputs = typical(window.outputs, _SMALL_SIDE)
    before, after = (typical(each, _SMALL_SIDE) for each in (window.before, window.after))
    outside = 0
    for tap in range(window.taps):
        for padding in (before, after):  # The taps are as far from one end as from the other.
            outside += max(-((tap * window.dilation - padding) // window.stride), 0)
    return max(1 - outside / max(outputs * window.taps, 1), 1 / window.taps)
