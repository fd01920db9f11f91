"""Writing a model in Meta's original format."""

import json
import math
from pathlib import Path

import torch

from config.errors import UserError
from model.config import LlamaConfig
from model.formats.meta import PARAMS, SCALED_ROPE, is_rotated, names_of
from model.rotary import to_interleaved
from model.weights import EMBEDDING, HEAD, Stored, split_axis


def write_meta(
    folder: Path, config: LlamaConfig, stored: Stored, dtype: torch.dtype, shards: int, llama3: bool
) -> None:
    """One shard is in memory at a time. LLaMA 3's code cuts the embeddings in its own way."""
    _check_writable(config, shards)
    usual = int(8 * config.dim / 3)  # Meta's code scales this, and rounds it up to a multiple.
    params = {
        "dim": config.dim,
        "n_layers": config.n_layers,
        "n_heads": config.n_heads,
        "n_kv_heads": config.n_kv_heads,
        "vocab_size": config.vocab_size,
        "multiple_of": config.ffn_dim,
        "ffn_dim_multiplier": config.ffn_dim / usual if config.ffn_dim < usual else None,
        "norm_eps": config.norm_eps,
    }
    # LLaMA 2's code does not take these keys.
    params |= {"rope_theta": config.rope_theta} if config.rope_theta != 10000 or llama3 else {}
    params |= {"use_scaled_rope": True} if config.rope_scaling else {}
    (folder / PARAMS).write_text(json.dumps(params, indent=2) + "\n")
    for index in range(shards):
        state = {}
        for key, name in names_of(config.n_layers).items():
            whole = stored(EMBEDDING if name == HEAD and config.tie_embeddings else name)
            whole = to_interleaved(whole, config.head_dim) if is_rotated(key) else whole
            axis = 1 if name == EMBEDDING and not llama3 else split_axis(name)
            own = whole if axis is None else whole.chunk(shards, axis)[index]
            state[key] = own.to(dtype, copy=True, memory_format=torch.contiguous_format)
        with (folder / f"consolidated.{index:02d}.pth").open("wb") as file:
            torch.save(state, file)


def _check_writable(config: LlamaConfig, shards: int) -> None:
    config.refuse_beyond_llama("--format meta")
    if config.head_dim * config.n_heads != config.dim:
        raise UserError("--format meta cannot hold heads that are not dim / n_heads wide")
    if config.rope_scaling not in ({}, SCALED_ROPE):
        raise UserError("--format meta cannot hold rope scaling other than LLaMA 3.1's")
    common = math.gcd(config.n_kv_heads, config.ffn_dim, config.vocab_size)
    if common % shards:
        fitting = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise UserError(
            f"--shards is {shards}, but must divide the key and value heads, the feed-forward "
            f"width and the vocabulary. Numbers that do: {fitting}"
        )
