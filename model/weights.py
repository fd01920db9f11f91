"""Where a model's first weights come from. They are made one tensor at a time, by name."""

import re
import zlib
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from model.config import LlamaConfig
from model.llama import Llama

Weights = Callable[[str, torch.Size], Tensor]
INIT_STD = 0.02
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BY_ROWS = re.compile(r"(q|k|v|gate|up)_proj\.(?!lora_A)|embed_tokens|lm_head")
BY_COLUMNS = re.compile(r"(o|down)_proj\.(?!lora_B)")


class Stored(Protocol):
    """Weights in files, by name."""

    def __contains__(self, name: str) -> bool: ...
    def __call__(self, name: str) -> Tensor: ...
    def fingerprint(self) -> str: ...
    def checksum(self) -> str: ...


def empty_model(config: LlamaConfig) -> Llama:
    """A model on the meta device: shapes, and no memory."""
    with torch.device("meta"):
        return Llama(config)


def shapes_of(config: LlamaConfig) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in empty_model(config).named_parameters()}


def fill(
    model: Llama,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    each: Callable[[torch.nn.Parameter], None] = lambda parameter: None,
) -> Llama:
    """`each` parameter is handed over before the next is made, so that it can be partitioned."""
    for name, empty in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        # A copy, since a stored tensor may be a view of its file.
        # LoRA's base is never updated or saved, and autocast would round it in every pass anyway.
        kept_as = model.autocast_dtype if ".base_layer." in name else None
        value = weights(name, empty.shape).to(device, kept_as or dtype, copy=True)
        parameter = torch.nn.Parameter(value.contiguous(), empty.requires_grad)
        setattr(model.get_submodule(owner), attribute, parameter)
        each(parameter)
    model.tie_head()
    return model


def random_weights(seed: int) -> Weights:
    """Each tensor has a generator of its own, so its values depend on no layout and no order."""

    def draw(name: str, shape: torch.Size) -> Tensor:
        if name.endswith("bias") or name == "score.weight" or ".lora_B." in name:
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        if ".lora_A." in name:  # As peft starts it.
            return torch.empty(shape).uniform_(-1, 1, generator=generator) / shape[1] ** 0.5
        return torch.empty(shape).normal_(0, INIT_STD, generator=generator)

    return draw


def extended(stored: Stored, seed: int, added: range = range(0)) -> Weights:
    """Stored weights, and new ones for what a run adds: adapters, a reward head, tokens."""
    new = random_weights(seed)

    def read(name: str, shape: torch.Size) -> Tensor:
        name = name.replace(".base_layer.", ".")
        if name not in stored:
            return new(name, shape)
        old = stored(name)
        if not (added and name in (EMBEDDING, HEAD)):
            return old
        # Rows near the mean row disturb the other tokens' probabilities least.
        known, spare = old[: added.start].float(), old[added.stop :].float()
        noise = new(name, torch.Size([len(added), shape[1]])) * known.std()
        return torch.cat([known, known.mean(0) + noise, spare])

    return read


def split_axis(name: str) -> int | None:
    """Along which tensor parallelism cuts a parameter. None if each rank holds it whole."""
    return 0 if BY_ROWS.search(name) else 1 if BY_COLUMNS.search(name) else None
