"""Where a model's first weights come from. They are made one tensor at a time, by name."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from model.config import LlamaConfig
from model.llama import Llama

Weights = Callable[[str, torch.Size], Tensor]
INIT_STD = 0.02


def empty_model(config: LlamaConfig, activation_checkpointing: bool = False) -> Llama:
    """A model on the meta device: shapes, and no memory."""
    with torch.device("meta"):
        return Llama(config, activation_checkpointing)


def fill(model: Llama, weights: Weights, device: torch.device, dtype: torch.dtype) -> Llama:
    for name, empty in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        # A copy, since a stored tensor may be a view of its file.
        value = weights(name, empty.shape).to(device, dtype, copy=True)
        parameter = torch.nn.Parameter(value.contiguous(), empty.requires_grad)
        setattr(model.get_submodule(owner), attribute, parameter)
    model.tie_head()
    return model


def random_weights(seed: int) -> Weights:
    """Each tensor has a generator of its own, so its values depend on no layout and no order."""

    def draw(name: str, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        return torch.empty(shape).normal_(0, INIT_STD, generator=generator)

    return draw


def with_new_rows(stored: Callable[[str], Tensor], seed: int) -> Weights:
    """Stored weights, with rows for added tokens near the mean row, which disturbs least."""
    noise = random_weights(seed)

    def read(name: str, shape: torch.Size) -> Tensor:
        old = stored(name)
        if old.shape == shape:
            return old
        old = old.float()
        added = noise(name, torch.Size([shape[0] - len(old), shape[1]])) * old.std()
        return torch.cat([old, old.mean(0) + added])

    return read
