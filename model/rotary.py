"""Rotary positions, in transformers' layout: a head's two halves form the pairs."""

import math

import torch
from torch import Tensor

from model.config import LlamaConfig

Rotation = tuple[Tensor, Tensor]


def frequencies(config: LlamaConfig) -> Tensor:
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu")
    plain = 1.0 / config.rope_theta ** (exponents / config.head_dim)
    scaling = config.rope_scaling
    if not scaling:
        return plain
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # llama3: waves that turn often within the original context stay, rare ones are slowed.
    turns = scaling["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * slowed + kept * plain


class Rotary:
    """Not a module with a buffer, which an engine's cast to bf16 would round."""

    def __init__(self, config: LlamaConfig) -> None:
        self.frequencies = frequencies(config)

    def __call__(self, positions: Tensor) -> Rotation:
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions.float()[:, None, None] * self.frequencies  # [tokens, 1, head_dim / 2]
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part.to(x.dtype) for part in rotation)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def to_interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """A query or key weight in Meta's and llama.cpp's layout, where neighbours form the pairs."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).reshape(weight.shape)


def from_interleaved(weight: Tensor, head_dim: int) -> Tensor:
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).reshape(weight.shape)
