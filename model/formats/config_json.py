"""transformers' config.json."""

import json
from pathlib import Path
from typing import Any

import torch

from config.errors import UserError
from model.config import LlamaConfig

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def is_four_bit(raw: dict[str, Any]) -> bool:
    return bool((raw.get("quantization_config") or {}).get("load_in_4bit"))


def read_config(raw: dict[str, Any], source: str) -> LlamaConfig:
    def refuse(what: str) -> UserError:
        return UserError(f"--model.source {source} {what}")

    family = raw.get("model_type")
    if family not in FAMILIES:
        raise refuse(f"is a {family} model; the supported types are {', '.join(FAMILIES)}")
    quantization = raw.get("quantization_config") or raw.get("quantization")
    if quantization and not is_four_bit(raw):
        method = quantization.get("quant_method", "an unnamed method")
        raise refuse(
            f"is quantized with {method}; use the model's unquantized weights, "
            "or ones in bitsandbytes' 4-bit form"
        )
    if raw.get("hidden_act", "silu") != "silu":
        raise refuse(f"has hidden_act {raw['hidden_act']}; only silu is supported")

    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = (raw.get("rope_parameters") or {}) | rope
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ROPE_KEYS:
        raise refuse(f"has rope scaling of type {kind}; supported are {', '.join(ROPE_KEYS)}")
    if (raw | rope).get("partial_rotary_factor", 1) not in (1, None):
        raise refuse("has a partial_rotary_factor, which is not supported")
    # Qwen's layers slide from max_window_layers on.
    late_layers = raw.get("num_hidden_layers", 0) > raw.get("max_window_layers", 28)
    sliding = "sliding_attention" in raw["layer_types"] if raw.get("layer_types") else late_layers
    slides = family == "mistral" or (
        family != "llama" and raw.get("use_sliding_window") and sliding
    )
    biased = family in ("llama", "qwen3") and raw.get("attention_bias", False)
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
            head_dim=raw.get("head_dim")
            or (128 if family == "qwen3" else raw["hidden_size"] // heads),
            ffn_dim=raw["intermediate_size"],
            tie_embeddings=raw.get("tie_word_embeddings", False),
            rope_theta=float(rope.get("rope_theta") or raw.get("rope_theta") or 10000),
            rope_scaling={"rope_type": kind, **scaling} if scaling else {},
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            family=family,
            qkv_bias=biased or family == "qwen2",
            o_bias=biased,
            mlp_bias=family == "llama" and raw.get("mlp_bias", False),
            qk_norm=family == "qwen3",
            window=raw.get("sliding_window", 4096) if slides else None,
            window_settings={key: raw[key] for key in WINDOW_KEYS if key in raw},
            reward="SequenceClassification" in str(raw.get("architectures")),
        )
    except KeyError as error:
        raise refuse(f"has no {error.args[0]} in its config.json") from error


def write_config(
    folder: Path, config: LlamaConfig, dtype: torch.dtype, more: dict[str, Any]
) -> None:
    raw = config_as_json(config, dtype, more)
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")


def config_as_json(
    config: LlamaConfig, dtype: torch.dtype, token_ids: dict[str, Any]
) -> dict[str, Any]:
    """`token_ids` holds bos_token_id, eos_token_id and pad_token_id."""
    dtype_name = str(dtype).removeprefix("torch.")
    kind = "SequenceClassification" if config.reward else "CausalLM"
    return {
        "architectures": [f"{FAMILIES[config.family]}For{kind}"],
        "model_type": config.family,
        **({"id2label": {"0": "reward"}, "label2id": {"reward": 0}} if config.reward else {}),
        **config.window_settings,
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
        "attention_bias": config.o_bias,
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
