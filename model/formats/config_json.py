"""transformers' config.json and generation_config.json."""

import json
from pathlib import Path
from typing import Any

import torch

from config.errors import UserError
from model.config import LlamaConfig

ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def read_config(raw: dict[str, Any], source: str) -> LlamaConfig:
    def refuse(what: str) -> UserError:
        return UserError(f"--model.source {source} {what}")

    if raw.get("model_type") != "llama":
        raise refuse(f"is a {raw.get('model_type')} model; only model_type llama is supported")
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method", "an unnamed method")
        raise refuse(f"is quantized with {method}; use the model's unquantized weights")
    if raw.get("hidden_act", "silu") != "silu":
        raise refuse(f"has hidden_act {raw['hidden_act']}; only silu is supported")

    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = (raw.get("rope_parameters") or {}) | rope
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ROPE_KEYS:
        raise refuse(f"has rope scaling of type {kind}; supported are {', '.join(ROPE_KEYS)}")
    if (raw | rope).get("partial_rotary_factor", 1) not in (1, None):
        raise refuse("has a partial_rotary_factor, which is not supported")
    try:
        scaling = {key: rope[key] for key in ROPE_KEYS[kind]}
        heads = raw["num_attention_heads"]
        return LlamaConfig(
            vocab_size=raw["vocab_size"],
            context=raw.get("max_position_embeddings", 2048),
            dim=raw["hidden_size"],
            n_layers=raw["num_hidden_layers"],
            n_heads=heads,
            n_kv_heads=raw.get("num_key_value_heads") or heads,
            head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
            ffn_dim=raw["intermediate_size"],
            tie_embeddings=raw.get("tie_word_embeddings", False),
            rope_theta=float(rope.get("rope_theta") or raw.get("rope_theta") or 10000),
            rope_scaling={"rope_type": kind, **scaling} if scaling else {},
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            attention_bias=raw.get("attention_bias", False),
            mlp_bias=raw.get("mlp_bias", False),
        )
    except KeyError as error:
        raise refuse(f"has no {error.args[0]} in its config.json") from error


def write_config(
    folder: Path, config: LlamaConfig, dtype: torch.dtype, token_ids: dict[str, Any]
) -> None:
    """`token_ids` holds bos_token_id, eos_token_id and pad_token_id."""
    dtype_name = str(dtype).removeprefix("torch.")
    raw = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context,
        "hidden_size": config.dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.ffn_dim,
        "hidden_act": "silu",
        "tie_word_embeddings": config.tie_embeddings,
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        # Both spellings: a reader that knows only one would use its default in silence.
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta}
        | config.rope_scaling,
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling or None,
        "dtype": dtype_name,
        "torch_dtype": dtype_name,
        **token_ids,
    }
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")
    (folder / "generation_config.json").write_text(json.dumps(token_ids, indent=2) + "\n")
