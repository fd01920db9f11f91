"""Where a model's first weights come from. They are made one tensor at a time, by name."""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from model.config import LlamaConfig
from model.head import TokenTable
from model.llama import Linear, Llama

Weights = Callable[[str, torch.Size], Tensor]
INIT_STD = 0.02
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKEN_ROWS = "token_rows"  # Beside a table's weight, the trained rows of new tokens.
BY_ROWS = re.compile(r"(q|k|v|gate|up)_proj\.(?!lora_A)|(embed_tokens|lm_head)\.weight")
BY_COLUMNS = re.compile(r"(o|down)_proj\.(?!lora_B)")


class Stored(Protocol):
    """Weights in files, by name."""

    def __contains__(self, name: str) -> bool: ...
    def __call__(self, name: str) -> Tensor: ...
    def fingerprint(self) -> str: ...
    def checksum(self) -> str: ...


class LowRank(NamedTuple):
    """An adapter's change to a matrix, which is up @ down."""

    down: Tensor
    up: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.down.T.type_as(x) @ self.up.T.type_as(x)

    def to(self, device: torch.device) -> "LowRank":
        return LowRank(*(half.to(device, copy=True) for half in self))


def is_block_matrix(name: str) -> bool:
    return name.endswith("_proj.weight")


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
        value = weights(name, empty.shape)
        kept_as = dtype if empty.requires_grad else _frozen_type(model, name, value, dtype)
        value = value.to(device, kept_as, copy=True)  # A stored tensor may be a view of its file.
        parameter = torch.nn.Parameter(value.contiguous(), empty.requires_grad)
        setattr(model.get_submodule(owner), attribute, parameter)
        each(parameter)
    model.tie_head()
    lean = model.quantized and model.autocast_dtype == torch.bfloat16
    model.model.dtype = torch.bfloat16 if lean else dtype
    return model


def _frozen_type(model: Llama, name: str, value: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Only a plain fp32 run widens a frozen matrix, since there speed comes before memory."""
    owner = model.get_submodule(name.rpartition(".")[0])
    is_matrix = isinstance(owner, Linear | TokenTable) and name.endswith(".weight")
    if not (is_matrix and dtype == torch.float32 and (model.autocast_dtype or model.quantized)):
        return dtype
    if model.autocast_dtype and ".base_layer." in name:  # Never saved, and rounded in every pass.
        return model.autocast_dtype
    if value.itemsize == 2:
        return value.dtype
    return torch.bfloat16 if torch.equal(value.bfloat16(), value) else dtype  # As in a checkpoint.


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
        known, spare = old[: added.start], old[added.stop :]
        mean, square = torch.zeros(2, shape[1])
        for rows in map(Tensor.float, known.split(4096)):  # No fp32 copy of the whole table.
            mean += rows.sum(0) / len(known)
            square += rows.square().sum(0) / len(known)
        deviation = (square.mean() - mean.mean().square()).sqrt()
        noise = new(name, torch.Size([len(added), shape[1]])) * deviation
        return torch.cat([known, (mean + noise).type_as(old), spare])

    return read


def split_axis(name: str) -> int | None:
    """Along which tensor parallelism cuts a parameter. None if each rank holds it whole."""
    return 0 if BY_ROWS.search(name) else 1 if BY_COLUMNS.search(name) else None
