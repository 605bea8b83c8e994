"""Each family's shape: a few layers of a real model, with a vocabulary of 32,000.

A mixture keeps the shape of an expert and the number that a token picks, but has fewer in all.
"""

from dataclasses import dataclass
from typing import Any

VOCABULARY = 32000

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str  # a class in transformers
    config: Config
    options: tuple[str, ...] = ()  # the builder's extra options


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _decoder(
    layers: int, width: int, inner: int, heads: int, key_heads: int, **more: Any
) -> Config:
    return {
        **_TOKENS,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        **more,
    }


_SLIDING, _FULL = "sliding_attention", "full_attention"

_LLAMA = _decoder(4, 2048, 8192, 32, 8, head_dim=64)  # Llama 3.2 1B
_QWEN3 = _decoder(4, 1024, 3072, 16, 8, head_dim=128)  # 0.6B
_GEMMA3 = _decoder(  # 1B
    *(4, 1152, 6912, 4, 1),
    head_dim=256,
    sliding_window=512,
    layer_types=[_SLIDING, _SLIDING, _SLIDING, _FULL],
)
_PHI4 = _decoder(  # Phi-4 mini, whose If picks the rotary tables by whether the length passes 4,096
    *(2, 3072, 8192, 24, 8),
    max_position_embeddings=131072,
    original_max_position_embeddings=4096,
    rope_parameters={
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 4096,
        "short_factor": [1.0] * 48,
        "long_factor": [1.08**pair for pair in range(48)],
    },
)
_GPT_OSS = _decoder(  # 20B, with 8 experts of its 32
    *(2, 2880, 2880, 64, 8),
    num_local_experts=8,
    num_experts_per_tok=4,
    layer_types=[_SLIDING, _FULL],
    tie_word_embeddings=False,
)
_QWEN35 = {  # 0.8B, with three layers of the gated delta rule to one of attention
    "text_config": _decoder(
        *(4, 1024, 3584, 8, 2),
        linear_num_value_heads=16,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    ),
    # The builder takes it only as the text part of a model with pictures.
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 32,
    },
    "tie_word_embeddings": True,
}
_WHISPER = {  # base
    **_TOKENS,
    "d_model": 512,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_ffn_dim": 2048,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": None,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN3),
    "gemma3": Family("Gemma3ForCausalLM", _GEMMA3),
    "phi4": Family("Phi3ForCausalLM", _PHI4),
    "gptoss": Family("GptOssForCausalLM", _GPT_OSS),
    "qwen35": Family("Qwen3_5ForConditionalGeneration", _QWEN35, ("exclude_embeds=false",)),
    "qwen3_mixed": Family(  # with zero points, and some weights of 8 bits
        "Qwen3ForCausalLM", _QWEN3, ("algo_config=k_quant_mixed", "shared_embeddings=false")
    ),
    "qwen3_kv8": Family("Qwen3ForCausalLM", _QWEN3, ("kv_cache_quant_scheme=int8_per_tensor",)),
    "qwen3_last": Family("Qwen3ForCausalLM", _QWEN3, ("prune_lm_head=true",)),
    "whisper": Family("WhisperForConditionalGeneration", _WHISPER),
}
