"""A 4-bit base: the blocks' linear layers are swapped for ones that keep their weights packed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from model.kernels.four_bit import Packed
from model.kernels.products import linear
from model.llama import Linear, Llama
from model.weights import LowRank, Stored, is_block_matrix


class QuantizedLinear(nn.Module):
    """Its weight is no parameter and no buffer, so no engine casts, sends or saves it."""

    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.packed: Packed
        self.update: LowRank | None = None  # A trained adapter, which 4 bits could not hold.

    def forward(self, x: Tensor) -> Tensor:
        out = linear(x, self.packed, self.bias)
        return out if self.update is None else out + self.update(x)


@dataclass(frozen=True)
class FourBit:
    """Which matrices are packed, and where they and their adapters come from."""

    names: Collection[str] = ()
    packed: Callable[[str, torch.device], Packed] | None = None
    update: Callable[[str], LowRank | None] = lambda name: None

    def swap_into(self, model: Llama) -> Llama:
        for path, module in list(model.named_modules()):
            if isinstance(module, Linear) and _weight_of(path) in self.names:
                model.set_submodule(path, QuantizedLinear(module.bias))
                model.quantized = True
        return model

    def fill(self, model: Llama, device: torch.device) -> None:
        """A matrix at a time, so the whole model is never in memory unpacked."""
        for path, module in model.named_modules():
            if isinstance(module, QuantizedLinear) and self.packed:
                module.packed = self.packed(_weight_of(path), device)
                update = self.update(_weight_of(path))
                module.update = update and update.to(device)


@dataclass(frozen=True)
class AsQuantized:
    """Stored weights, with the values that they have once quantized."""

    stored: Stored

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __call__(self, name: str) -> Tensor:
        value = self.stored(name)
        return Packed.of(value, value.device).unpack() if is_block_matrix(name) else value

    def fingerprint(self) -> str:
        return self.stored.fingerprint()

    def checksum(self) -> str:
        return self.stored.checksum()


def _weight_of(path: str) -> str:
    return path.removesuffix(".base_layer") + ".weight"
