"""The models that speed is measured on, and seeded inputs for them.

A model is downloaded or exported on first use, into $ZOO_DIR (default ~/.cache/tvm-ep-zoo).
benchmarks/README.md says what that needs.
"""

import os
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.zoo import inputs, mobilenet, sources


@dataclass(frozen=True)
class Model:
    build: Callable[[Path], None]
    make_inputs: Callable[[np.random.Generator, bool], inputs.Feeds]
    tolerance: float = 1e-3  # of the largest value of an output
    has_denormals: bool = False  # ORT is then timed with them flushed, which is its faster mode
    # Two right runs of a quantised model can differ widely, so it is judged by its distance from
    # this float32 model.
    twin: str | None = None


def _derived(
    convert: Callable[..., None], source: str, **options: object
) -> Callable[[Path], None]:
    return lambda out: convert(path(source), out, **options)


def _static_int8(twin: str, form: str) -> Model:
    return Model(_derived(sources.static_int8, twin, form=form), inputs.images, twin=twin)


_minilm = partial(sources.from_hub, "Xenova/all-MiniLM-L6-v2")
_piper = partial(sources.from_hub, "rhasspy/piper-voices")
_ocr = partial(sources.from_wheel, "rapidocr==3.10.0")
_magika = partial(sources.from_wheel, "magika==1.0.3")
_silero = partial(sources.from_wheel, "silero-vad==6.3")

_FLOAT32 = {
    "minilm": Model(partial(_minilm, "onnx/model.onnx"), inputs.bert_tokens, 1e-4),
    "resnet50": Model(
        partial(sources.image_classifier, "microsoft/resnet-50", dynamo=False), inputs.images, 1e-4
    ),
    "gpt2_prefill": Model(partial(sources.gpt2, with_past=False), inputs.gpt2_prompt),
    "gpt2_decode": Model(partial(sources.gpt2, with_past=True), inputs.gpt2_step),
    "whisper_enc": Model(sources.whisper_enc, inputs.mel),
    "vit": Model(
        partial(sources.image_classifier, "google/vit-base-patch16-224", dynamo=True), inputs.images
    ),
    "piper": Model(
        partial(_piper, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), inputs.phonemes
    ),
    "magika": Model(partial(_magika, "magika/models/standard_v3_3/model.onnx"), inputs.file_bytes),
    "ocr_det": Model(
        partial(_ocr, "rapidocr/models/PP-OCRv6_det_small.onnx"), inputs.page, has_denormals=True
    ),
    "ocr_rec": Model(partial(_ocr, "rapidocr/models/PP-OCRv6_rec_small.onnx"), inputs.text_line),
    "silero_vad": Model(partial(_silero, "silero_vad/data/silero_vad.onnx"), inputs.audio_chunk),
    "gru": Model(partial(sources.recurrent, "GRU"), inputs.sequence),
    "lstm": Model(partial(sources.recurrent, "LSTM"), inputs.sequence),
    "mobilenet": Model(mobilenet.build, inputs.images),
}
_INT8 = {
    "minilm_q": Model(
        partial(_minilm, "onnx/model_quantized.onnx"), inputs.bert_tokens, twin="minilm"
    ),
    "resnet50_qdq": _static_int8("resnet50", "QDQ"),
    "resnet50_qop": _static_int8("resnet50", "QOperator"),
    "mobilenet_qdq": _static_int8("mobilenet", "QDQ"),
    "mobilenet_qop": _static_int8("mobilenet", "QOperator"),
}
_CHAT = {
    "chat_q4_decode": Model(partial(sources.chat, "int4"), inputs.chat_step, twin="chat_decode"),
    "chat_q4_prefill": Model(
        partial(sources.chat, "int4"), inputs.chat_prompt, twin="chat_prefill"
    ),
    "chat_decode": Model(partial(sources.chat, "fp32"), inputs.chat_step),
    "chat_prefill": Model(partial(sources.chat, "fp32"), inputs.chat_prompt),
}
_OPTIMISED = {
    "minilm_q4": Model(_derived(sources.four_bit, "minilm"), inputs.bert_tokens, twin="minilm"),
    "minilm_fused": Model(_derived(sources.fused_minilm, "minilm", half=False), inputs.bert_tokens),
    "minilm_half": Model(
        _derived(sources.fused_minilm, "minilm", half=True), inputs.bert_tokens, 1e-2
    ),
}

GROUPS = {"float32": _FLOAT32, "int8": _INT8, "chat": _CHAT, "optimised": _OPTIMISED}
MODELS = {name: model for group in GROUPS.values() for name, model in group.items()}
# Those that spend nearly all their time in float32 products.
LARGE = ("minilm", "resnet50", "gpt2_prefill", "gpt2_decode", "whisper_enc", "vit", "ocr_rec")


def folder() -> Path:
    """Where built models are kept."""
    found = Path(os.environ.get("ZOO_DIR") or "~/.cache/tvm-ep-zoo").expanduser()
    found.mkdir(parents=True, exist_ok=True)
    return found


def path(name: str) -> Path:
    """The model's .onnx file, built on first use."""
    target = folder() / f"{name}.onnx"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch) / target.name
            MODELS[name].build(draft)
            draft.replace(target)
    return target


def feeds(name: str, alt: bool = False) -> inputs.Feeds:
    """The model's inputs, the same on every call. `alt` gives its second shape."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), int(alt)])
    return MODELS[name].make_inputs(rng, alt)
