"""Has onnxruntime-genai's builder make a family's model, in 4 bits, from seeded random weights."""

import contextlib
import copy
import io
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.families.shapes import VOCABULARY, Family

_POOL = 1_000_003  # random numbers; a prime, so that no two rows of a weight are alike
_CACHE_SCALE = 1 / 32


def build(family: Family, out: Path) -> None:
    """Writes the builder's folder. Other files are left beside it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime_genai.models import builder

    source = out.with_name("checkpoint")
    arguments = None, str(source), str(out), "int4", "cpu", str(out.with_name("cache"))
    extra = ["hf_token=false", *family.options]
    if any(option.startswith("kv_cache_quant_scheme") for option in extra):
        by_layer = [_CACHE_SCALE] * family.config["num_hidden_layers"]
        scales = out.with_name("scales.json")
        scales.write_text(json.dumps({"scales": {"k_scales": by_layer, "v_scales": by_layer}}))
        extra.append(f"kv_cache_scale_file={scales}")
    with contextlib.redirect_stdout(io.StringIO()):
        _write_checkpoint(family, source)
        options = builder.parse_extra_options(*arguments, extra)
        if family.architecture.startswith("Gemma3"):
            # The builder reads the flat settings that transformers 4 had.
            vars(options["hf_details"]["hf_config"]).update(
                rope_parameters={"rope_type": "default"}, rope_theta=1e6, rope_local_base_freq=1e4
            )
        builder.create_model(*arguments, **options)


def _write_checkpoint(family: Family, out: Path) -> None:
    """A folder as the hub would hold it, with a tokenizer whose words are w0, w1 and so on."""
    import tokenizers
    import torch
    import transformers

    architecture = getattr(transformers, family.architecture)
    with torch.device("meta"):
        config = architecture.config_class(**copy.deepcopy(family.config))
        model = architecture(config).to(torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    rng = np.random.default_rng(zlib.crc32(family.architecture.encode()))
    pool = torch.from_numpy(rng.standard_normal(_POOL, np.float32))
    for key, weight in model.state_dict().items():
        centre, spread = _distribution(family.architecture, key)
        values = (pool.roll(int(rng.integers(_POOL))) * spread + centre).to(weight.dtype)
        weight.view(-1).copy_(values.repeat(weight.numel() // _POOL + 1)[: weight.numel()])
    model.save_pretrained(out)
    if family.architecture.startswith("GptOss"):
        _add_mxfp4_experts(model.config, rng, out)
    if family.architecture.startswith("Whisper"):
        transformers.WhisperFeatureExtractor().save_pretrained(out)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", bos_token="w1", eos_token="w2"
    ).save_pretrained(out)


def _distribution(architecture: str, key: str) -> tuple[float, float]:
    """The mean and the standard deviation of the weight with that name."""
    if "norm" in key and key.endswith("weight"):
        is_qwen_offset = architecture.startswith("Qwen3_5") and "linear_attn" not in key
        is_added_to_one = architecture.startswith("Gemma3") or is_qwen_offset
        return (0 if is_added_to_one else 1), 0.1
    if "conv1d" in key or "conv.conv" in key:
        return 0, 0.4
    return 0, (1 if "A_log" in key else 0.02)


def _add_mxfp4_experts(config: Any, rng: np.random.Generator, out: Path) -> None:
    """The builder reads gpt-oss's experts only in the form in which they were published."""
    from safetensors import safe_open
    from safetensors.numpy import save_file

    with safe_open(out / "model.safetensors", "pt") as file:
        files = dict.fromkeys(file.keys(), "model.safetensors")
    tensors, width, inner = {}, config.hidden_size, config.intermediate_size
    for layer in range(config.num_hidden_layers):
        for part, rows, depth in (("gate_up", 2 * inner, width), ("down", width, inner)):
            key = f"model.layers.{layer}.mlp.experts.{part}_proj"
            blocks = config.num_local_experts, rows, depth // 32
            tensors[f"{key}_blocks"] = rng.integers(0, 256, (*blocks, 16), np.uint8)
            tensors[f"{key}_scales"] = np.full(blocks, 127 - 7, np.uint8)  # 2 ** -7
    save_file(tensors, out / "experts.safetensors")
    files |= dict.fromkeys(tensors, "experts.safetensors")
    index = {"metadata": {}, "weight_map": files}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
