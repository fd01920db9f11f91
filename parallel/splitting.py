"""How tensor parallelism cuts each parameter, and which degrees a model allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from config.arguments import ParallelArguments
from config.errors import UserError
from model.config import LlamaConfig
from model.weights import split_axis


@dataclass(frozen=True)
class Slice:
    """One of `count` equal slices. Zeros fill up the last; their gradient is zero too."""

    index: int = 0
    count: int = 1

    def axis(self, name: str) -> int | None:
        return split_axis(name) if self.count > 1 else None

    def span(self, size: int) -> tuple[int, int]:
        """Where the slice starts in an axis of `size`, and its length without the filling."""
        width = math.ceil(size / self.count)
        start = min(self.index * width, size)
        return start, min(width, size - start)

    def shape(self, name: str, whole: torch.Size) -> torch.Size:
        axis = self.axis(name)
        return torch.Size(-(-n // self.count) if i == axis else n for i, n in enumerate(whole))

    def of(self, name: str, whole: Tensor) -> Tensor:
        if (axis := self.axis(name)) is None:
            return whole
        start, length = self.span(whole.shape[axis])
        own = whole.new_zeros(self.shape(name, whole.shape))
        own.narrow(axis, 0, length).copy_(whole.narrow(axis, start, length))
        return own


def joined(name: str, slices: Sequence[Tensor], whole: torch.Size) -> Tensor:
    if (axis := split_axis(name)) is None or len(slices) == 1:
        return slices[0]
    return torch.cat(list(slices), axis).narrow(axis, 0, whole[axis]).contiguous()


def check_degrees(args: ParallelArguments, config: LlamaConfig, ranks: int) -> None:
    """Both kinds give each rank whole key and value heads."""
    degrees = {"tensor": args.tensor, "sequence": args.sequence}
    common = math.gcd(config.n_kv_heads, ranks)
    if common % (args.tensor * args.sequence):
        asked = " times ".join(f"--parallel.{k} {v}" for k, v in degrees.items() if v > 1)
        fitting = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise UserError(
            f"{asked} must divide both the number of ranks, {ranks}, and the model's "
            f"{config.n_kv_heads} key and value heads. Degrees that do: {fitting}"
        )
    if args.tensor > 1 and (config.o_bias or config.mlp_bias):
        raise UserError("--parallel.tensor cannot split a model with attention_bias or mlp_bias")
