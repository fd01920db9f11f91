"""GGUF, for llama.cpp and the programs built on it. Tensors are written one at a time."""

import math
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from config.errors import UserError
from model.config import LlamaConfig
from model.formats.gguf_tokenizer import GgufVocabulary
from model.rotary import frequencies, to_interleaved
from model.weights import Stored, shapes_of

TYPES = {
    "fp32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "fp16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
QWEN = ("qwen2", "qwen3")
ROPE_FACTORS = "rope_freqs.weight"


def write_gguf(
    path: Path, name: str, config: LlamaConfig, stored: Stored, tokens: GgufVocabulary, dtype: str
) -> None:
    family = _architecture(config)
    writer, (matrix_type, file_type) = gguf.GGUFWriter(path, family), TYPES[dtype]
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    tokens.add_to(writer, config.vocab_size)

    shapes = shapes_of(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.n_layers)
    if config.rope_scaling.get("rope_type") == "llama3":
        shapes[ROPE_FACTORS] = torch.Size([config.head_dim // 2])
    types = {ours: _type_for(shape, matrix_type) for ours, shape in shapes.items()}
    for ours, shape in shapes.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[types[ours]]
        theirs = names.get_name(ours, try_suffixes=[".weight", ".bias"]) or ours
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(theirs, shape, np.dtype(np.float32), size, types[ours])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for ours in shapes:
            values = _tensor(ours, config, stored).float()
            rounded = values.half() if types[ours] in (Type.F16, Type.Q8_0) else values
            if not rounded.isfinite().all():
                raise UserError(f"{ours} has values that {dtype} cannot hold; use --dtype bf16")
            writer.write_tensor_data(gguf.quantize(values.numpy(), types[ours]))
    finally:
        writer.close()


def _architecture(config: LlamaConfig) -> str:
    """llama.cpp knows Qwen2's biases and Qwen3's norms, and turns their pairs as we do."""
    known = {"qwen2": {"qkv_bias": False}, "qwen3": {"qk_norm": False}}.get(config.family, {})
    replace(config, **known).refuse_beyond_llama("--format gguf")  # type: ignore[arg-type]
    if known and config.rope_scaling.get("rope_type") == "llama3":
        raise UserError("--format gguf cannot hold a Qwen with the rope scaling of LLaMA 3")
    return config.family if known else "llama"


def _add_shape(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context or 2048)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.ffn_dim)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    if config.rope_scaling.get("rope_type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling["factor"])


def _type_for(shape: torch.Size, asked: Type) -> Type:
    """Norms stay in fp32, and rows that are no whole number of blocks take f16."""
    if len(shape) == 1:
        return Type.F32
    return Type.F16 if shape[1] % gguf.GGML_QUANT_SIZES[asked][0] else asked


def _tensor(name: str, config: LlamaConfig, stored: Stored) -> Tensor:
    if name == ROPE_FACTORS:  # llama.cpp divides each frequency by its factor.
        return frequencies(replace(config, rope_scaling={})) / frequencies(config)
    rotated = name.endswith(("q_proj.weight", "k_proj.weight")) and config.family not in QWEN
    return to_interleaved(stored(name), config.head_dim) if rotated else stored(name)
