"""Seeded cases: the sizes that real models use, and a name from which a case is drawn again."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from benchmarks.drafting import Draft

_MOST_ELEMENTS = 5_000_000
_MOST_MULTIPLICATIONS = 1_000_000_000
_SHORT_NAMES = {"QuantizeLinear": "Q", "DequantizeLinear": "DQ"}

CHANNELS = (1, 3, 4, 8, 16, 24, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320, 512, 1024)
SIDES = (7, 8, 13, 14, 16, 20, 28, 32, 33, 40, 56, 60, 64, 64, 80, 112, 128, 160, 224, 256)
LENGTHS = (50, 100, 128, 257, 500, 1000, 1024, 3000, 4096, 8192, 16000)
ROWS = (1, 1, 2, 4, 7, 16, 32, 50, 64, 77, 128, 197, 256, 512, 1024)
WIDTHS = (16, 32, 63, 64, 80, 128, 256, 257, 384, 512, 768, 1000, 1024, 2048, 3072, 4096)


class RedrawError(Exception):
    """The sizes that were drawn do not fit together, or would take too long."""


def require(condition: bool) -> None:
    if not condition:
        raise RedrawError


def affordable(*, elements: int = 0, multiplications: int = 0) -> None:
    require(elements <= _MOST_ELEMENTS and multiplications <= _MOST_MULTIPLICATIONS)


class Drawing(Draft):
    """A draft whose floats are of one type, and whose inputs have fixed or free sizes."""

    def __init__(self, rng: np.random.Generator, dtypes: Sequence[str]) -> None:
        super().__init__(rng)
        self.dtype = np.dtype(self.pick(*dtypes))
        self.has_free_sizes = self.chance(0.4)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def normal(self, *shape: int) -> np.ndarray:
        affordable(elements=math.prod(shape))
        values = super().normal(*shape)
        return (values if self.dtype.kind == "f" else values * 20).astype(self.dtype)

    def data(self, shape: Sequence[int], free: Sequence[int] = (0,)) -> str:
        return self.input(self.normal(*shape), free=free if self.has_free_sizes else ())

    def number(self, value: float) -> str:
        return self.constant(np.array(value, self.dtype))

    def image_shape(self, channels: int = 0, rank: int = 2) -> tuple[int, ...]:
        side = self.pick(*SIDES)
        extents = {
            1: [self.pick(*LENGTHS)],
            2: self.pick(*[[side, side]] * 4, [side, self.pick(*SIDES)], [48, 320], [480, 640]),
            3: [self.pick(4, 8, 16), side, side],
        }[rank]
        return self.pick(1, 1, 1, 1, 2, 8), channels or self.pick(*CHANNELS), *extents

    def image(self, shape: Sequence[int]) -> str:
        return self.data(shape, self.pick([0], [0, *range(2, len(shape))]))

    def any_shape(self) -> tuple[int, ...]:
        """Of an image, a sequence, a table, a set of attention scores or a list of points."""
        rows, width, batch = self.pick(*ROWS), self.pick(*WIDTHS), self.pick(1, 1, 2, 8)
        return self.pick(
            self.image_shape(),
            self.image_shape(),
            (batch, rows, width),
            (batch, rows, width),
            (rows, self.pick(width, 32000, 50257)),
            (batch, self.pick(4, 8, 12), rows, self.pick(rows, 64)),
            (batch, self.pick(*LENGTHS), self.pick(2, 3, 4, 10, 21, 85)),
        )


@dataclass(frozen=True)
class Family:
    draw: Callable[[Drawing], onnx.ModelProto]
    weight: int  # its share of a sweep
    dtypes: Sequence[str]


FAMILIES: dict[str, Family] = {}
FLOATS = ("float32",) * 11 + ("float16",)
NUMBERS = ("float32",) * 14 + ("float16", "float64", "int32", "int64")


def family(weight: int, dtypes: Sequence[str] = FLOATS) -> Callable[[Callable], Callable]:
    def register(draw: Callable) -> Callable:
        FAMILIES[draw.__name__] = Family(draw, weight, dtypes)
        return draw

    return register


def names(seed: int, count: int) -> list[str]:
    """Such as "pool-7-12". A longer sweep of a seed begins with the cases of a shorter one."""
    turns = [
        ((number + 0.5) / each.weight, f"{name}-{seed}-{number}")
        for name, each in FAMILIES.items()
        for number in range(count)
    ]
    return [name for _, name in sorted(turns)[:count]]


def draw(name: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    chosen = FAMILIES[name.partition("-")[0]]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    while True:
        drawing = Drawing(rng, chosen.dtypes)
        try:
            return chosen.draw(drawing), drawing.feeds
        except RedrawError:
            continue


def describe(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> str:
    """The inputs, with ? after a free size, then each node with its attributes and constants."""
    graph, words = model.graph, []
    for info in graph.input:
        if (value := feeds.get(info.name)) is not None:
            dims = zip(value.shape, info.type.tensor_type.shape.dim, strict=True)
            sizes = "x".join(f"{size}{'?' * bool(dim.dim_param)}" for size, dim in dims)
            words.append(f"{value.dtype}[{sizes}]".removeprefix("float32"))
    constants = {tensor.name: _summary(tensor) for tensor in graph.initializer}
    constants |= {i.name: f"input {constants[i.name]}" for i in graph.input if i.name in constants}
    for node in graph.node:
        details = [constants[name] for name in node.input if name in constants]
        if (
            node.op_type.startswith("Q") or node.op_type in _SHORT_NAMES
        ):  # its scales and zero points say nothing of its cost
            details = [detail for detail in details if "x" in detail]
        details += (f"{each.name}={helper.get_attribute_value(each)}" for each in node.attribute)
        words.append(
            _SHORT_NAMES.get(node.op_type, node.op_type)
            + f"({' '.join(details)})".replace(", ", ",") * bool(details)
        )
    return " ".join(words)


def _summary(tensor: onnx.TensorProto) -> str:
    if tensor.data_type == tensor.INT64 and math.prod(tensor.dims) <= 8:
        return str(onnx.numpy_helper.to_array(tensor).tolist())
    return "x".join(map(str, tensor.dims)) or "1"
