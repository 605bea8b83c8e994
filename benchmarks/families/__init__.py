"""Families of chat models, as onnxruntime-genai's builder makes them, and seeded inputs for them.

A model's name is its family and a phase, as in "qwen3_decode" and "qwen3_prefill". It is built on
first use, into the zoo's folder. Nothing is downloaded.
"""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks import zoo
from benchmarks.families.building import build
from benchmarks.families.shapes import FAMILIES
from benchmarks.zoo.inputs import Feeds

# The batch, the new tokens and the past: of the shape that is timed, and of a second one.
_SHAPES = {"decode": [(1, 1, 128), (2, 1, 900)], "prefill": [(1, 128, 0), (2, 37, 0)]}

NAMES = tuple(f"{family}_{phase}" for family in FAMILIES for phase in _SHAPES)


def folder(family: str) -> Path:
    """The builder's folder, with the model, its external data and genai_config.json."""
    target = zoo.folder() / f"{family}_int4_genai"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=zoo.folder()) as scratch:
            draft = Path(scratch) / "draft"
            build(FAMILIES[family], draft)
            draft.replace(target)
    return target


def _parts(family: str) -> dict[str, Any]:
    return json.loads((folder(family) / "genai_config.json").read_text())["model"]


def path(name: str) -> Path:
    """The model's .onnx file. Whisper's prefill is its encoder."""
    family, phase = name.rsplit("_", 1)
    parts = _parts(family)
    part = "encoder" if phase == "prefill" and "encoder" in parts else "decoder"
    return folder(family) / parts[part]["filename"]


def feeds(name: str, alt: bool = False) -> Feeds:
    """One token after 128, or a prompt of 128. `alt` gives a second shape."""
    return tokens(name, *_SHAPES[name.rsplit("_", 1)[1]][alt])


def tokens(name: str, batch: int, new: int, past: int) -> Feeds:
    """The model's inputs for any shape, the same on every call."""
    family = name.rsplit("_", 1)[0]
    rng = np.random.default_rng([zlib.crc32(family.encode()), batch, new, past])
    decoder = _parts(family)["decoder"]
    sizes = {
        "batch_size": batch,
        "sequence_length": new,
        "past_sequence_length": past,
        "total_sequence_length": past + new,
        "kv_cache_dim": decoder["head_size"],
        "past_sliding_length": decoder.get("sliding_window", {}).get("window_size"),
    }

    def values(name: str, shape: list[int], dtype: np.dtype) -> np.ndarray:
        if name == "input_ids":
            return rng.integers(256, 10000, shape)
        if name == "attention_mask":
            return np.ones(shape)
        if name == "position_ids":
            return np.broadcast_to(np.arange(past, past + new), shape)
        if name == "past_sequence_length":
            return np.full(shape, past)
        if name.startswith("past") and not past and "cross" not in name:
            return np.zeros(shape)
        return rng.standard_normal(shape, np.float32) * (16 if dtype == np.int8 else 0.5)

    result = {}
    for info in onnx.load(path(name), load_external_data=False).graph.input:
        kind = info.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        result[info.name] = np.ascontiguousarray(values(info.name, shape, dtype), dtype)
    return result
