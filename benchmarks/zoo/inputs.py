"""Inputs that look enough like real ones for each model. `alt` asks for its second shape."""

import numpy as np
from numpy.random import Generator

GPT2_LAYERS, GPT2_HEADS, GPT2_HEAD_SIZE = 6, 12, 64
CHAT_LAYERS, CHAT_KEY_HEADS, CHAT_HEAD_SIZE = 30, 3, 64
RNN_WIDTH = 256

Feeds = dict[str, np.ndarray]


def photos(rng: Generator, batch: int) -> np.ndarray:
    """Patches of colour at several scales, in the range of a normalised photograph."""
    layers = [
        rng.normal(0, 0.5, (batch, 3, 224 // k, 224 // k)).repeat(k, 2).repeat(k, 3)
        for k in (32, 8, 2)
    ]
    return np.clip(sum(layers), -2, 2).astype(np.float32)


def images(rng: Generator, alt: bool) -> Feeds:
    return {"pixel_values": photos(rng, 2 if alt else 1)}


def text_lines(rng: Generator, batch: int, height: int, width: int) -> np.ndarray:
    """Rows of dark seven-segment digits on a light page, scaled to [-1, 1]."""
    segments = {
        "a": np.s_[0:4, 0:18],
        "b": np.s_[0:18, 14:18],
        "c": np.s_[14:32, 14:18],
        "d": np.s_[28:32, 0:18],
        "e": np.s_[14:32, 0:4],
        "f": np.s_[0:18, 0:4],
        "g": np.s_[14:18, 0:18],
    }
    digits = [
        "abcdef",
        "bc",
        "abdeg",
        "abcdg",
        "bcfg",
        "acdfg",
        "acdefg",
        "abc",
        "abcdefg",
        "abcdfg",
    ]
    pages = np.full((batch, height, width), 0.9)
    for sheet in pages:
        for top in range(8, height - 32, 80):
            for left in range(8, width - 24, 24):
                for segment in digits[rng.integers(10)]:
                    sheet[top:, left:][segments[segment]] = -0.8
    return (pages[:, None] + rng.normal(0, 0.02, (batch, 3, height, width))).astype(np.float32)


def bert_tokens(rng: Generator, alt: bool) -> Feeds:
    lengths = np.array([37, 20, 9] if alt else [128])  # the alt batch is padded
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(2000, 12000, mask.shape) * mask
    ids[:, 0], ids[np.arange(len(lengths)), lengths - 1] = 101, 102  # [CLS], [SEP]
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def gpt2_tokens(rng: Generator, batch: int, new: int, past: int) -> Feeds:
    result = {
        "input_ids": rng.integers(256, 10000, (batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new, dtype=np.int64), (batch, 1)),
    }
    for key in kv_names("past_key_values") if past else []:
        result[key] = rng.normal(0, 0.5, (batch, GPT2_HEADS, past, GPT2_HEAD_SIZE)).astype(
            np.float32
        )
    return result


def mel(rng: Generator, alt: bool) -> Feeds:
    shape = (2 if alt else 1, 80, 3000)
    coarse = rng.normal(0, 0.4, (shape[0], 20, 300)).repeat(4, 1).repeat(10, 2)
    return {
        "input_features": np.clip(coarse + rng.normal(0, 0.1, shape), -0.8, 1.2).astype(np.float32)
    }


def phonemes(rng: Generator, alt: bool) -> Feeds:
    ids = np.zeros(41 if alt else 101, np.int64)  # every other id is the blank, 0
    ids[2::2] = rng.integers(14, 39, len(ids) // 2)
    ids[0], ids[-1] = 1, 2
    scales = np.array([0, 1, 0], np.float32)  # no noise, so the audio is repeatable
    return {"input": ids[None], "input_lengths": np.array([len(ids)], np.int64), "scales": scales}


def file_bytes(rng: Generator, alt: bool) -> Feeds:
    def source() -> list[int]:
        lines = (f"def f{a}(x):\n    return x * {b}\n\n" for a, b in rng.integers(0, 999, (100, 2)))
        return list("".join(lines).encode()[:2048])

    return {"bytes": np.array([source() for _ in range(5 if alt else 1)], np.int32)}


def audio_chunk(rng: Generator, alt: bool) -> Feeds:
    batch, samples, rate = (4, 288, 8000) if alt else (1, 576, 16000)  # the If's two branches
    phase = 2 * np.pi * rng.uniform(100, 200, (batch, 1)) * np.arange(samples) / rate
    voice = sum(0.2 / k * np.sin(k * phase) for k in range(1, 12)) + rng.normal(
        0, 0.01, phase.shape
    )
    state = rng.normal(0, 0.1, (2, batch, 128))
    return {
        "input": voice.astype(np.float32),
        "state": state.astype(np.float32),
        "sr": np.array(rate, np.int64),
    }


def sequence(rng: Generator, alt: bool) -> Feeds:
    return {"x": rng.standard_normal((100, 16 if alt else 1, RNN_WIDTH), np.float32)}


def kv_names(prefix: str, layers: int = GPT2_LAYERS) -> list[str]:
    return [f"{prefix}.{i}.{part}" for i in range(layers) for part in ("key", "value")]


def gpt2_prompt(rng: Generator, alt: bool) -> Feeds:
    return gpt2_tokens(rng, *((2, 37, 0) if alt else (1, 128, 0)))


def gpt2_step(rng: Generator, alt: bool) -> Feeds:
    return gpt2_tokens(rng, *((2, 1, 37) if alt else (1, 1, 128)))


def chat_tokens(rng: Generator, batch: int, new: int, past: int) -> Feeds:
    result = {
        "input_ids": rng.integers(256, 10000, (batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
    }
    shape = (batch, CHAT_KEY_HEADS, past, CHAT_HEAD_SIZE)
    for key in kv_names("past_key_values", CHAT_LAYERS):
        result[key] = rng.normal(0, 0.5, shape).astype(np.float32)
    return result


def chat_prompt(rng: Generator, alt: bool) -> Feeds:
    return chat_tokens(rng, *((2, 37, 0) if alt else (1, 128, 0)))


def chat_step(rng: Generator, alt: bool) -> Feeds:
    return chat_tokens(rng, *((2, 1, 900) if alt else (1, 1, 128)))


def page(rng: Generator, alt: bool) -> Feeds:
    return {"x": text_lines(rng, *((1, 320, 480) if alt else (1, 736, 736)))}


def text_line(rng: Generator, alt: bool) -> Feeds:
    return {"x": text_lines(rng, *((6, 48, 413) if alt else (1, 48, 320)))}
